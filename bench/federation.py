"""The time of a round: the real nodes, ours or Flower's, with the local epochs left out.

python bench/federation.py 3 10 20 30     our server's time and peak memory, by number of sites (Linux)
"""

import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "examples")]
ROUNDS = 20


def node(side: str) -> None:
    if side == "ours":
        from fedgate.runtime import processes

        processes.tune()
    from fedgate import train

    train.Trainer.local_epochs = lambda *_: 0.0
    __import__("fedgate" if side == "ours" else "flower_fleet").main()


def echo() -> float:
    """The floor: three TLS connections each carry the model's bytes there and back."""
    import grpc

    from fedgate.proto import keys

    keys.issue(Path("keys"), 1)
    key, certificate = keys.read(Path("keys/server.pem"), 2)
    options = [
        ("grpc.max_receive_message_length", -1),
        ("grpc.ssl_target_name_override", keys.SERVER_NAME),
    ]
    options += [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    handler = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
    server = grpc.server(
        ThreadPoolExecutor(3), [grpc.method_handlers_generic_handler("e", handler)], options=options
    )
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(key, certificate)]))
    server.start()
    credentials, payload, times = (
        grpc.ssl_channel_credentials(certificate),
        os.urandom(11_880_000),
        [],
    )
    calls = [
        grpc.secure_channel(f"127.0.0.1:{port}", credentials, options).unary_unary("/e/Echo")
        for _ in range(3)
    ]
    for _ in range(ROUNDS):
        started = time.perf_counter()
        for future in [call.future(payload) for call in calls]:
            future.result()
        times.append(time.perf_counter() - started)
    server.stop(None)
    return statistics.median(times)


def measure(side: str, sites: int = 3) -> dict[str, float]:
    """In the working folder, which must be empty."""
    if side == "echo":
        return {"seconds": echo()}
    from fedgate.experiment import synthetic

    synthetic.write(Path("data"), {"Train": [1, 0, 0, 0, 1]})
    Path("site-0.txt").write_text("DestructionTrain000\nNormalVideosTrain000\n")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    if side == "ours":
        first = f"--role server --listen 127.0.0.1:{port} --clients {sites} --vlm none --out ."
        first += f" --rounds {ROUNDS}"
        others = [
            f"--role client --server 127.0.0.1:{port} --key keys/site-{n}.pem" for n in range(sites)
        ]
    else:
        first, others = f"server {port} --rounds {ROUNDS}", [f"site {port}"] * sites

    def start(arguments: str, output: int) -> subprocess.Popen:
        command = [sys.executable, __file__, "node", side, *arguments.split()]
        return subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL, text=True)

    nodes, ends = [server := start(first, subprocess.PIPE)], []
    try:
        for line in server.stdout:
            if len(nodes) == 1:  # its first line: it listens
                nodes += [start(arguments, subprocess.DEVNULL) for arguments in others]
            elif re.match(r"round \d+/\d+(: loss|$)", line):
                ends.append(time.perf_counter())
                if len(ends) == ROUNDS:
                    break
        result = {"seconds": statistics.median(b - a for a, b in zip(ends, ends[1:], strict=False))}
        with suppress(OSError, TypeError):
            result["peak_mb"] = (
                int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1])
                / 1e3
            )
        return result
    finally:
        for process in nodes:
            process.kill()
            process.wait()


if __name__ == "__main__":
    if sys.argv[1:2] == ["node"]:
        _, _, side, *sys.argv[1:] = sys.argv
        node(side)
    else:
        for count in map(int, sys.argv[1:] or [3]):
            with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
                print(count, "sites:", measure("ours", count), flush=True)
