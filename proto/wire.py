"""Connections, their limits, and weights as bytes."""

import re
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import grpc
import safetensors.torch

from ..config import Refusal
from ..model import Weights
from ..runtime.command import CALL_THREADS
from ..runtime.settings import Options
from ..runtime.terminal import say
from . import fedgate_pb2 as pb
from . import keys
from .fedgate_pb2_grpc import FedGateStub

T = TypeVar("T")
VERSION = ("fedgate-protocol", "3")  # the header of every call
MAX_MESSAGE = 32 * 2**20  # that the server takes, beside the size of the model
MAX_MODEL = 2**30
MAX_VIDEOS = 1_000_000  # that a site may declare
MAX_QUEUED = 16  # requests that wait for the VLM
PULSE_SECONDS = 2
SILENCE_SECONDS = 18  # without a pulse, after which a node counts as frozen or cut off
AN_HOUR = 3_600_000  # milliseconds
# The statuses by which a server refuses a call. A bad link can give any other, so those are retried.
REFUSALS = ("INVALID_ARGUMENT", "FAILED_PRECONDITION", "PERMISSION_DENIED", "UNIMPLEMENTED")
SETTINGS = {
    "grpc.keepalive_time_ms": 30_000,  # pings keep a router from forgetting an idle connection
    "grpc.keepalive_timeout_ms": 120_000,
    "grpc.http2.ping_timeout_ms": AN_HOUR,  # on a slow link, these two answers queue behind the model
    "grpc.http2.settings_timeout": AN_HOUR,
    "grpc.http2.max_pings_without_data": 0,  # no limit on pings sent,
    "grpc.http2.max_ping_strikes": 0,  # and no too_many_pings for those received
    "grpc.so_reuseport": 0,
    "grpc.enable_http_proxy": 0,
    "grpc.max_reconnect_backoff_ms": 2000,
}
SITE_SETTINGS = {
    "grpc.ssl_target_name_override": keys.SERVER_NAME,
    "grpc.max_receive_message_length": -1,  # the model may be of any size
    "grpc.use_local_subchannel_pool": 1,  # each channel has a connection of its own
}


def pack(weights: Weights) -> bytes:
    """Kernels travel channels-last, as they lie in memory, so that neither end has to transpose them."""
    stored = {name: t.movedim(1, -1) if t.dim() == 5 else t for name, t in weights.items()}
    return safetensors.torch.save({name: t.cpu().contiguous() for name, t in stored.items()})


def unpack(data: bytes) -> Weights:
    return {
        name: t.movedim(-1, 1) if t.dim() == 5 else t
        for name, t in safetensors.torch.load(data).items()
    }


def check_address(address: str | None, flag: str) -> str:
    match = re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):(\d+)", address or "")
    if not match or int(match[2]) > 65535:
        raise Refusal(f"give {flag} as HOST:PORT" + (f", not {address}" if address else ""))
    return match[0]


def listen(
    address: str, key_folder: Path, clients: int, weights: Weights
) -> tuple[grpc.Server, int]:
    """A server, not yet started, that only holders of this federation's keys can call, and its port."""
    model_bytes = sum(tensor.nbytes for tensor in weights.values())
    if model_bytes > MAX_MODEL:
        raise Refusal(
            f"the model has {model_bytes / 2**30:.1f} GiB, and the limit is 1: use --in-process"
        )
    keys.issue(key_folder, clients)
    key, certificate = keys.read(key_folder / "server.pem", 2)
    credentials = grpc.ssl_server_credentials(
        [(key, certificate)], certificate, require_client_auth=True
    )
    settings = SETTINGS | {"grpc.max_receive_message_length": model_bytes + MAX_MESSAGE}
    calls = 8 * clients + 2 * MAX_QUEUED  # at one time, each in a thread of its own
    server = grpc.server(
        ThreadPoolExecutor(calls, CALL_THREADS),
        options=list(settings.items()),
        maximum_concurrent_rpcs=calls,
    )
    try:
        return server, server.add_secure_port(check_address(address, "--listen"), credentials)
    except RuntimeError:
        raise Refusal(
            f"cannot listen on {address}: the port is in use, or the address is not this machine's"
        ) from None


