"""A VLM behind an OpenAI-compatible server, such as vLLM, llama.cpp or Ollama."""

import base64
import json
import math
import os
import re
import socket
import threading
import time
from http.client import HTTPConnection, HTTPSConnection
from string import ascii_uppercase as LETTERS
from typing import Any
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit

from ..config import Refusal
from ..vlm import Question, Stills
from .vlm_failure import Failure, Kind, kind_and_cause

DEADLINE = 600  # seconds for one answer
# Servers refuse different settings, and a model that thinks first needs more tokens.
# The first question tries these in turn, and the first that works is kept.
DIALECTS: list[dict] = [
    {"temperature": 0, "max_tokens": 64, "logprobs": True, "top_logprobs": 20},
    {"temperature": 0, "logprobs": True, "top_logprobs": 5},
    {"temperature": 0},
    {},
]
DECLARES = r"\A\W*(option )?|[^.\n]*(answer|_box|boxed|(option|choice) is)( is)?\W*(option\W*)?"
DOUBTS = r"(?i)\b(no|not|never|cannot|unlikely|least|wrong|incorrect|out|if|whether)\b|n't|\?"


def named_option(text: str, options: list[str]) -> int | None:
    """The option that a reply begins with or calls the answer, with no doubt and no other after it."""
    text = text.rpartition("</think>")[2].partition("<think>")[0].strip()
    # In "A man walks", A is no option.
    forms = [
        rf"\b((?![AI] [a-z]){letter}|(?i:{re.escape(name)}))\b"
        for letter, name in zip(LETTERS, options, strict=False)
    ]
    for number, form in enumerate(forms):
        for match in re.finditer(rf"(?i:{DECLARES}){form}( {form})?(?! *\w)", text):
            after = text[match.end() :]
            has_rival = any(re.search(other, after) for other in forms if other != form)
            if not has_rival and not re.search(DOUBTS, match[0] + after.partition("\n")[0]):
                return number
    return None


def letter_probabilities(choice: dict, named: int, options: int) -> list[float]:
    """From the log-probabilities at the answer's letter. Without them, the named option gets 1."""
    tokens = (choice.get("logprobs") or {}).get("content") or []
    at_letter = [token for token in tokens if token["token"].strip() == LETTERS[named]]
    mass = dict.fromkeys(LETTERS[:options], 0.0)
    for other in at_letter[-1].get("top_logprobs") or [] if at_letter else []:
        if other["token"].strip() in mass and other["logprob"] is not None:
            mass[other["token"].strip()] += math.exp(other["logprob"])
    total = sum(mass.values())
    if 0 < total < math.inf:
        return [p / total for p in mass.values()]
    return [float(number == named) for number in range(options)]


