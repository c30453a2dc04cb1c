"""Reads a model server's reply. It is an answer, or names no class, or is a fault of the server.

Its status and fields decide which. Of its words, only a line that is plainly one option counts.
"""

import json
import math
import re
from string import ascii_uppercase as LETTERS

from .failure import Failure, Kind, http_failure

# What Azure, OpenAI, Alibaba and OpenRouter write in an error if their filter refuses the pictures.
FILTER_ERROR = "content_filter|content_policy|data_inspection_failed|input was flagged"
FILTERED = "content_filter"  # the finish_reason of a filtered reply
CUT_OFF = "length"  # that of a reply which reached the server's limit
FINISHED = ("", "stop", "stop_sequence", "eos", "eos_token", "end_turn")  # those of a whole one
# What may stand before the option on its line, such as "The correct answer is", once it is squeezed.
STATEMENT = "(the)?(best|correct|final)?(answer|option|choice)(is)?(option)?"


def read_models(status: int, text: str, is_needed: bool) -> list[str]:
    """The ids in a reply to /models. A server may lack that page, which matters only if it `is_needed`."""
    if status != 200 and (is_needed or status == 503):  # 503: it is still loading
        raise http_failure(status)
    try:
        listing = json.loads(text)
        entries = listing["data"] if isinstance(listing, dict) else listing
        return [entry["id"] for entry in entries]
    except (ValueError, LookupError, TypeError):
        return []


def read_completion(status: int, text: str) -> dict:
    """The fields of the reply and of its first choice, together. A fault of the server is raised."""
    reply = json.loads(text) if status == 200 else {}
    choice = (reply.get("choices") or [{}])[0]
    error = reply.get("error") or choice.get("error") or ""
    reason = str(choice.get("finish_reason") or "").lower()
    complaint = text if status in (400, 403) else str(error)
    if reason.startswith((FILTERED, "safety", "refusal")) or re.search(FILTER_ERROR, complaint):
        return {"finish_reason": FILTERED}
    if error:  # a gateway sends 200 before it knows the outcome, and the true status in the error
        code = error.get("code") if isinstance(error, dict) else None
        status = code if isinstance(code, int) and 400 <= code < 600 else 502
    if status != 200:
        raise http_failure(status)
    message = choice.get("message") or {}
    has_words = message.get("content") or message.get("refusal")
    if reason not in (*FINISHED, CUT_OFF) or not message or not (reason or has_words):
        raise Failure(Kind.TRANSIENT, "the VLM's server did not finish its reply")
    return reply | choice | {"finish_reason": reason}


def words_of(choice: dict) -> str:
    """What the model said, without its reasoning. A reply that was cut off says nothing."""
    if choice["finish_reason"] == CUT_OFF:
        return ""
    content = choice.get("message", {}).get("content") or ""
    return content.rpartition("</think>")[2].partition("<think>")[0].strip()


def squeezed(text: str) -> str:
    """Only its letters, digits and question marks: "**B. Property Crime**" is "bpropertycrime"."""
    return re.sub(r"<[^<>]*>|\\boxed|[^\w?]|_", "", text).lower()


def options_on(line: str, options: dict[str, str]) -> set[int]:
    """The options that this whole line is, by their letter, by their name or by both."""
    found = set()
    for number, (name, description) in enumerate(options.items()):
        letter = LETTERS[number].lower()
        named = f"{re.escape(squeezed(name))}({re.escape(squeezed(description))})?"
        if re.fullmatch(f"({STATEMENT})?({letter}|{letter}?{named})", squeezed(line)):
            found.add(number)
    return found


def named_option(words: str, options: dict[str, str]) -> int | None:
    """The option on the first or the last line. None if there is none, or if a line has another."""
    by_line = [options_on(line, options) for line in words.splitlines() if squeezed(line)]
    named = set().union(*by_line)
    return named.pop() if len(named) == 1 and (by_line[0] or by_line[-1]) else None


def probabilities(choice: dict, options: dict[str, str]) -> list[float]:
    """Each option's probability, from the top log-probabilities at the position of the answer's letter.

    Without those, the option that the reply names gets 1. If it names none, every option gets 0.
    """
    named = named_option(words_of(choice), options)
    if named is None:
        return [0.0] * len(options)
    tokens = (choice.get("logprobs") or {}).get("content") or []
    at_letter = [token for token in tokens if letter_in(token) == LETTERS[named]]
    # If the letter occurs twice, as in "A. A man...", its position is not known.
    alternatives = at_letter[0].get("top_logprobs") if len(at_letter) == 1 else None
    mass = dict.fromkeys(LETTERS[: len(options)], 0.0)
    for other in alternatives or []:
        if letter_in(other) in mass and other["logprob"] is not None:
            mass[letter_in(other)] += math.exp(other["logprob"])
    total = sum(mass.values())
    if 0 < total < math.inf:
        return [p / total for p in mass.values()]
    return [float(number == named) for number in range(len(options))]


def letter_in(token: dict) -> str:
    return token["token"].strip().strip('"')  # in JSON, a quote may share the letter's token


def letters_only(options: dict[str, str]) -> dict:
    """A response_format that allows only replies such as {"answer": "C"}."""
    schema = {
        "type": "object",  # OpenAI takes no other type at the top
        "properties": {"answer": {"type": "string", "enum": list(LETTERS[: len(options)])}},
        "required": ["answer"],
        "additionalProperties": False,
    }
    return {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": schema}}
