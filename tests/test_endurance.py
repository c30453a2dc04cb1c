"""Real processes under hard conditions. The environment gives the long forms:

SOAK_SECONDS=600 SOAK_SEED=1 RELAY_MBITS=1 bash tests/run.sh tests/test_endurance.py
"""

import json
import os
import queue
import random
import resource
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress

import pytest
from helpers import TINY, eventually, free_address, model_server
from lamps import lamp, lines, write_lamp_gate

from fedgate.footage.listing import Source
from fedgate.runtime.storage import fingerprint

# A model server that can be killed. It notes each frame's hash and brightness before it answers.
VLM = """
import base64, hashlib, io, json, sys, time
from http.server import BaseHTTPRequestHandler, HTTPServer
from PIL import Image, ImageStat

class Handler(BaseHTTPRequestHandler):
    def reply(self, body):
        self.send_response(200), self.end_headers(), self.wfile.write(json.dumps(body).encode())
    def do_GET(self):
        self.reply({"data": [{"id": "stand-in"}]})
    def do_POST(self):
        parts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
        for jpeg in (base64.b64decode(part["image_url"]["url"].split(",")[1]) for part in parts[1::2]):
            picture = ImageStat.Stat(Image.open(io.BytesIO(jpeg)))
            red = picture.mean[0]
            if picture.stddev[2] > 45:  # not the trial's fire
                print(json.dumps([hashlib.sha256(jpeg).hexdigest(), len(jpeg), red]), flush=True)
        time.sleep(0.2)
        self.reply({"choices": [{"message": {"content": "C"}}]})

HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="fills another process's disk with prlimit")
def test_soak(start, tmp_path):
    rng, seconds = (
        random.Random(os.environ.get("SOAK_SEED", "0")),
        int(os.environ.get("SOAK_SECONDS", 30)),
    )
    hub, cams, out = write_lamp_gate(tmp_path / "hub"), tmp_path / "cams", tmp_path / "site"
    address, port = free_address(), free_address().split(":")[1]

    def footage(kind):
        """A new scene each time, since the same pictures are sent only once."""
        return lamp(
            tmp_path / "new.ts", [(0, 99)] * (kind % 2), 3 + 4 * kind, seed=rng.randrange(10**9)
        ).read_bytes()

    cams.mkdir()

    def vlm():
        with open(tmp_path / "arrived", "a") as file:
            return subprocess.Popen(
                [sys.executable, "-c", VLM, port], stdout=file, stderr=subprocess.DEVNULL
            )

    starts = {
        "vlm": vlm,
        "server": lambda: start("server", out=hub, listen=address, vlm=f"http://127.0.0.1:{port}"),
        "screener": lambda: start(
            "screen",
            cams,
            server=address,
            key=hub / "keys/site-0.pem",
            out=out,
            watch=True,
            settle=1,
        ),
    }
    kinds, numbers = {}, iter(range(10**6))

    def record():
        path, new = rng.choice(list(kinds) or [None]), cams / f"{next(numbers)}.ts"
        act, kind = (
            rng.choice(["new", "new", "append", "replace", "write over", "rename", "delete"]),
            rng.randrange(6),
        )
        if act == "new" or not path:
            new.write_bytes(footage(kinds.setdefault(new, kind)))
        elif act == "append":
            with open(path, "ab") as file:
                file.write(footage(kinds[path]))
        elif act == "rename":
            kinds[path.rename(new)] = kinds.pop(path)
        elif act == "delete":
            path.unlink(), kinds.pop(path)
        else:
            target = tmp_path / "next" if act == "replace" else path
            target.write_bytes(footage(kind))
            target.replace(path)
            kinds[path] = kind

    def disk(room):
        limit = resource.RLIM_INFINITY if room is None else room
        resource.prlimit(
            nodes["screener"].process.pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY)
        )

    nodes = {"vlm": vlm(), "server": starts["server"]().says("serving until")}
    try:
        nodes["screener"] = starts["screener"]().says("conformal rule")
        troubles = []
        for tick in range(5 * seconds):
            record()
            if tick % 25 == 10:
                troubles = troubles or rng.sample(["vlm", "server", "screener", "full", "torn"], 5)
                trouble = troubles.pop()
                if trouble in nodes:
                    nodes[trouble].kill()
                    nodes[trouble] = starts[trouble]()
                else:
                    disk(0 if trouble == "full" else (out / "decisions.jsonl").stat().st_size + 50)
            elif tick % 25 == 0:
                disk(None)
            time.sleep(0.2)
            assert nodes["screener"].process.poll() is None, nodes["screener"].output
        disk(None)

        # A file that the last screener has certainly seen, and that goes before it comes to rest.
        (fleeting := cams / "fleeting.ts").write_bytes(footage(1))
        (cams / "marker.ts").write_bytes(footage(0))
        eventually(lambda: os.utime(fleeting) or "marker.ts: kept" in nodes["screener"].output)
        fleeting.unlink()

        def last_lines():
            texts = (out / "decisions.jsonl").read_text().splitlines(keepends=True)
            return {
                (x["video"], x["stamp"]): x
                for x in map(json.loads, (t for t in texts if t.endswith("\n")))
            }

        def over():
            last = last_lines()
            present = all((str(path), fingerprint(Source(path).stats())) in last for path in kinds)
            return present and str(fleeting) in dict(last.keys()) and not list(out.glob("outbox/*"))

        eventually(over, lambda: nodes["screener"].output)
        nodes["screener"].process.terminate()
        nodes["screener"].ends(0)
    finally:
        nodes["vlm"].kill()

    last = last_lines()
    assert {line["status"] for line in last.values()} == {"kept", "classified", "error"}
    for path, kind in kinds.items():
        assert (
            last[str(path), fingerprint(Source(path).stats())]["status"]
            == ["kept", "classified"][kind % 2]
        )
    hashes, sizes, brightness = zip(
        *map(json.loads, (tmp_path / "arrived").read_text().splitlines()), strict=True
    )
    announced = [line for line in lines(out) if "sha256" in line]
    assert min(brightness) > 200
    assert all(last[line["video"], line["stamp"]]["status"] == "classified" for line in announced)
    assert Counter(hashes) <= Counter(one for line in announced for one in line["sha256"])
    assert sum(sizes) <= sum(line["bytes_sent"] for line in last.values())
    print(Counter(line["status"] for line in last.values()), len(hashes), "frames arrived")


@contextmanager
def relay(target, mbits):
    """On loopback. It takes all that it is given at once, and passes it on slowly."""

    def take(source, waiting):
        with suppress(OSError):
            while data := source.recv(8192):
                waiting.put(data)
        waiting.put(b"")

    def give(waiting, sink):
        free_at = 0
        with suppress(OSError):
            for data in iter(waiting.get, b""):
                free_at = max(free_at, time.monotonic() - 0.05) + len(data) * 8 / (mbits * 1e6)
                time.sleep(max(0, free_at - time.monotonic()))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def accept():
        with suppress(OSError):
            while True:
                ends = (
                    front.accept()[0],
                    socket.create_connection(("127.0.0.1", int(target.split(":")[1]))),
                )
                for source, sink in (ends, ends[::-1]):
                    waiting = queue.SimpleQueue()
                    threading.Thread(target=take, args=(source, waiting), daemon=True).start()
                    threading.Thread(target=give, args=(waiting, sink), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as front:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{front.getsockname()[1]}"


# The model takes 27 s, and silence counts as death after 18.
MBITS = float(os.environ.get("RELAY_MBITS", 3.5))


def test_training_through_a_slow_link(start, scenes):
    hub = start(
        "server",
        **TINY | {"rounds": 1, "clients": 1, "task": "multiclass"},
        listen=(address := free_address()),
    )
    hub.says("listening")
    with relay(address, MBITS) as slow:
        site = start(
            "client",
            server=slow,
            data=scenes.data,
            cache=scenes.cache,
            key="runs/server/keys/site-0.pem",
        )
        eventually(
            lambda: site.process.poll() is not None or "the server at" in site.output, seconds=600
        )
    assert "round 1/1: waiting for site-0 (at work)" in hub.output
    assert "1/1: waiting for site-0 (not" not in hub.output
    assert "waiting for the server" not in site.ends(0).output


def test_screening_through_a_slow_link(start, tmp_path):
    hub, address = write_lamp_gate(tmp_path / "hub"), free_address()
    with model_server() as http, relay(address, MBITS) as slow:
        start("server", out=hub, listen=address, vlm=http.url).says("serving until")
        site = start(
            "screen", lamp(tmp_path / "a.mp4", [(0, 2)]), server=slow, key=hub / "keys/site-0.pem"
        )
        eventually(lambda: site.process.poll() is not None or "waiting" in site.output, seconds=600)
    assert "waiting" not in site.output and "1 classified" in site.ends(0).output
