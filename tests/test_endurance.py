"""Real processes under hard conditions. The environment gives the long forms:

SOAK_SECONDS=600 SOAK_SEED=1 RELAY_MBITS=1 bash tests/run.sh tests/test_endurance.py
"""

import itertools
import json
import os
import random
import resource
import subprocess
import sys
import time
from collections import Counter
from functools import partial

import pytest
from helpers import TINY, eventually, free_address, model_server, port_of, relay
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
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())
    def do_GET(self):
        self.reply({"data": [{"id": "stand-in"}]})
    def do_POST(self):
        parts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
        urls = [part["image_url"]["url"] for part in parts if "image_url" in part]
        for jpeg in (base64.b64decode(url.split(",")[1]) for url in urls):
            picture = ImageStat.Stat(Image.open(io.BytesIO(jpeg)))
            red = picture.mean[0]
            if picture.stddev[2] > 45:  # not the trial's fire
                print(json.dumps([hashlib.sha256(jpeg).hexdigest(), len(jpeg), red]), flush=True)
        time.sleep(0.2)
        self.reply({"choices": [{"message": {"content": "C"}}]})

HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


class Recorder:
    """Writes, extends, replaces, renames and deletes recordings at random.

    A recording's kind is 0 to 5. A higher kind is longer, and an odd kind is an incident.
    """

    def __init__(self, folder, rng):
        self.folder = folder
        self.rng = rng
        self.kinds = {}  # of each recording that exists now
        self.numbers = itertools.count()
        folder.mkdir()

    def footage(self, kind):
        """A new scene each time, since the same pictures are sent only once."""
        lit = [(0, 99)] if is_incident(kind) else []
        seed = self.rng.randrange(10**9)
        return lamp(self.folder.parent / "new.ts", lit, 3 + 4 * kind, seed=seed).read_bytes()

    def change_something(self):
        path = self.rng.choice(list(self.kinds) or [None])
        new_path = self.folder / f"{next(self.numbers)}.ts"
        act = self.rng.choice(["new", "new", "append", "replace", "write over", "rename", "delete"])
        kind = self.rng.randrange(6)
        if act == "new" or not path:
            new_path.write_bytes(self.footage(kind))
            self.kinds[new_path] = kind
        elif act == "append":
            with open(path, "ab") as file:
                file.write(self.footage(self.kinds[path]))
        elif act == "replace":
            replacement = self.folder.parent / "next"
            replacement.write_bytes(self.footage(kind))
            replacement.replace(path)
            self.kinds[path] = kind
        elif act == "write over":
            path.write_bytes(self.footage(kind))
            self.kinds[path] = kind
        elif act == "rename":
            path.rename(new_path)
            self.kinds[new_path] = self.kinds.pop(path)
        else:
            path.unlink()
            del self.kinds[path]


def is_incident(kind):
    return kind % 2 == 1


class Deployment:
    """A model server, a FedGate server and a watching screener, each a process that can be killed."""

    FAULTS = ["vlm", "server", "screener", "full disk", "torn log line"]

    def __init__(self, start, folder, cams):
        self.start = start
        self.cams = cams
        self.hub = write_lamp_gate(folder / "hub")
        self.out = folder / "site"
        self.vlm_log = folder / "arrived"
        self.address = free_address()
        self.vlm_address = free_address()

    def start_vlm(self):
        command = [sys.executable, "-c", VLM, str(port_of(self.vlm_address))]
        with open(self.vlm_log, "a") as log:
            self.vlm = subprocess.Popen(command, stdout=log, stderr=subprocess.DEVNULL)

    def start_server(self):
        url = f"http://{self.vlm_address}"
        self.server = self.start("server", out=self.hub, listen=self.address, vlm=url)

    def start_screener(self):
        key = self.hub / "keys/site-0.pem"
        self.screener = self.start(
            "screen", self.cams, server=self.address, key=key, out=self.out, watch=True, settle=1
        )

    def limit_file_size(self, size):
        """To the screener, this is a disk that is full."""
        limits = (size, resource.RLIM_INFINITY)
        resource.prlimit(self.screener.process.pid, resource.RLIMIT_FSIZE, limits)

    def free_the_disk(self):
        self.limit_file_size(resource.RLIM_INFINITY)

    def suffer(self, fault):
        if fault == "vlm":
            self.vlm.kill()
            self.vlm.wait()  # until its port is free
            self.start_vlm()
        elif fault == "server":
            self.server.kill()
            self.start_server()
        elif fault == "screener":
            self.screener.kill()
            self.start_screener()
        elif fault == "full disk":
            self.limit_file_size(0)
        else:
            self.limit_file_size((self.out / "decisions.jsonl").stat().st_size + 50)


def record_through_faults(recorder, deployment, rng, seconds):
    """Five changes of footage a second. A fault comes every five seconds; a full disk lasts three."""
    faults = []
    for tick in range(5 * seconds):
        recorder.change_something()
        if tick % 25 == 10:
            faults = faults or rng.sample(Deployment.FAULTS, len(Deployment.FAULTS))
            deployment.suffer(faults.pop())
        elif tick % 25 == 0:
            deployment.free_the_disk()
        time.sleep(0.2)
        assert deployment.screener.process.poll() is None, deployment.screener.output
    deployment.free_the_disk()


