"""The three kinds of failure of a VLM.

A failure's `cause` is in our own words, so it may be sent to a site. The message from a model server
or a library may hold a secret, so it is only printed on this machine.
"""

import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from enum import Enum
from http.client import HTTPException
from ssl import SSLCertVerificationError

from ..config import Refusal
from ..runtime.processes import is_out_of_memory


class Kind(Enum):
    TRANSIENT = "the same request may work later"
    REQUEST = "this request fails, but others may work"
    SETUP = "nothing will work until someone fixes the set-up"


class Failure(Refusal):
    retry_after = 0.0  # the seconds that the server asked us to wait

    def __init__(self, kind: Kind, cause: str, message: str = "", status: int = 0) -> None:
        message = " ".join(message.split())[:400]
        super().__init__(f"{cause} (it said {message!r})" if message else cause)
        self.kind, self.cause, self.message = kind, cause, message
        self.status = status  # the HTTP status, or 0 if the failure was not an HTTP error


def seconds_to_wait(header: str) -> float:
    """Read a Retry-After header, which holds seconds or a date. It is 0 if there is neither."""
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return 0.0


def http_failure(status: int) -> Failure:
    kind, remedy = Kind.SETUP, "fix --vlm or --vlm-model"
    if status in (408, 409, 429) or status >= 500:  # a timeout, a conflict, or too many requests
        kind, remedy = Kind.TRANSIENT, "it is busy or has failed"
    elif status in (400, 413, 422):  # the request is malformed, too large or unusable
        kind, remedy = Kind.REQUEST, "it refuses these frames, perhaps as too many or too large"
    elif status in (401, 402, 403):
        remedy = "set FEDGATE_VLM_KEY to a valid API key that has credit"
    return Failure(kind, f"the VLM's server answers HTTP {status}: {remedy}", status=status)


def kind_and_cause(error: Exception) -> tuple[Kind, str]:
    if isinstance(error, Failure):
        return error.kind, error.cause
    if is_out_of_memory(error):
        return Kind.TRANSIENT, "the VLM ran out of memory: free some, or lower --vlm-frames"
    if isinstance(error, SSLCertVerificationError):
        remedy = "set SSL_CERT_FILE to it or to its issuer's, and use the host name that it has"
        return Kind.SETUP, f"the certificate of the VLM's server is not trusted: {remedy}"
    if isinstance(error, OSError | HTTPException):
        return Kind.TRANSIENT, "the VLM's server does not answer in time: start it, or fix --vlm"
    return Kind.REQUEST, f"the VLM failed with {type(error).__name__}"
