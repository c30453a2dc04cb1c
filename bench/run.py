"""Time FedGate and a baseline in turn, each in its own process. A ratio above 1 means FedGate is faster.

python bench/run.py [--json FILE] [--against CLONE] [NAME...]

--against also times the code in another clone, such as an earlier release, by that clone's bench/run.py.
A side is one of the programs that are compared. The side named "ours" is FedGate.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

sys.path.insert(0, str(Path(__file__).parent.parent))

from fedgate.runtime import processes
from fedgate.runtime.settings import configure

# Each benchmark imports its own libraries, because processes.tune() must run before they load.
if TYPE_CHECKING:
    from numpy import ndarray

# Each benchmark, with the sides that it has besides "ours" and "baseline".
BENCHMARKS: dict[str, list[str]] = {
    "train": [],
    "infer": [],
    "load": [],
    "round": ["echo"],
    "vlm": [],
    "screen": [],
    "screen-plus": [],
    "screen-unsliced": [],
}
TURNS = 3
SMOLVLM = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def median_time(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])  # The first call is a warm-up.


def random_video() -> "ndarray":
    """Return as many uint8 frames as make eight windows."""
    import numpy as np

    return np.random.default_rng(0).integers(0, 256, (319, 64, 64, 3), np.uint8)


def time_fedgate_cnn(name: str) -> float:
    """Time a training step on 4 clips, or the scoring of 8 windows, on the best device."""
    from fedgate import gate, train
    from fedgate.beyond.speed import for_scoring
    from fedgate.model import new_model
    from fedgate.partition import Video
    from fedgate.runtime import machine

    recipe, _, options = configure("paper", epochs=1)
    hardware = machine.hardware(options)
    frames = random_video()
    model = new_model(recipe, hardware)
    if name == "infer":
        model = for_scoring(model)
        return median_time(lambda: gate.score_video(model, frames, recipe, hardware), 3)
    videos = [Video(str(n), n, frames=lambda: frames, seconds=float, digest="") for n in range(4)]
    trainer = train.Trainer(model, videos, recipe, hardware)
    adam = train.new_optimizer(model)
    return median_time(lambda: trainer.local_epochs(0, adam, [1, 1]), 3)


def time_textbook_cnn(name: str) -> float:
    """Time the same work in textbook PyTorch, which also starts from uint8 frames."""
    import numpy as np
    import textbook
    import torch

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    frames = random_video()
    clips = np.stack([frames[start : start + 39 : 2] for start in range(0, 320, 40)])
    batches = torch.from_numpy(clips).split(4)  # each (4, 20, 64, 64, 3)
    anomalous = torch.tensor([1.0, 0.0, 1.0, 0.0], device=device)
    model = textbook.network(2).to(device)

    def score() -> float:
        logits = [model(textbook.to_input(batch.to(device))) for batch in batches]
        return torch.cat(logits).mean().item()

    if name == "infer":
        model.eval()
        with torch.no_grad():
            return median_time(score, 3)
    adam = torch.optim.Adam(model.parameters(), 3e-4)

    def step() -> float:
        return textbook.step(model, adam, textbook.to_input(batches[0].to(device)), anomalous)

    return median_time(step, 3)


def time_loading(is_fedgate: bool) -> float:
    """Time the loading of four random clips as one uint8 batch. The frames are as grainy as real ones."""
    import numpy as np
    from PIL import Image

    from fedgate import clips
    from fedgate.experiment import synthetic
    from fedgate.footage import cache, dataset

    recipe = configure("paper").recipe
    rng = np.random.default_rng(0)
    Path("data/Fighting").mkdir(parents=True)
    for video in range(8):
        for n, frame in enumerate(synthetic.scene("Violence", rng) * 10):
            grainy = np.asarray(frame) + rng.normal(0, 3, (64, 64, 3))
            pixels = np.clip(grainy, 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(f"data/Fighting/v{video}_{n}.png")
    on_disk = dataset.find_videos(Path("data"), recipe.folders)
    cached = cache.build(on_disk, recipe.fps, Path("cache"))

    def batch_from_cache() -> np.ndarray:
        videos = [cached[i].frames() for i in rng.integers(8, size=4)]
        return clips.random_clips(videos, recipe, rng)

    def clip_from_pngs(video: dataset.VideoOnDisk) -> np.ndarray:
        start = rng.integers(160)
        names = video.source.images[start : start + 39 : 2]
        return np.stack(
            [np.asarray(Image.open(f"data/Fighting/{name}").convert("RGB")) for name in names]
        )

    def batch_from_pngs() -> np.ndarray:
        return np.stack([clip_from_pngs(on_disk[i]) for i in rng.integers(8, size=4)])

    if is_fedgate:
        return median_time(batch_from_cache, 200)
    return median_time(batch_from_pngs, 50)


def time_vlm(is_fedgate: bool) -> float:
    """Time both prompts on four frames at 512 pixels.

    The baseline generates a single token, which is the least that it can.
    """
    import numpy as np
    import torch

    from fedgate.backends.generative import Generative
    from fedgate.backends.local import LocalVLM
    from fedgate.experiment import synthetic
    from fedgate.runtime import machine
    from fedgate.vlm import question

    _, policy, options = configure("paper")
    model = LocalVLM(SMOLVLM, 512, machine.hardware(options)).load()
    assert isinstance(model, Generative)
    scene = synthetic.scene("Violence", np.random.default_rng(0))
    images = [frame.resize((512, 512)) for frame in scene[::5]]
    seconds = [0.0, 1.0, 2.0, 3.0]
    questions = [question(policy.classes.names, policy), question(policy.classes.anomalies, policy)]

    def generate() -> None:
        for asked in questions:
            inputs, (question_tokens,) = model.encode(images, seconds, [asked.text])
            inputs["input_ids"] = torch.cat([inputs["input_ids"], question_tokens], 1)
            model.network.generate(**inputs, max_new_tokens=1, do_sample=False)

    with torch.inference_mode():
        if is_fedgate:
            return median_time(lambda: model.ask(images, seconds, questions), 1)
        return median_time(generate, 1)


def write_recording(path: str, slices: int) -> None:
    """Write 40 s of 1080p H.264 at about 4 Mbit/s. It repeats a two-second pan over fine detail."""
    import av
    import numpy as np
    from PIL import Image

    detail = np.random.default_rng(0).integers(0, 256, (140, 280, 3), np.uint8)
    scene = np.asarray(Image.fromarray(detail).resize((2240, 1120)))
    with av.open("pan.mp4", "w") as file:
        options = {"preset": "veryfast", "b": "6M"}  # So short a clip gets two thirds of that.
        stream = file.add_stream("libx264", 30, options, width=1920, height=1080)
        stream.thread_count = slices  # x264 gives each thread a slice of the frame.
        for n in range(60):
            view = scene[:1080, 3 * n : 3 * n + 1920].copy()
            file.mux(stream.encode(av.VideoFrame.from_ndarray(view)))
        file.mux(stream.encode())
    with av.open(path, "w") as file, av.open("pan.mp4") as pan:
        stream = file.add_stream_from_template(pan.streams.video[0])
        for repeat in range(20):
            pan.seek(0)
            for packet in pan.demux():
                if packet.pts is None or packet.dts is None:  # An empty packet ends the stream.
                    continue
                shift = round(2 * repeat / packet.time_base)
                packet.pts += shift
                packet.dts += shift
                packet.stream = stream
                file.mux(packet)


def time_decoding(path: str) -> float:
    """The baseline for screening only decodes the recording, on one core."""
    import av

    def decode() -> None:
        with av.open(path) as file:
            file.streams.video[0].thread_count = 1
            for _ in file.decode(video=0):
                pass

    return median_time(decode, 2)


def time_screening(path: str, preset: str) -> float:
    """Time the screening of a recording on two cores, with a gate that flags all of it."""
    from fedgate.beyond.precision import CPU
    from fedgate.model import new_model, weights_of
    from fedgate.routing import Rules
    from fedgate.runtime.weights_file import SavedModel
    from fedgate.screening import run as screening

    gate_file = Path("gate.safetensors")
    recipe, policy, options = configure(
        preset, model=gate_file, out=Path(), rule="fixed", threads=2, device="cpu"
    )
    weights = weights_of(new_model(recipe, CPU))
    gate_file.write_bytes(SavedModel(weights, recipe, policy, Rules(threshold=0.0)).pack())

    def screen() -> None:
        # Each call needs a new folder, or the screener would skip the recording as already done.
        with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(None):
            screening.run([path], replace(options, out=Path(out)))

    return median_time(screen, 2)


def measure(name: str, side: str) -> float:
    """Time one side of a benchmark in this process, and return its seconds."""
    if side != "baseline":
        processes.tune()
    is_fedgate = side == "ours"
    if name == "round":
        import federation

        return federation.measure(side)["seconds"]
    if name in ("train", "infer"):
        return time_fedgate_cnn(name) if is_fedgate else time_textbook_cnn(name)
    if name == "load":
        return time_loading(is_fedgate)
    if name == "vlm":
        return time_vlm(is_fedgate)
    write_recording("long.mp4", slices=1 if name == "screen-unsliced" else 2)
    if is_fedgate:
        return time_screening("long.mp4", preset="paper" if name == "screen" else "plus")
    return time_decoding("long.mp4")


def measure_in_new_process(script: Path, name: str, side: str) -> float:
    command = [sys.executable, str(script.resolve()), "--side", side, name]
    with tempfile.TemporaryDirectory() as scratch:
        process = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{name}, {side} in {script}: {process.stderr}")
    return float(process.stdout.split()[-1])


def compare(name: str, other_clone: Path | None) -> dict[str, float]:
    """Return each side's median seconds, and the ratio of each other side's seconds to FedGate's."""
    # Each side has the script that times it, and the name that this script knows it by.
    sides = {side: (Path(__file__), side) for side in ["ours", "baseline", *BENCHMARKS[name]]}
    if other_clone:
        other_script = other_clone / "bench/run.py"
        if f'"{name}"' in other_script.read_text():  # An earlier release may lack this benchmark.
            sides["against"] = (other_script, "ours")
    times: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(TURNS):
        for side, (script, side_in_script) in sides.items():
            times[side].append(measure_in_new_process(script, name, side_in_script))
    medians = {side: statistics.median(times[side]) for side in sides}
    ratios = {"ratio": medians["baseline"] / medians["ours"]}
    for side in sides:
        if side not in ("ours", "baseline"):
            ratios[f"ratio_{side}"] = medians[side] / medians["ours"]
    return medians | ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--json", type=Path)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"no benchmark {min(unknown)}: choose from {', '.join(BENCHMARKS)}")
    if args.side:
        print(measure(args.names[0], args.side))
        return
    results = {}
    for name in args.names or BENCHMARKS:
        results[name] = compare(name, args.against)
        cells = [f"{key} {value:.4g}" for key, value in results[name].items()]
        print(name, *cells, sep="  ", flush=True)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