def delete_a_recording_before_it_is_read(recorder, screener):
    """Returns its path. The screener has certainly seen it, since it has judged a later file."""
    deleted = recorder.folder / "fleeting.ts"
    deleted.write_bytes(recorder.footage(1))
    (recorder.folder / "marker.ts").write_bytes(recorder.footage(0))

    def later_file_is_judged():
        os.utime(deleted)  # so that it seems to be still being written
        return "marker.ts: kept" in screener.output

    eventually(later_file_is_judged)
    deleted.unlink()
    return deleted


def last_lines(out):
    """The last whole line of the log for each version of each recording."""
    texts = (out / "decisions.jsonl").read_text().splitlines(keepends=True)
    whole_lines = [json.loads(text) for text in texts if text.endswith("\n")]
    return {(line["video"], line["stamp"]): line for line in whole_lines}


def current_version(path):
    return str(path), fingerprint(Source(path).stats())


def unfinished(out, recordings, deleted):
    """The recordings that are not yet in the log, and the files that are still in the outbox."""
    last = last_lines(out)
    paths = [path for path in recordings if current_version(path) not in last]
    if str(deleted) not in {video for video, _ in last}:
        paths.append(deleted)
    return [*paths, *out.glob("outbox/*")]


def assert_each_recording_has_the_right_verdict(out, kinds):
    last = last_lines(out)
    assert {line["status"] for line in last.values()} == {"kept", "classified", "error"}
    for path, kind in kinds.items():
        expected = "classified" if is_incident(kind) else "kept"
        assert last[current_version(path)]["status"] == expected


def assert_the_vlm_got_only_logged_frames_of_incidents(out, vlm_log):
    arrived = [json.loads(text) for text in vlm_log.read_text().splitlines()]
    hashes, sizes, reds = zip(*arrived, strict=True)
    last = last_lines(out)
    sendings = [line for line in lines(out) if "sha256" in line]
    assert min(reds) > 200
    for line in sendings:
        final = last[line["video"], line["stamp"]]
        assert final["status"] == ("error" if "doubt" in final else "classified")
    assert Counter(hashes) <= Counter(digest for line in sendings for digest in line["sha256"])
    assert sum(sizes) <= sum(line["bytes_sent"] for line in last.values())
    print(Counter(line["status"] for line in last.values()), len(hashes), "frames arrived")


@pytest.mark.skipif(sys.platform != "linux", reason="fills another process's disk with prlimit")
def test_soak(start, tmp_path):
    """Whatever fails meanwhile, each recording gets its verdict, and the log has all that was sent."""
    rng = random.Random(os.environ.get("SOAK_SEED", "0"))
    seconds = int(os.environ.get("SOAK_SECONDS", 25))
    recorder = Recorder(tmp_path / "cams", rng)
    deployment = Deployment(start, tmp_path, recorder.folder)
    deployment.start_vlm()
    try:
        deployment.start_server()
        deployment.server.says("serving until")
        deployment.start_screener()
        deployment.screener.says("conformal rule")

        record_through_faults(recorder, deployment, rng, seconds)
        deleted = delete_a_recording_before_it_is_read(recorder, deployment.screener)
        work_left = partial(unfinished, deployment.out, recorder.kinds, deleted)
        eventually(lambda: not work_left(), lambda: f"{work_left()}\n{deployment.screener.output}")
        deployment.screener.process.terminate()
        deployment.screener.ends(0)
    finally:
        deployment.vlm.kill()

    assert_each_recording_has_the_right_verdict(deployment.out, recorder.kinds)
    assert_the_vlm_got_only_logged_frames_of_incidents(deployment.out, deployment.vlm_log)


# The model takes 22 s, and silence counts as death after 18.
MBITS = float(os.environ.get("RELAY_MBITS", 4.3))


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
            server=slow.address,
            data=scenes.data,
            cache=scenes.cache,
            key="runs/server/keys/site-0.pem",
        )
        eventually(
            lambda: site.process.poll() is not None or "the server at" in site.output, seconds=600
        )
    assert "round 1/1: waiting for site-0 (working)" in hub.output
    assert "1/1: waiting for site-0 (not" not in hub.output
    assert "waiting for the server" not in site.ends(0).output


def test_screening_through_a_slow_link(start, tmp_path):
    hub, address = write_lamp_gate(tmp_path / "hub"), free_address()
    with model_server() as http, relay(address, MBITS) as slow:
        start("server", out=hub, listen=address, vlm=http.url).says("serving until")
        site = start(
            "screen",
            lamp(tmp_path / "a.mp4", [(0, 2)]),
            server=slow.address,
            key=hub / "keys/site-0.pem",
        )
        eventually(lambda: site.process.poll() is not None or "waiting" in site.output, seconds=600)
    assert "waiting" not in site.output and "1 classified" in site.ends(0).output