class RemoteVLM:
    def __init__(self, url: str, name: str | None) -> None:
        self.name = name
        self.dialect: dict | None = None
        try:
            parts = urlsplit(url.strip())
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise Refusal(
                "--vlm is no valid http or https URL: write any / ? # in a password as %2F %3F %23"
            )
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self.host, self.path = parts.netloc.rpartition("@")[2], path
        self.connection = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        self.query = f"?{parts.query}" if parts.query else ""
        key = os.environ.get("FEDGATE_VLM_KEY", "").strip()
        if not (key.isascii() and key.isprintable()):
            raise Refusal("FEDGATE_VLM_KEY has a line break or another odd character: set it again")
        login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
        basic = (
            base64.b64encode(login.encode()).decode() if parts.username or parts.password else ""
        )
        self.authorization = f"Bearer {key}" if key else f"Basic {basic}" if basic else ""
        self.secrets = [key, basic, parts.password, unquote(parts.password or ""), parts.query]

    def __str__(self) -> str:
        return "a model server"

    def failure(self, kind: Kind, cause: str, said: str) -> Failure:
        # A server may echo them, and a terminal may be logged.
        for secret in filter(None, self.secrets):
            said = said.replace(secret, "***")
        return Failure(kind, cause, said)

    def request(self, path: str, body: dict | None = None) -> Any:
        """With no proxy and no redirection, so frames go to --vlm only."""
        seconds = DEADLINE if body else 10
        headers = {"Content-Type": "application/json", "User-Agent": "FedGate"}
        headers |= {"Authorization": self.authorization} if self.authorization else {}
        connection = self.connection(self.host, timeout=seconds)
        said = ""
        # The socket's own timeout starts anew with each byte, so a reply could trickle for ever.
        deadline = threading.Timer(seconds, lambda: line.shutdown(socket.SHUT_RDWR))
        deadline.daemon = True
        try:
            connection.connect()
            line = connection.sock
            late = time.monotonic() + seconds
            deadline.start()
            method, data = ("POST", json.dumps(body)) if body else ("GET", None)
            connection.request(method, self.path + path + self.query, data, headers)
            response = connection.getresponse()
            said = response.read().decode(errors="replace")
            if time.monotonic() >= late:
                raise TimeoutError
            if response.status != 200:
                raise HTTPError(path, response.status, "", response.headers, None)
            return json.loads(said)
        except Exception as error:
            raise self.failure(*kind_and_cause(error), said or str(error)) from None
        finally:
            deadline.cancel()
            connection.close()

    def served(self) -> dict:
        """The model's entry. Asked each time, since the server may start late or change its model."""
        listing = self.request("/models")
        models = (listing.get("data") if isinstance(listing, dict) else listing) or []
        if not models:
            raise Failure(Kind.TRY_AGAIN, "the VLM's server has no model yet: load or pull one")
        named = [
            one
            for one in models
            if not self.name or one["id"] in (self.name, f"{self.name}:latest")
        ]
        if len(named) != 1:
            cause = "choose one of the models of the VLM's server with --vlm-model"
            raise self.failure(Kind.THIS_SETUP, cause, ", ".join(one["id"] for one in models))
        return named[0]

    def identity(self) -> str:
        """All that the server tells of its model, but for what some servers make anew each time."""
        entry = self.served() | {"permission": None}
        is_now = abs((entry.get("created") or 0) - time.time()) < 10
        return f"{self.host}{self.path} {entry | {'created': None} if is_now else entry}"

    def release(self) -> None:
        """The model takes none of our memory."""

    def ask(self, stills: Stills, questions: list[Question]) -> list[list[float]]:
        frames: list[dict] = []
        for jpeg, seconds in zip(stills.jpegs, stills.seconds, strict=True):
            uri = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
            # The text between the images also keeps a server from merging them.
            frames.append({"type": "text", "text": f"Frame at {seconds:.1f} seconds:"})
            frames.append({"type": "image_url", "image_url": {"url": uri}})
        model = self.served()["id"]
        return [self.ask_one(model, frames, question) for question in questions]

    def ask_one(self, model: str, frames: list[dict], question: Question) -> list[float]:
        if self.dialect is not None:
            return self.chat(self.dialect, model, frames, question)[0]
        for dialect in DIALECTS:
            try:
                answer, tokens = self.chat(dialect, model, frames, question)
                break
            except Failure as failure:
                is_refused = failure.kind is Kind.THIS_VIDEO or "HTTP 403" in failure.cause
                if not is_refused or dialect is DIALECTS[-1]:
                    raise
        # A full context drops frames in silence. Then one frame less saves next to no tokens.
        if tokens > 2000:
            _, fewer = self.chat(dialect, model, frames[2:], question)
            if tokens - fewer < tokens / len(frames):
                raise Failure(
                    Kind.THIS_SETUP,
                    "the VLM's server drops frames: raise its context length, or lower --vlm-frames",
                )
        self.dialect = dialect
        return answer

    def chat(
        self, dialect: dict, model: str, frames: list[dict], question: Question
    ) -> tuple[list[float], int]:
        """The options' probabilities, and the tokens that the server read."""
        message = {"role": "user", "content": [*frames, {"type": "text", "text": question.text}]}
        reply = self.request("/chat/completions", dialect | {"model": model, "messages": [message]})
        tokens = (reply.get("usage") or {}).get("prompt_tokens") or 0
        return self.read(reply["choices"][0], list(question.options)), tokens

    def read(self, choice: dict, options: list[str]) -> list[float]:
        text = choice["message"]["content"] or ""
        named = named_option(text, options)
        if named is None:
            raise self.failure(Kind.THIS_VIDEO, "the VLM's answer names no class", text)
        return letter_probabilities(choice, named, len(options))
