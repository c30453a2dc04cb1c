"""The three kinds of failure of a VLM.

A failure's `cause` is in our own words, so it may be sent to a site. The message from a model server
or a library may hold a secret, so it is only printed on this machine.
"""

import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from enum import Enum
from http.client import HTTPException
from urllib.error import HTTPError

import torch

from ..config import Refusal


class Kind(Enum):
    TRANSIENT = "the same request may work later"
    REQUEST = "this request fails, but others may work"
    SETUP = "nothing will work until someone fixes the set-up"


class Failure(Refusal):
    status = 0  # the HTTP status, or 0 if the failure was not an HTTP error
    retry_after = 0.0  # the seconds that the server asked us to wait

    def __init__(self, kind: Kind, cause: str, message: str = "") -> None:
        message = " ".join(message.split())[:400]
        super().__init__(f"{cause} (it said {message!r})" if message else cause)
        self.kind, self.cause = kind, cause


def retry_after(error: HTTPError) -> float:
    """The seconds to wait, or 0 if there is no Retry-After header. The header holds seconds or a date."""
    header = error.headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return 0.0


def kind_and_cause(error: Exception) -> tuple[Kind, str]:
    if isinstance(error, HTTPError):
        status = f"the VLM's server answers HTTP {error.code}"
        # 408 is a timeout, 409 a conflict, and 429 too many requests.
        if error.code in (408, 409, 429) or error.code >= 500:
            return Kind.TRANSIENT, f"{status}: it is busy or has failed"
        if error.code in (400, 413, 422):  # the request is malformed, too large or unusable
            return (
                Kind.REQUEST,
                f"{status}: it refuses these frames, perhaps as too many or too large",
            )
        if error.code in (401, 403):
            return Kind.SETUP, f"{status}: set FEDGATE_VLM_KEY to a valid API key"
        return Kind.SETUP, f"{status}: fix --vlm or --vlm-model"
    if isinstance(error, OSError | HTTPException):
        return Kind.TRANSIENT, "the VLM's server does not answer in time: start it, or fix --vlm"
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return Kind.TRANSIENT, "the VLM ran out of memory: free some, or lower --vlm-frames"
    return Kind.REQUEST, f"the VLM failed with {type(error).__name__}"
