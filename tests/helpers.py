"""What several test files need: real nodes, video files, and a stand-in for a model server."""

import base64
import csv
import io
import itertools
import json
import os
import queue
import shutil
import socket
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import av
import numpy as np
import pytest
import torch
from PIL import Image

import fedgate
from fedgate.backends.backend import trial_stills
from fedgate.beyond.precision import CPU
from fedgate.experiment import run
from fedgate.model import new_model
from fedgate.nodes import server
from fedgate.nodes.federation import Federation, LocalSites
from fedgate.nodes.service import Service
from fedgate.nodes.site import Site
from fedgate.proto import fedgate_pb2 as pb
from fedgate.proto import wire
from fedgate.runtime import checkpoints
from fedgate.runtime.settings import Options, configure, flag
from fedgate.vlm import Stills, question

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
TINY = {
    "preset": "quick",
    "rounds": 3,
    "frames": 4,
    "vlm": "none",
    "vlm_size": 64,
    "vlm_frames": 2,
    "max_miss": 0.3,
}
needs_shared = pytest.mark.skipif(
    not (SHARED / "data").is_dir(), reason="needs real footage in ../shared/data"
)


def tiny(**changes):
    return configure(**TINY | changes)


def vlm_questions():
    """Two questions: among all five classes, and among the four anomalies."""
    policy = tiny().policy
    classes = list(policy.descriptions)
    return [question(classes, policy), question(classes[:-1], policy)]


QUESTIONS = vlm_questions()


def run_experiment(**settings):
    """Runs --role all in this process, with the tiny settings. A setting of None is not given."""
    given = {name: value for name, value in (TINY | settings).items() if value is not None}
    preset = given.pop("preset")
    run.run(preset, given)


def run_command(*words, **more):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, **more)


def assert_refused_in_one_line(done, message):
    assert done.returncode == 1
    assert message in done.stderr
    assert done.stderr.count("\n") == 1


def copy_of_the_code(folder):
    unwanted = shutil.ignore_patterns(".*", "runs", "fedgate-cache", "data", "tests", "__pycache__")
    return shutil.copytree(ROOT, folder, ignore=unwanted)


def load_gate(folder):
    return fedgate.load(folder / "model.safetensors", device="cpu")


