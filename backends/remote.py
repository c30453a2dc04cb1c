"""A VLM behind an OpenAI-compatible server, such as vLLM, llama.cpp or Ollama."""

import base64
import json
import os
import socket
import threading
import time
from http.client import HTTPConnection, HTTPSConnection
from typing import Any
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit

from ..config import Refusal
from ..runtime.terminal import say
from ..vlm import Question, Stills
from .failure import Failure, Kind, kind_and_cause, retry_after
from .reply import probabilities

DEADLINE = 600  # seconds for one answer
# A dialect is a set of request parameters. Servers refuse different ones, and a model that thinks
# first needs more tokens. The first question tries these in turn, and the first that works is used.
DIALECTS: list[dict] = [
    {"temperature": 0, "max_tokens": 64, "logprobs": True, "top_logprobs": 20},
    {"temperature": 0, "logprobs": True, "top_logprobs": 5},
    {"temperature": 0},
    {},
]
LONGEST_WAIT = 900  # seconds. A server that asks for more is not waited for.


class RemoteVLM:
    def __init__(self, url: str, name: str | None) -> None:
        self.name = name
        self.dialect: dict | None = None
        self.waits: list[int] = []  # seconds before each further try, unless the server names them
        try:
            parts = urlsplit(url.strip())
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise Refusal(
                "--vlm is not a valid http or https URL: write any / ? # in a password as %2F %3F %23"
            )
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self.host, self.path = parts.netloc.rpartition("@")[2], path
        self.connection_type = HTTPSConnection if parts.scheme == "https" else HTTPConnection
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

    def without_secrets(self, text: str) -> str:
        """A server may echo a key or a password, and a terminal may be logged."""
        for secret in filter(None, self.secrets):
            text = text.replace(secret, "***")
        return text

    def request(self, path: str, body: dict | None = None) -> Any:
        for wait in self.waits:
            try:
                return self.request_once(path, body)
            except Failure as failure:
                seconds = failure.retry_after or wait
                if failure.kind is not Kind.TRANSIENT or seconds > LONGEST_WAIT:
                    raise
                say(f"waiting {seconds:.0f} s: {failure.cause}")
                time.sleep(seconds)
        return self.request_once(path, body)

    def request_once(self, path: str, body: dict | None) -> Any:
        """It uses no proxy and follows no redirect, so frames go only to the address in --vlm."""
        seconds = DEADLINE if body else 10
        headers = {"Content-Type": "application/json", "User-Agent": "FedGate"}
        headers |= {"Authorization": self.authorization} if self.authorization else {}
        connection = self.connection_type(self.host, timeout=seconds)
        text = ""
        # The socket's own timeout starts anew with each byte, so a reply could trickle for ever.
        deadline = threading.Timer(seconds, lambda: sock.shutdown(socket.SHUT_RDWR))
        deadline.daemon = True
        try:
            connection.connect()
            sock = connection.sock
            end_time = time.monotonic() + seconds
            deadline.start()
            method, data = ("POST", json.dumps(body)) if body else ("GET", None)
            connection.request(method, self.path + path + self.query, data, headers)
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
            if time.monotonic() >= end_time:
                raise TimeoutError
            if response.status != 200:
                raise HTTPError(path, response.status, "", response.headers, None)
            return json.loads(text)
        except Exception as error:
            failure = Failure(*kind_and_cause(error), self.without_secrets(text or str(error)))
            if isinstance(error, HTTPError):
                failure.status, failure.retry_after = error.code, retry_after(error)
            raise failure from None
        finally:
            deadline.cancel()
            connection.close()

    def served_model(self) -> dict:
        """The model's entry in /models. The server may start late or change it, so it is not cached."""
        listing = self.request("/models")
        models = (listing.get("data") if isinstance(listing, dict) else listing) or []
        if not models:
            raise Failure(Kind.TRANSIENT, "the VLM's server has no model yet: load or pull one")
        named = [
            entry
            for entry in models
            if not self.name or entry["id"] in (self.name, f"{self.name}:latest")
        ]
        if len(named) != 1:
            cause = "choose one of the models of the VLM's server with --vlm-model"
            served = ", ".join(entry["id"] for entry in models)
            raise Failure(Kind.SETUP, cause, self.without_secrets(served))
        return named[0]

    def identity(self) -> str:
        """All that the server tells of its model, except fields that change with every request."""
        entry = self.served_model() | {"permission": None}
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
        model = self.served_model()["id"]
        if self.dialect is None:
            self.dialect = self.choose_dialect(model, frames, questions[0])
        answers = []
        for question in questions:
            choice = self.chat(self.dialect, model, frames, question)["choices"][0]
            answers.append(probabilities(choice, question.options))
            if not any(answers[-1]):
                text = self.without_secrets(choice["message"]["content"] or "")
                say(f"the VLM's answer names no class: {text[:400]!r}")
        return answers

    def choose_dialect(self, model: str, frames: list[dict], question: Question) -> dict:
        """The first dialect that gets an answer. This also checks that the server reads every frame."""
        for dialect in DIALECTS:
            try:
                reply = self.chat(dialect, model, frames, question)
            except Failure as failure:
                if failure.status == 500:
                    self.require_images(dialect, model, frames, question)
                is_refused = failure.kind is Kind.REQUEST or failure.status == 403
                if not is_refused or dialect is DIALECTS[-1]:
                    raise
                continue
            if any(probabilities(reply["choices"][0], question.options)):
                break
        else:
            text = self.without_secrets(reply["choices"][0]["message"]["content"] or "")
            raise Failure(Kind.REQUEST, "the VLM's answer names no class", text)

        def tokens(parts: list[dict]) -> int:
            return prompt_tokens(self.chat(dialect, model, parts, question))

        # A full context drops frames in silence. The last frame then costs far less than the first.
        if prompt_tokens(reply):
            last = prompt_tokens(reply) - tokens(frames[:-2])
            if last < (tokens(frames[:2]) - tokens([])) / 2:
                cause = (
                    "the VLM's server drops frames: raise its context length, or lower --vlm-frames"
                )
                raise Failure(Kind.SETUP, cause)
        return dialect

    def require_images(
        self, dialect: dict, model: str, frames: list[dict], question: Question
    ) -> None:
        """A server that answers the text alone, and fails on the frames again, is not merely busy."""
        self.chat(dialect, model, [], question)
        try:
            self.chat(dialect, model, frames, question)
        except Failure as failure:
            if failure.status == 500:
                cause = "the VLM's server takes no images: serve a vision model (llama-server needs --mmproj)"
                raise Failure(Kind.SETUP, cause) from None

    def chat(self, dialect: dict, model: str, frames: list[dict], question: Question) -> dict:
        message = {"role": "user", "content": [*frames, {"type": "text", "text": question.text}]}
        return self.request("/chat/completions", dialect | {"model": model, "messages": [message]})


def prompt_tokens(reply: dict) -> int:
    """0 if the server does not tell."""
    return (reply.get("usage") or {}).get("prompt_tokens") or 0