class Link:
    """A site's end: one connection for the calls, and one for pulses, which no model can hold up."""

    def __init__(self, options: Options) -> None:
        self.address = check_address(options.server, "--server")
        self.key_file = options.key
        self.process = secrets.token_hex(8)
        self.said = ""
        self.channels: list[grpc.Channel] = []
        self.closed = threading.Event()
        self.connect(keys.of_site(options.key))
        threading.Thread(target=self.pulse, daemon=True).start()

    def connect(self, key_parts: list[bytes]) -> None:
        """Anew. Calls on the earlier connections end as CANCELLED."""
        key, certificate, server_certificate = self.key_parts = key_parts
        credentials = grpc.ssl_channel_credentials(server_certificate, key, certificate)
        settings = list((SETTINGS | SITE_SETTINGS).items())
        earlier = self.channels
        self.channels = [
            grpc.secure_channel(f"dns:///{self.address}", credentials, settings) for _ in range(2)
        ]
        self.stub, self.pulse_stub = map(FedGateStub, self.channels)
        for channel in earlier:
            channel.close()

    def close(self) -> None:
        self.closed.set()
        for channel in self.channels:
            channel.close()

    def pulse(self) -> None:
        """No call has a deadline, since a slow link is not a dead one. It ends if the pulses stop."""
        heard = time.monotonic()

        def note(answer: grpc.Future) -> None:
            nonlocal heard
            if not answer.cancelled() and not answer.exception():
                heard = time.monotonic()

        while not self.closed.wait(PULSE_SECONDS):
            if time.monotonic() - heard > SILENCE_SECONDS:
                self.connect(self.key_parts)
                heard = time.monotonic()
            with suppress(ValueError):  # the link was closed
                sign = pb.Sign(process=self.process)
                self.pulse_stub.Pulse.future(sign, 120, [VERSION]).add_done_callback(note)

    def call(self, method: str, request: Any) -> Any:
        with suppress(ValueError):  # the pulse has just closed this connection, and made another
            return getattr(self.stub, method)(request, metadata=[VERSION])
        return getattr(self.stub, method)(request, metadata=[VERSION])

    def explain(self, error: grpc.RpcError) -> str:
        """Why a call failed, if trying again can help. Otherwise a refusal."""
        details = error.details() or ""
        if "CERTIFICATE_VERIFY_FAILED" in details:
            raise Refusal(
                f"the key is from another federation than the server at {self.address},"
                " or this machine's clock is behind: copy a key from that server's keys folder"
            )
        if "Failed to create security handshaker" in details:
            raise Refusal(
                f"{keys.site_file(self.key_file)} is damaged: copy it again from the server"
            )
        if error.code().name in REFUSALS:
            raise Refusal(f"the server at {self.address} refused: {details}")
        return details.split("last error: ")[-1]

    def say_waiting(self, reason: str) -> None:
        if reason != self.said:
            say(f"waiting for the server at {self.address}: {reason}")
        self.said = reason

    def retry(self, action: Callable[[], T]) -> T:
        """Until it works or is refused."""
        while True:
            try:
                return action()
            except grpc.RpcError as error:
                self.say_waiting(self.explain(error))
                time.sleep(0.5)

    def attempt(self, action: Callable, *arguments: object) -> None:
        """Once, for a screener, which goes on gating whatever is wrong with the server or its keys."""
        try:
            try:
                action(*arguments)
            except grpc.RpcError as error:
                self.say_waiting(self.explain(error))
        except (Refusal, OSError) as problem:
            self.say_waiting(str(problem))
            with suppress(Refusal, OSError):  # someone may be copying a new key here
                if keys.of_site(self.key_file) != self.key_parts:
                    self.connect(keys.of_site(self.key_file))
