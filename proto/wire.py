"""gRPC connections, their limits, and weights as bytes."""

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
VERSION = ("fedgate-protocol", "4")  # the header of every call
MAX_MESSAGE = 32 * 2**20  # the server accepts a message of the model's size plus this many bytes
MAX_MODEL = 2**30  # bytes
MAX_VIDEOS = 1_000_000  # the most videos that a site may declare
MAX_QUEUED = 16  # the most requests that may wait for the VLM
HEARTBEAT_SECONDS = 2
HEARTBEAT_TIMEOUT = 18  # seconds without a heartbeat, after which a node counts as dead
HOUR_MS = 3_600_000
# The statuses by which a server refuses a call. Any other status may come from a bad link, and is retried.
REFUSALS = ("INVALID_ARGUMENT", "FAILED_PRECONDITION", "PERMISSION_DENIED", "UNIMPLEMENTED")
SETTINGS = {
    "grpc.keepalive_time_ms": 30_000,  # pings keep a router from forgetting an idle connection
    "grpc.keepalive_timeout_ms": 120_000,
    # Wait long for HTTP/2's acknowledgements. On a slow link, they queue behind the model's weights.
    "grpc.http2.ping_timeout_ms": HOUR_MS,
    "grpc.http2.settings_timeout": HOUR_MS,
    "grpc.http2.max_pings_without_data": 0,  # no limit on the pings that are sent
    "grpc.http2.max_ping_strikes": 0,  # no limit on the pings that are received
    "grpc.so_reuseport": 0,  # so that a second server cannot share the port
    "grpc.enable_http_proxy": 0,
    "grpc.max_reconnect_backoff_ms": 2000,
}
SITE_SETTINGS = {
    "grpc.ssl_target_name_override": keys.SERVER_NAME,
    "grpc.max_receive_message_length": -1,  # the model may be of any size
    "grpc.use_local_subchannel_pool": 1,  # each channel has a connection of its own
}


def pack(weights: Weights) -> bytes:
    """The weights as bytes. 3D kernels are channels-last in memory, and stay so to avoid a copy."""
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
    """Return a server that is not yet started, and its port. It accepts only this federation's keys."""
    model_bytes = sum(tensor.nbytes for tensor in weights.values())
    if model_bytes > MAX_MODEL:
        raise Refusal(
            f"the model is {model_bytes / 2**30:.1f} GiB, and at most 1 GiB can be sent:"
            " use a smaller one, or --role all --in-process"
        )
    keys.issue(key_folder, clients)
    key, certificate = keys.read(key_folder / "server.pem", parts=2)
    credentials = grpc.ssl_server_credentials(
        [(key, certificate)], certificate, require_client_auth=True
    )
    settings = SETTINGS | {"grpc.max_receive_message_length": model_bytes + MAX_MESSAGE}
    max_calls = 8 * clients + 2 * MAX_QUEUED  # at one time, each in a thread of its own
    server = grpc.server(
        ThreadPoolExecutor(max_calls, thread_name_prefix=CALL_THREADS),
        options=list(settings.items()),
        maximum_concurrent_rpcs=max_calls,
    )
    try:
        return server, server.add_secure_port(check_address(address, "--listen"), credentials)
    except RuntimeError:
        raise Refusal(
            f"cannot listen on {address}: the port is in use, or the address is not this machine's"
        ) from None


class Connection:
    """A site's connection to the server. Heartbeats use a second channel, so weights cannot delay them."""

    def __init__(self, options: Options) -> None:
        self.address = check_address(options.server, "--server")
        self.key_file = options.key
        self.process = secrets.token_hex(8)  # distinguishes processes that use the same key
        # The last problem that `say_waiting` printed, so that it is not printed twice in a row. Callers
        # clear `last_problem` after a successful call.
        self.last_problem = ""
        self.channels: list[grpc.Channel] = []
        self.closed = threading.Event()
        self.connect(keys.of_site(options.key))
        threading.Thread(target=self.send_heartbeats, daemon=True).start()

    def connect(self, key_parts: list[bytes]) -> None:
        """Open new channels. Calls on the old ones end as CANCELLED."""
        key, certificate, server_certificate = self.key_parts = key_parts
        credentials = grpc.ssl_channel_credentials(server_certificate, key, certificate)
        settings = list((SETTINGS | SITE_SETTINGS).items())
        old_channels = self.channels
        self.channels = [
            grpc.secure_channel(f"dns:///{self.address}", credentials, settings) for _ in range(2)
        ]
        self.stub, self.heartbeat_stub = map(FedGateStub, self.channels)
        for channel in old_channels:
            channel.close()

    def close(self) -> None:
        self.closed.set()
        for channel in self.channels:
            channel.close()

    def send_heartbeats(self) -> None:
        """Send heartbeats until `close`, and reconnect whenever the server stops answering them.

        Calls other than heartbeats have no deadline, since a link may be slow. If such a call hangs,
        reconnecting cancels it.
        """
        last_answer = time.monotonic()

        def on_answer(call: grpc.Future) -> None:
            nonlocal last_answer
            if not call.cancelled() and not call.exception():
                last_answer = time.monotonic()

        while not self.closed.wait(HEARTBEAT_SECONDS):
            if time.monotonic() - last_answer > HEARTBEAT_TIMEOUT:
                self.connect(self.key_parts)
                last_answer = time.monotonic()
            with suppress(ValueError):  # the channel was closed
                request = pb.Process(process=self.process)
                call = self.heartbeat_stub.Heartbeat.future(
                    request, timeout=120, metadata=[VERSION]
                )
                call.add_done_callback(on_answer)

    def call(self, method: str, request: Any) -> Any:
        with suppress(ValueError):  # the channel has just been replaced, so use the new one
            return getattr(self.stub, method)(request, metadata=[VERSION])
        return getattr(self.stub, method)(request, metadata=[VERSION])

    def transient_cause(self, error: grpc.RpcError) -> str:
        """Return why a call failed, if trying again may help. Otherwise raise a Refusal."""
        # gRPC has no status codes for TLS errors, so recognise them by their text.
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

    def say_waiting(self, problem: str) -> None:
        if problem != self.last_problem:
            say(f"waiting for the server at {self.address}: {problem}")
        self.last_problem = problem

    def retry(self, action: Callable[[], T]) -> T:
        """Repeat the action until it works or is refused."""
        while True:
            try:
                return action()
            except grpc.RpcError as error:
                self.say_waiting(self.transient_cause(error))
                time.sleep(0.5)

    def try_once(self, action: Callable, *arguments: object) -> None:
        """Run the action once. Print a failure instead of raising it.

        Screening must continue, whatever the server does.
        """
        try:
            try:
                action(*arguments)
            except grpc.RpcError as error:
                self.say_waiting(self.transient_cause(error))
        except (Refusal, OSError) as problem:
            self.say_waiting(str(problem))
            # The user may have replaced a wrong key, so reconnect if the key file has changed. Ignore
            # errors in reading the file, since it may be only partly copied.
            with suppress(Refusal, OSError):
                if keys.of_site(self.key_file) != self.key_parts:
                    self.connect(keys.of_site(self.key_file))