def write_file(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def port_of(address):
    return int(address.split(":")[1])


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def eventually(condition, explain=str, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.02)


class Node:
    """A real `python fedgate.py` process."""

    def __init__(self, log, paths, settings, env=None, root=ROOT):
        self.log = log
        command = [sys.executable, root / "fedgate.py", *arguments(settings), *paths]
        with open(log, "w") as file:
            self.process = subprocess.Popen(
                command, stdout=file, stderr=file, cwd=log.parent, env=env
            )

    @property
    def output(self):
        return self.log.read_text()

    def says(self, words):
        eventually(
            lambda: words in self.output or self.process.poll() is not None, lambda: self.output
        )
        assert words in self.output
        return self

    def ends(self, code=0):
        eventually(lambda: self.process.poll() is not None, lambda: self.output)
        assert self.process.returncode == code and "Traceback" not in self.output, self.output
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def node_starter(folder):
    """Gives a function that starts a Node in this folder. All are killed at the end."""
    nodes = []
    numbers = itertools.count()

    def start(role, *paths, env=None, root=ROOT, freeze_after=None, **settings):
        if freeze_after:
            freezer = {"PYTHONPATH": str(ROOT / "tests/freezer"), "FREEZE_AFTER": freeze_after}
            env = (env or os.environ) | freezer
        settings["role"] = role
        if role != "report":
            # The node must compute exactly as the tests' own references do.
            settings |= {"threads": 1, "device": "cpu"}
            if "b66716e" not in root.name:  # the first release has only float32
                settings["precision"] = "float32"
        log = folder / f"{role}-{next(numbers)}.log"
        nodes.append(Node(log, paths, settings, env, root))
        return nodes[-1]

    try:
        yield start
    finally:
        for node in nodes:
            node.kill()


class TestIsOver(Exception):
    __test__ = False


@contextmanager
def serving(out, listen="127.0.0.1:0", **settings):
    """The real server on a real socket, in a thread, so that a test can look inside. Its errors count."""
    is_over, received, classify = threading.Event(), [], Service.Classify

    def recording(service, request, context):
        received.append(request)
        return classify(service, request, context)

    def watch():
        if is_over.is_set():
            raise TestIsOver

    def main():
        with suppress(TestIsOver):
            node.train()
            node.serve()

    with mock.patch.object(Service, "Classify", recording):
        node = server.Server(tiny(out=out, listen=listen, **settings))
    node.received, node.sites.while_waiting, node.file = (
        received,
        watch,
        node.federation.checkpoint_file,
    )
    node.options = lambda n=0, **more: Options(
        server=node.address, key=out / f"keys/site-{n}.pem", **more
    )
    with node, ThreadPoolExecutor(1) as thread:
        running = thread.submit(main)
        try:
            if node.federation.checkpoint.finished:
                eventually(lambda: node.service.gate or running.done())
            yield node
        finally:
            is_over.set()
    running.result()


class Puppet:
    """A site that the test plays by hand, against a server from `serving`."""

    def __init__(self, node, number=0, process="first", **join):
        self.connection = wire.Connection(node.options(number))
        self.connection.process = process
        weakref.finalize(self, self.connection.close)
        usual = {"recipe": node.service.recipe, "data": "d", "counts": [2, 3]}
        self.join = pb.Join(process=process, **usual | join)
        self.send()

    def send(self, **reply):
        return self.connection.retry(
            lambda: self.connection.call("Next", pb.Reply(join=self.join, **reply))
        )

    def task(self):
        """Asks until the server has something for this site."""
        tasks = []

        def has_a_task():
            tasks.append(self.send())
            return tasks[-1].job != pb.Task.WAIT

        eventually(has_a_task)
        return tasks[-1]

    def answer(self, task, value=0.0, spoil=dict, **changes):
        """Returns the task's weights, with the last layer's bias set to `value`."""
        weights = wire.unpack(task.weights) | {"head.3.bias": torch.full((2,), value)}
        self.send(**{"task": task.id, "tensors": wire.pack(spoil(weights))} | changes)


@contextmanager
def relay(target, mbits=float("inf")):
    """Forwards connections to a loopback address. It takes data at once, and passes it on at `mbits`.

    Connect to .address. The relay's sockets to its callers are in .callers. Set .hides_a_closed_end,
    and one end is not told when the other closes.
    """
    callers = []
    callees = []  # a socket that nothing refers to would be closed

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
            if not link.hides_a_closed_end:
                sink.shutdown(socket.SHUT_WR)

    def accept():
        with suppress(OSError):
            while True:
                caller, _ = front.accept()
                callers.append(caller)
                callee = socket.create_connection(("127.0.0.1", port_of(target)))
                callees.append(callee)
                for source, sink in [(caller, callee), (callee, caller)]:
                    waiting = queue.SimpleQueue()
                    threading.Thread(target=take, args=(source, waiting), daemon=True).start()
                    threading.Thread(target=give, args=(waiting, sink), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as front:
        address = f"127.0.0.1:{front.getsockname()[1]}"
        link = SimpleNamespace(address=address, callers=callers, hides_a_closed_end=False)
        threading.Thread(target=accept, daemon=True).start()
        yield link


def in_one_process(videos_by_site, settings, file):
    """The whole training with no socket in it."""
    recipe, policy, _ = settings
    model = new_model(recipe, CPU)
    sites = LocalSites([Site(n, videos, recipe, CPU) for n, videos in enumerate(videos_by_site)])
    federation = Federation(checkpoints.resume(file, model, recipe, policy), file, sites, model)
    federation.train()
    return federation.checkpoint


def arguments(settings):
    given = {
        name: value for name, value in settings.items() if value is not None and value is not False
    }
    return [
        flag(name) if value is True else f"{flag(name)}={value}" for name, value in given.items()
    ]


def same_weights(a, b):
    return wire.pack(a) == wire.pack(b)


def table(file):
    with open(file, newline="") as opened:
        return list(csv.DictReader(opened))


def jpegs_in(request):
    """The frames of a request to the model server."""
    parts = request["messages"][0]["content"]
    urls = [part["image_url"]["url"] for part in parts if "image_url" in part]
    return [base64.b64decode(url.split(",")[1]) for url in urls]


def chat_reply(text):
    """A status and a body, for a model server's .intervene."""
    return 200, {"choices": [{"message": {"content": text}}]}


def is_trial(request):
    """FedGate's own first question, about a drawn fire."""
    jpegs = jpegs_in(request)
    if not jpegs:  # the same question, without its frames
        return True
    side = Image.open(io.BytesIO(jpegs[0])).width
    if side % 64 or side > 768:
        return False
    return jpegs[0] == trial_stills(tiny(vlm_size=side).policy).jpegs[0]


@contextmanager
def model_server(port=0):
    """Speaks OpenAI's chat protocol. Set .choice for its answer to videos, which .requests lists.

    Clear .open to make it hang. Set .intervene to give (status, body) for any request, the trial's too.
    """

    class Handler(BaseHTTPRequestHandler):
        def reply(self, status, body):
            with suppress(ConnectionError):
                self.send_response(status)
                if status == 429 and http.retry_after:
                    self.send_header("Retry-After", http.retry_after)
                self.end_headers()
                while http.trickles and self.command == "POST":
                    self.wfile.write(b" ")
                    time.sleep(0.1)
                self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            self.reply(http.listing_status, http.listing or {"data": [{"id": http.model}]})

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request["authorization"] = self.headers["Authorization"]
            request["is_trial"] = is_trial(request)
            if not request["is_trial"]:
                http.requests.append(request)
                http.open.wait(120)
            choice = {"message": {"content": "C"}} if request["is_trial"] else http.choice
            self.reply(*http.intervene(request) or (200, {"choices": [choice]}))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as http:
        http.requests, http.choice, http.open = [], {"message": {"content": "C"}}, threading.Event()
        http.url, http.model = f"http://127.0.0.1:{http.server_port}/v1", "stand-in"
        http.trickles, http.listing, http.intervene = False, None, lambda request: None
        http.retry_after, http.listing_status = None, 200
        http.open.set()
        threading.Thread(target=http.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield http
        finally:
            http.open.set()
            http.shutdown()


def picture(second, width=160, height=120):
    """Its left half tells the time, and its upper right quarter is red."""
    frame = np.zeros((height, width, 3), np.uint8)
    frame[:, : width // 2] = round(30 + 60 * second) % 256
    frame[: height // 2, width // 2 :, 0] = 200
    return frame


def draw_noise(rng, height=48, width=48):
    """A `draw` for write_video, whose frames do not compress."""
    return lambda _: rng.integers(0, 256, (height, width, 3), np.uint8)


def noise_images(count, side=64, seed=0):
    frames = np.random.default_rng(seed).integers(0, 256, (count, side, side, 3), np.uint8)
    return [Image.fromarray(frame) for frame in frames]


def noise_stills(seed=0):
    """Two frames, as a site sends them to the VLM."""
    (image,) = noise_images(1, seed=seed)
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG")
    return Stills([jpeg.getvalue()] * 2, [0.0, 1.5])


def write_video(
    path,
    times=None,
    codec="libx264",
    rate=30,
    draw=picture,
    rotation=0,
    audio=0,
    options=None,
    quality="12",
    slices=2,
):
    """Three seconds, unless the frames' times are given."""
    path.parent.mkdir(parents=True, exist_ok=True)
    times = [Fraction(n, rate) for n in range(3 * rate)] if times is None else times
    with av.open(str(path), "w", options=options or {}) as file:
        if times:
            stream = file.add_stream(
                codec,
                rate=rate,
                options={
                    "x265-params": "log-level=none",
                    "crf": quality,
                    "qmax": "2" if codec == "mpeg4" else "69",
                },
            )
            stream.thread_count = slices  # x264 gives each thread a slice of the frame
            stream.height, stream.width = np.rot90(draw(0), -rotation // 90).shape[:2]
            stream.pix_fmt = "yuv420p"
            if rotation:
                stream.set_display_rotation(rotation)
        sound = file.add_stream("aac", rate=8000, layout="mono") if audio else None
        if times:
            for second in times:
                frame = av.VideoFrame.from_ndarray(
                    np.ascontiguousarray(np.rot90(draw(second), -rotation // 90))
                )
                frame.pts, frame.time_base = round(second * rate), Fraction(1, rate)
                file.mux(stream.encode(frame))
            file.mux(stream.encode())
        if sound:
            silence = av.AudioFrame.from_ndarray(
                np.zeros((1, 8000 * audio), np.float32), "fltp", "mono"
            )
            silence.sample_rate, silence.pts = 8000, 0
            file.mux(sound.encode(silence) + sound.encode())
    return path


def write_frames(pattern, count=3):
    """Files such as clip_{}.png, numbered 0, 10, 20, ..., each as bright as its number."""
    pattern.parent.mkdir(parents=True, exist_ok=True)
    for n in range(0, 10 * count, 10):
        Image.new("RGB", (64, 64), (n % 256,) * 3).save(pattern.with_name(pattern.name.format(n)))
