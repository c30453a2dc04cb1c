"""The commands on large inputs, as users call them: time and peak memory (Linux).

python bench/scale.py [report] [log] [watch] [long]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import av
import numpy as np

SCREEN = "--role screen --model gate.safetensors --out . --threads 1"


def start(arguments):
    return subprocess.Popen(
        [sys.executable, ROOT / "fedgate.py", *arguments.split()], stdout=subprocess.DEVNULL
    )


def status(process, name):
    text = Path(f"/proc/{process.pid}/status").read_text()
    return int(text.partition(f"{name}:")[2].split()[0]) / 1e3


def timed(title, arguments):
    started, process, peak = time.monotonic(), start(arguments), 0
    private = 0
    while process.poll() is None:
        with suppress(IndexError):  # it has just ended
            peak = status(process, "VmHWM")
            private = max(private, status(process, "RssAnon"))
        time.sleep(0.02)
    assert process.returncode == 0
    print(
        f"{title}: {time.monotonic() - started:.1f} s, {peak:.0f} MB, of which {private:.0f} private",
        flush=True,
    )


def write_gate():
    from fedgate.beyond.precision import CPU
    from fedgate.model import new_model, weights_of
    from fedgate.routing import Rules
    from fedgate.runtime.models import SavedModel
    from fedgate.runtime.settings import configure

    recipe, policy, _ = configure("plus")
    model = SavedModel(
        weights_of(new_model(recipe, CPU)), recipe, policy, Rules(0.5, conformal=-9.0)
    )
    Path("gate.safetensors").write_bytes(model.pack())


def write_video(name, seconds):
    scene = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    with av.open(name, "w") as file:
        stream = file.add_stream("mpeg4", 1, width=64, height=64)
        for second in range(seconds):
            frame = av.VideoFrame.from_ndarray(scene)
            frame.pts = second
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def report():
    Path("predictions").mkdir()
    for videos in (2_900, 29_000):
        rng = np.random.default_rng(0)
        for system in ("c-binary", "f-binary", "c-multi", "f-multi", "vlm", "c-hybrid", "f-hybrid"):
            classes = (
                ["Anomaly", "NormalVideos"] if "binary" in system else [*"ABCD", "NormalVideos"]
            )
            rows = ["video,label,predicted,sent," + ",".join(f"score_{name}" for name in classes)]
            for n, scores in enumerate(rng.dirichlet([1] * len(classes), videos)):
                cells = [n, classes[n % len(classes)], classes[scores.argmax()], 1, *scores]
                rows.append(",".join(map(str, cells)))
            Path(f"predictions/{system}.csv").write_text("\n".join(rows))
        timed(f"a report on seven systems and {videos:,} videos", "--role report --out .")


def log():
    write_gate(), write_video("clip.mp4", 2)
    for lines in (0, 100_000, 1_000_000):
        line = {
            "status": "kept",
            "bytes_sent": 0,
            "score": 0.1,
            "rule": "conformal",
            "gate": "0" * 12,
        }
        with open("decisions.jsonl", "w") as file:
            for n in range(lines):
                print(
                    json.dumps(line | {"video": f"/recordings/yard/{n}.mp4", "stamp": f"{n:032}"}),
                    file=file,
                )
        timed(f"screening one clip after {lines:,} lines of log", f"{SCREEN} clip.mp4")


def long():
    write_gate()
    for hours in (0.5, 5):
        write_video(f"{hours}.mkv", int(hours * 3600))
        timed(f"screening {hours} hours of 64x64, all flagged", f"{SCREEN} {hours}.mkv")


def watch():
    from fedgate.footage.listing import Source

    write_gate()
    with open("decisions.jsonl", "w") as file:
        for n in range(50_000):
            path = Path(f"recordings/{n // 500}/{n}.mp4").resolve()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            print(
                json.dumps(
                    {"video": str(path), "stamp": Source(path).stamp(), "status": "classified"}
                ),
                file=file,
            )
    watcher = start(f"{SCREEN} --watch --settle 0 recordings")

    def cpu_seconds():
        fields = Path(f"/proc/{watcher.pid}/stat").read_text().split()
        return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")

    time.sleep(30)
    before = cpu_seconds()
    time.sleep(120)
    print(
        f"an idle watcher of 50,000 files: {(cpu_seconds() - before) / 120:.1%} of a core,"
        f" {status(watcher, 'VmHWM'):.0f} MB"
    )
    watcher.terminate()
    watcher.wait()


if __name__ == "__main__":
    parts = {"report": report, "log": log, "watch": watch, "long": long}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            parts[name]()
