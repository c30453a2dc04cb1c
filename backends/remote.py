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

CaptionedImage = list[dict]  # two parts of a chat message: a caption, and then its image
DEADLINE = 600  # seconds for one answer
# A dialect is a set of request parameters. Some servers refuse some parameters, and a reasoning model
# needs more than 64 tokens. So `choose_dialect` tries these in turn, and the first that works is used.
DIALECTS: list[dict] = [
    {"temperature": 0, "max_tokens": 64, "logprobs": True, "top_logprobs": 20},
    {"temperature": 0, "logprobs": True, "top_logprobs": 5},
    {"temperature": 0},
    {},
]
LONGEST_WAIT = 900  # seconds. If a server asks us to wait for longer, the request fails.


class RemoteVLM:
    def __init__(self, url: str, name: str | None) -> None:
        self.name = name
        self.dialect: dict | None = None  # chosen at the first question
        # The seconds to wait before each retry. There are no retries unless the caller fills this
        # list, as experiment/answers.py does.
        self.waits: list[int] = []
        try:
            parts = urlsplit(url.strip())
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise Refusal(
                "--vlm is not a valid http or https URL: write any / ? # in a password as %2F %3F %23"
            )
        self.host = parts.netloc.rpartition("@")[2]  # without any "user:password@"
        self.path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self.connection_type = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        self.query = f"?{parts.query}" if parts.query else ""
        key = os.environ.get("FEDGATE_VLM_KEY", "").strip()
        if not (key.isascii() and key.isprintable()):
            raise Refusal("FEDGATE_VLM_KEY has a line break or another odd character: set it again")
        login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
        basic = (
            base64.b64encode(login.encode()).decode() if parts.username or parts.password else ""
        )
        self.headers = {"Content-Type": "application/json", "User-Agent": "FedGate"}
        if key or basic:
            self.headers["Authorization"] = f"Bearer {key}" if key else f"Basic {basic}"
        self.secrets = [key, basic, parts.password, unquote(parts.password or ""), parts.query]

    def __str__(self) -> str:
        return "a model server"

    def without_secrets(self, text: str) -> str:
        """Replace keys and passwords with ***. A server may echo them, and our output may be logged."""
        for secret in filter(None, self.secrets):
            text = text.replace(secret, "***")
        return text

    def request(self, path: str, body: dict | None = None) -> Any:
        for wait in self.waits:
            try:
                return self.request_once(path, body)
            except Failure as failure:
                seconds = failure.retry_after or wait  # the server's Retry-After takes priority
                if failure.kind is not Kind.TRANSIENT or seconds > LONGEST_WAIT:
                    raise
                say(f"waiting {seconds:.0f} s: {failure.cause}")
                time.sleep(seconds)
        return self.request_once(path, body)

    def request_once(self, path: str, body: dict | None) -> Any:
        """POST the body, or GET if there is none, and return the reply's JSON.

        No proxy is used and no redirect is followed, so frames go only to the address in --vlm.
        """
        seconds = DEADLINE if body else 10  # a GET only lists the models, which is quick
        method, data = ("POST", json.dumps(body)) if body else ("GET", None)
        connection = self.connection_type(self.host, timeout=seconds)
        text = ""
        try:
            connection.connect()
            end_time = time.monotonic() + seconds
            # The socket's built-in timeout restarts with each byte received, so a slow reply could
            # go on for ever. This timer limits the total time.
            timer = threading.Timer(seconds, connection.sock.shutdown, args=[socket.SHUT_RDWR])
            timer.daemon = True
            timer.start()
            try:
                connection.request(method, self.path + path + self.query, data, self.headers)
                response = connection.getresponse()
                text = response.read().decode(errors="replace")
            finally:
                timer.cancel()
            if time.monotonic() >= end_time:  # the timer may have truncated the reply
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
            connection.close()

    def served_model(self) -> dict:
        """Fetch the model's entry in /models. It is not cached, since the server may change its model."""
        listing = self.request("/models")
        models = (listing.get("data") if isinstance(listing, dict) else listing) or []
        if not models:
            raise Failure(Kind.TRANSIENT, "the VLM's server has no model yet: load or pull one")
        matching = [
            entry
            for entry in models
            if not self.name or entry["id"] in (self.name, f"{self.name}:latest")
        ]
        if len(matching) != 1:
            cause = "choose one of the models of the VLM's server with --vlm-model"
            served = ", ".join(entry["id"] for entry in models)
            raise Failure(Kind.SETUP, cause, self.without_secrets(served))
        return matching[0]

    def identity(self) -> str:
        """Describe the model, as a key for its cached answers. Fields that vary by request are dropped."""
        entry = self.served_model()
        entry["permission"] = None  # vLLM puts a new random id here each time
        # Some servers give the time of the request as "created". A time within 10 s of now is dropped.
        if abs((entry.get("created") or 0) - time.time()) < 10:
            entry["created"] = None
        return f"{self.host}{self.path} {entry}"

    def release(self) -> None:
        """Do nothing, since a remote model takes none of our memory."""

    def ask(self, stills: Stills, questions: list[Question]) -> list[list[float]]:
        frames: list[CaptionedImage] = []
        for jpeg, seconds in zip(stills.jpegs, stills.seconds, strict=True):
            uri = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
            # The caption gives the time, and also keeps a server from merging adjacent images.
            caption = {"type": "text", "text": f"Frame at {seconds:.1f} seconds:"}
            frames.append([caption, {"type": "image_url", "image_url": {"url": uri}}])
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

    def choose_dialect(self, model: str, frames: list[CaptionedImage], question: Question) -> dict:
        """Return the first dialect that gets an answer, and check that the server reads every frame."""
        for dialect in DIALECTS:
            try:
                reply = self.chat(dialect, model, frames, question)
            except Failure as failure:
                if failure.status == 500:  # the server has failed, or its model takes no images
                    self.raise_if_text_only(dialect, model, frames, question)
                # Kind.REQUEST means that the server refused this request, perhaps for its parameters.
                # Some servers answer 403 (Forbidden) to a parameter that they forbid, such as logprobs.
                may_be_the_dialect = failure.kind is Kind.REQUEST or failure.status == 403
                if not may_be_the_dialect or dialect is DIALECTS[-1]:
                    raise
                continue
            if any(probabilities(reply["choices"][0], question.options)):
                break
        else:
            text = self.without_secrets(reply["choices"][0]["message"]["content"] or "")
            raise Failure(Kind.REQUEST, "the VLM's answer names no class", text)

        def tokens_with(shown: list[CaptionedImage]) -> int:
            return prompt_tokens(self.chat(dialect, model, shown, question))

        # A server whose context is too short drops frames without saying so. The sign of this is
        # that the last frame adds less than half as many tokens to the prompt as the first.
        if prompt_tokens(reply):
            added_by_last = prompt_tokens(reply) - tokens_with(frames[:-1])
            added_by_first = tokens_with(frames[:1]) - tokens_with([])
            if added_by_last < added_by_first / 2:
                raise Failure(
                    Kind.SETUP,
                    "the VLM's server drops frames: raise its context length, or lower --vlm-frames",
                )
        return dialect

    def raise_if_text_only(
        self, dialect: dict, model: str, frames: list[CaptionedImage], question: Question
    ) -> None:
        """Check whether an HTTP 500 came from a text-only model.

        Such a model answers the question without the frames, and fails again with them.
        """
        self.chat(dialect, model, [], question)
        try:
            self.chat(dialect, model, frames, question)
        except Failure as failure:
            if failure.status == 500:
                raise Failure(
                    Kind.SETUP,
                    "the VLM's server takes no images: serve a vision model (llama-server needs --mmproj)",
                ) from None

    def chat(
        self, dialect: dict, model: str, frames: list[CaptionedImage], question: Question
    ) -> dict:
        parts = [part for frame in frames for part in frame]
        message = {"role": "user", "content": [*parts, {"type": "text", "text": question.text}]}
        return self.request("/chat/completions", dialect | {"model": model, "messages": [message]})


def prompt_tokens(reply: dict) -> int:
    """The length of the prompt in tokens, as the server reports it, or 0 if it does not."""
    return (reply.get("usage") or {}).get("prompt_tokens") or 0
