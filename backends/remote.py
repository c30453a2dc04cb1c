"""A VLM behind an OpenAI-compatible server, such as vLLM, llama.cpp or Ollama."""

import base64
import json
import os
import socket
import threading
import time
from http.client import HTTPConnection, HTTPSConnection
from typing import Any
from urllib.parse import unquote, urlsplit

from ..config import Refusal
from ..runtime.terminal import say
from ..vlm import Question, Stills
from . import reply
from .failure import Failure, Kind, kind_and_cause, seconds_to_wait

DEADLINE = 600  # seconds for one answer
LONGEST_WAIT = 900  # seconds. If a server asks us to wait for longer, the request fails.
# A dialect is a set of request parameters. Some servers refuse some, so these are tried in turn.
DIALECTS: list[dict] = [
    {"temperature": 0, "logprobs": True, "top_logprobs": 20},
    {"temperature": 0, "logprobs": True, "top_logprobs": 5},
    {"temperature": 0},
    {},
]
# The statuses with which servers refuse a parameter.
BAD_PARAMETER = (400, 403, 422)
# A text-only model sees a placeholder for each image, which adds 6 or 7 tokens to the prompt.
FEWEST_IMAGE_TOKENS = 10
SECOND_QUESTION = "Choose the closest option. Reply with its letter, and nothing else."
OTHER_MODEL = "the VLM's server lacks the model, or has changed it: choose one with --vlm-model"
TEXT_ONLY = "the VLM's server takes no images: serve a vision model (llama-server needs --mmproj)"


