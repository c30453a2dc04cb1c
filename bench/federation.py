"""Time a round between real processes, under FedGate or Flower, with the local epochs left out.

python bench/federation.py 3 10 20 30

That prints the seconds of a FedGate round with 3, 10, 20 and 30 sites, and on Linux the server's peak memory.
As in bench/run.py, the side named "ours" is FedGate, and the baseline is Flower.
"""

import importlib
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from itertools import pairwise
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "examples")]
ROUNDS = 20
MODEL_BYTES = 11_880_000


def run_node(side: str) -> None:
    """Be a server or a site, as sys.argv says, but skip the training."""
    if side == "ours":
        from fedgate.runtime import processes

        processes.tune()
    from fedgate import train

    program = importlib.import_module("fedgate" if side == "ours" else "flower_fleet")
    with mock.patch.object(train.Trainer, "local_epochs", lambda *_: 0.0):
        program.main()


def time_echo() -> float:
    """Time the least that a round must do: three TLS connections carry a model's bytes there and back."""
    import grpc

    from fedgate.proto import keys

    keys.issue(Path("keys"), 1)
    key, certificate = keys.read(Path("keys/server.pem"), 2)
    options = [
        ("grpc.max_receive_message_length", -1),
        ("grpc.ssl_target_name_override", keys.SERVER_NAME),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
    ]

    def echo(request: bytes, context: grpc.ServicerContext) -> bytes:
        return request

    handler: grpc.RpcMethodHandler[bytes, bytes] = grpc.unary_unary_rpc_method_handler(echo)
    service = grpc.method_handlers_generic_handler("e", {"Echo": handler})
    server = grpc.server(ThreadPoolExecutor(3), [service], options=options)
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(key, certificate)]))
    server.start()

    credentials = grpc.ssl_channel_credentials(certificate)
    calls: list[grpc.UnaryUnaryMultiCallable[bytes, bytes]] = [
        grpc.secure_channel(f"127.0.0.1:{port}", credentials, options).unary_unary("/e/Echo")
        for _ in range(3)
    ]
    payload = os.urandom(MODEL_BYTES)
    times = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        for future in [call.future(payload) for call in calls]:
            future.result()
        times.append(time.perf_counter() - started)
    server.stop(None)
    return statistics.median(times)


def node_arguments(side: str, sites: int) -> tuple[str, list[str]]:
    """Return the server's command-line arguments, and those of each site."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]  # a free one
    if side != "ours":
        return f"server {port} --rounds {ROUNDS}", [f"site {port}"] * sites
    address = f"127.0.0.1:{port}"
    return (
        f"--role server --listen {address} --clients {sites} --vlm none --out . --rounds {ROUNDS}",
        [f"--role client --server {address} --key keys/site-{n}.pem" for n in range(sites)],
    )


def start_node(side: str, arguments: str, stdout: int) -> subprocess.Popen[str]:
    command = [sys.executable, __file__, "node", side, *arguments.split()]
    return subprocess.Popen(command, stdout=stdout, stderr=subprocess.DEVNULL, text=True)


def peak_megabytes(pid: int) -> float | None:
    """Return the most memory that a running process has held, or None where that is not known."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:  # Only Linux has this file.
        return None
    match = re.search(r"VmHWM:\s+(\d+)", status)
    return int(match[1]) / 1e3 if match else None


def measure(side: str, sites: int = 3) -> dict[str, float]:
    """Return the median seconds of a round, and the server's peak memory. Call it in an empty folder."""
    if side == "echo":
        return {"seconds": time_echo()}
    from fedgate.experiment import synthetic

    synthetic.write(Path("data"), {"Train": [1, 0, 0, 0, 1]})
    Path("site-0.txt").write_text("DestructionTrain000\nNormalVideosTrain000\n")
    server_arguments, site_arguments = node_arguments(side, sites)
    server = start_node(side, server_arguments, subprocess.PIPE)
    nodes = [server]
    try:
        assert server.stdout
        if not server.stdout.readline():  # The server prints its first line once it listens.
            sys.exit(f"the server did not start with {server_arguments}")
        for arguments in site_arguments:
            nodes.append(start_node(side, arguments, subprocess.DEVNULL))
        round_ends = []
        for line in server.stdout:
            if re.match(r"round \d+/\d+(: loss|$)", line):
                round_ends.append(time.perf_counter())
            if len(round_ends) == ROUNDS:
                break
        result = {"seconds": statistics.median(end - start for start, end in pairwise(round_ends))}
        if peak := peak_megabytes(server.pid):
            result["peak_mb"] = peak
        return result
    finally:
        for process in nodes:
            process.kill()
            process.wait()


def main() -> None:
    if sys.argv[1:2] == ["node"]:  # This is how start_node runs this file.
        side = sys.argv[2]
        del sys.argv[1:3]
        run_node(side)
        return
    for sites in [int(count) for count in sys.argv[1:]] or [3]:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            print(sites, "sites:", measure("ours", sites), flush=True)


if __name__ == "__main__":
    main()
