"""The three kinds of failure of a VLM, told apart in one place.

A failure's `cause` is in our own words, so a site may hear it and a run may store it. What a model
server or a library said may hold a secret, and is only for this machine's terminal.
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
    TRY_AGAIN = "the same request may work later"
    THIS_VIDEO = "these frames get no label, but others may"
    THIS_SETUP = "nothing will work until someone mends it"


class Failure(Refusal):
    status = 0  # of the HTTP response, if there was one
    retry_after = 0.0  # the seconds that the server asked us to wait

    def __init__(self, kind: Kind, cause: str, said: str = "") -> None:
        said = " ".join(said.split())[:400]
        super().__init__(f"{cause} (it said {said!r})" if said else cause)
        self.kind, self.cause = kind, cause


def retry_after(error: HTTPError) -> float:
    """The header holds seconds or a date."""
    header = error.headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return 0.0


def kind_and_cause(error: Exception) -> tuple[Kind, str]:
    if isinstance(error, HTTPError):
        answers = f"the VLM's server answers HTTP {error.code}"
        if error.code in (408, 409, 429) or error.code >= 500:
            return Kind.TRY_AGAIN, f"{answers}: it is busy or has failed"
        if error.code in (400, 413, 422):
            return (
                Kind.THIS_VIDEO,
                f"{answers}: it refuses these frames, perhaps as too many or too large",
            )
        if error.code in (401, 403):
            return Kind.THIS_SETUP, f"{answers}: set FEDGATE_VLM_KEY to a valid API key"
        return Kind.THIS_SETUP, f"{answers}: mend --vlm or --vlm-model"
    if isinstance(error, OSError | HTTPException):
        return Kind.TRY_AGAIN, "the VLM's server does not answer in time: start it, or mend --vlm"
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return Kind.TRY_AGAIN, "the VLM ran out of memory: free some, or lower --vlm-frames"
    return Kind.THIS_VIDEO, f"the VLM failed with {type(error).__name__}"