class RemoteVLM:
    def __init__(self, url: str, name: str | None) -> None:
        self.name = name  # the model's id. If it is not given, it is fixed at the first listing.
        self.needs_list = not name
        self.replies_as: str | None = None  # the model that the first reply named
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
        """POST the body, or GET if there is none, and return what the reply says.

        No proxy is used and no redirect is followed, so frames go only to the address in --vlm.
        """
        seconds = DEADLINE if body else 10  # a GET only lists the models, which is quick
        method, data = ("POST", json.dumps(body)) if body else ("GET", None)
        connection = self.connection_type(self.host, timeout=seconds)
        text = retry_after = ""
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
            retry_after = response.headers.get("Retry-After", "")
            if body:
                return reply.read_completion(response.status, text)
            return reply.read_models(response.status, text, self.needs_list)
        except Exception as error:
            message = self.without_secrets(text or str(error))
            failure = Failure(*kind_and_cause(error), message, getattr(error, "status", 0))
            failure.retry_after = seconds_to_wait(retry_after)
            raise failure from None
        finally:
            connection.close()

    def identity(self) -> str:
        """The model's address and id. Raises a Failure if the server no longer lists that model."""
        listed = self.request("/models")
        if not listed and self.needs_list:
            cause = "the VLM's server has no model yet: load or pull one, or give --vlm-model"
            raise Failure(Kind.TRANSIENT, cause)
        if not self.name and len(listed) == 1:
            self.name = listed[0]
        if listed and not {self.name, f"{self.name}:latest"} & set(listed):  # Ollama adds :latest
            cause = (
                OTHER_MODEL if self.name else "choose one of the server's models with --vlm-model"
            )
            raise Failure(Kind.SETUP, cause, self.without_secrets(", ".join(listed)))
        return f"{self.host}{self.path} {self.name}"

    def release(self) -> None:
        """Do nothing, since a remote model takes none of our memory."""

    def ask(self, stills: Stills, questions: list[Question]) -> list[list[float]]:
        frames: list[dict] = []  # parts of a message: a caption, its image, the next caption, ...
        for jpeg, seconds in zip(stills.jpegs, stills.seconds, strict=True):
            uri = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
            # The caption gives the time, and also keeps a server from merging adjacent images.
            caption = {"type": "text", "text": f"Frame at {seconds:.1f} seconds:"}
            frames += [caption, {"type": "image_url", "image_url": {"url": uri}}]
        self.identity()  # raises if the server has changed its model
        if self.dialect is None:  # the first question is the trial
            self.dialect = self.negotiate(frames, questions[0])
        return [self.answer(self.dialect, frames, question) for question in questions]

    def answer(self, dialect: dict, frames: list[dict], question: Question) -> list[float]:
        """Each option's probability. All are 0 if the pictures are filtered, or it twice names no class."""
        messages = asking(frames, question)
        first = last = self.chat(dialect, messages)
        is_filtered = first["finish_reason"] == reply.FILTERED
        # A reply that was cut off is retried in this way too, since a model may loop until the limit.
        if not is_filtered and not any(reply.probabilities(first, question.options)):
            messages.append({"role": "assistant", "content": reply.words_of(first) or "..."})
            messages.append({"role": "user", "content": SECOND_QUESTION})
            schema = {"response_format": reply.letters_only(question.options)}
            _, last = self.first_accepted([dialect | schema, dialect], messages)
        answer = reply.probabilities(last, question.options)
        if not any(answer):
            if reply.CUT_OFF in (first["finish_reason"], last["finish_reason"]):
                cause = "the VLM's reply was cut off: raise its server's context or token limit"
                raise Failure(Kind.REQUEST, cause)
            said = self.without_secrets(reply.words_of(last) or last["finish_reason"])
            say(f"the VLM names no class: {said[:400]!r}")
        return answer

    def first_accepted(self, dialects: list[dict], messages: list[dict]) -> tuple[dict, dict]:
        """The first of these dialects that the server does not refuse, and the reply in it."""
        *preferred, last = dialects
        for dialect in preferred:
            try:
                return dialect, self.chat(dialect, messages)
            except Failure as failure:
                if failure.status not in BAD_PARAMETER:
                    raise
        return last, self.chat(last, messages)

    def negotiate(self, frames: list[dict], question: Question) -> dict:
        """Find the server's dialect, and check by its counts of tokens that it looks at every frame."""
        dialect, without_images = self.first_accepted(DIALECTS, asking([], question))

        def tokens_added(shown: list[dict]) -> int:
            choice = self.chat(dialect, asking(shown, question))
            return prompt_tokens(choice) - prompt_tokens(without_images)

        try:
            by_one_image = tokens_added(frames[1:2])
        except Failure as failure:
            if failure.status not in (400, 422, 500):  # these are how servers refuse an image
                raise
            raise Failure(Kind.SETUP, TEXT_ONLY, failure.message) from None
        if not prompt_tokens(without_images):  # this server does not count them
            return dialect
        if by_one_image < FEWEST_IMAGE_TOKENS:
            raise Failure(Kind.SETUP, TEXT_ONLY)
        # A server whose context is too short drops frames without saying so.
        by_last_frame = tokens_added(frames) - tokens_added(frames[:-2])
        if by_last_frame < by_one_image / 2:
            raise Failure(
                Kind.SETUP,
                "the VLM's server drops frames: raise its context length, or lower --vlm-frames",
            )
        return dialect

    def chat(self, dialect: dict, messages: list[dict]) -> dict:
        body = dialect | {"model": self.name, "messages": messages}
        choice = self.request("/chat/completions", body)
        self.replies_as = self.replies_as or choice.get("model")
        if choice.get("model") and choice["model"] != self.replies_as:
            raise Failure(Kind.SETUP, OTHER_MODEL, self.without_secrets(choice["model"]))
        return choice


def asking(frames: list[dict], question: Question) -> list[dict]:
    return [{"role": "user", "content": [*frames, {"type": "text", "text": question.text}]}]


def prompt_tokens(choice: dict) -> int:
    """The length of the prompt in tokens, as the server reports it, or 0 if it does not."""
    return (choice.get("usage") or {}).get("prompt_tokens") or 0
