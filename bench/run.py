"""Ours against a baseline, in turn, each in its own process. A ratio above 1 means that ours is faster.

python bench/run.py [--json FILE] [--against CLONE] [NAME...]

--against also times the code in another clone, such as an earlier release, by its own bench/run.py.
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

sys.path.insert(0, str(Path(__file__).parent.parent))

from fedgate.runtime import processes
from fedgate.runtime.settings import configure

# Each benchmark, and what else is timed beside ours and the baseline.
SIDES = {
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
SMOL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def median_time(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])  # the first is a warm-up


def cnn(name: str, ours: bool) -> float:
    """One step on 4 clips, or the score of a 320-frame video.

    Both start from uint8 frames, on the best device.
    """
    import numpy as np
    import textbook
    import torch

    from fedgate import gate, train
    from fedgate.model import for_scoring, new_model
    from fedgate.partition import Video
    from fedgate.runtime import machine

    recipe, _, options = configure("paper", epochs=1)
    hardware = machine.hardware(options) if ours else None
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    video = np.random.default_rng(0).integers(0, 256, (319, 64, 64, 3), np.uint8)
    # (8, 20, 64, 64, 3)
    windows = np.stack([video[start : start + 39 : 2] for start in range(0, 320, 40)])
    target = torch.tensor([0, 1, 0, 1], device=device)
    if hardware:
        model = new_model(recipe, hardware)
        if name == "infer":
            model = for_scoring(model)
            return median_time(lambda: gate.score_video(model, video, recipe, hardware), 3)
        videos = [Video(str(n), n % 5, lambda: video, float, "") for n in range(4)]
        trainer, adam = train.Trainer(model, videos, recipe, hardware), train.new_optimizer(model)
        return median_time(lambda: trainer.local_epochs(0, adam, [1, 1]), 3)
    plain, batches = textbook.network(2).to(device), torch.from_numpy(windows).split(4)
    if name == "infer":
        plain.eval()
        with torch.no_grad():
            return median_time(
                lambda: (
                    torch.cat([plain(textbook.to_input(b.to(device))) for b in batches])
                    .mean()
                    .item()
                ),
                3,
            )
    adam = torch.optim.Adam(plain.parameters(), 3e-4)
    return median_time(
        lambda: textbook.step(plain, adam, textbook.to_input(batches[0].to(device)), 1.0 - target),
        3,
    )


def load(ours: bool) -> float:
    """Four random clips as one uint8 batch, from frames with the grain of real footage."""
    import numpy as np
    from PIL import Image

    from fedgate import clips
    from fedgate.experiment import synthetic
    from fedgate.footage import cache, dataset

    recipe, rng = configure("paper")[0], np.random.default_rng(0)
    Path("data/Fighting").mkdir(parents=True)
    for video in range(8):
        for n, frame in enumerate(synthetic.scene("Violence", rng) * 10):
            grainy = np.clip(np.asarray(frame) + rng.normal(0, 3, (64, 64, 3)), 0, 255).astype(
                np.uint8
            )
            Image.fromarray(grainy).save(f"data/Fighting/v{video}_{n}.png")
    found = dataset.find_videos(Path("data"), recipe.folders)
    videos = cache.build(found, recipe.fps, Path("cache"))

    def from_pngs(video: dataset.Found) -> np.ndarray:
        names = video.source.images[rng.integers(160) :][:39:2]
        return np.stack(
            [np.asarray(Image.open(f"data/Fighting/{name}").convert("RGB")) for name in names]
        )

    if ours:
        return median_time(
            lambda: clips.random_clips(
                [videos[i].frames() for i in rng.integers(8, size=4)], recipe, rng
            ),
            200,
        )
    return median_time(lambda: np.stack([from_pngs(found[i]) for i in rng.integers(8, size=4)]), 50)


def vlm(ours: bool) -> float:
    """Both prompts on four frames at 512 pixels.

    The baseline generates a single token, the least that it can.
    """
    import numpy as np
    import torch

    from fedgate.experiment import synthetic
    from fedgate.runtime import machine
    from fedgate.runtime.vlm_local import LocalVLM
    from fedgate.vlm import question

    _, policy, options = configure("paper")
    model, classes = (
        LocalVLM(SMOL, 512, machine.hardware(options)).load(),
        list(policy.descriptions),
    )
    images = [
        frame.resize((512, 512))
        for frame in synthetic.scene("Violence", np.random.default_rng(0))[::5]
    ]
    questions, seconds = (
        [question(names, policy) for names in (classes, classes[:-1])],
        [0.0, 1.0, 2.0, 3.0],
    )

    def generate() -> None:
        for asked in questions:
            shared, (own,) = model.encode(images, seconds, [asked.text])
            shared["input_ids"] = torch.cat([shared["input_ids"], own], 1)
            model.network.generate(**shared, max_new_tokens=1, do_sample=False)

    with torch.inference_mode():
        return median_time((lambda: model.ask(images, seconds, questions)) if ours else generate, 1)


def write_camera(path: str, slices: int) -> None:
    """A pan over fine detail: two seconds, twenty times."""
    import av
    import numpy as np
    from PIL import Image

    detail = np.random.default_rng(0).integers(0, 256, (140, 280, 3), np.uint8)
    scene = np.asarray(Image.fromarray(detail).resize((2240, 1120)))
    with av.open("part.mp4", "w") as file:
        options = {"preset": "veryfast", "b": "6M"}  # so short a clip gets about two thirds of that
        stream = file.add_stream("libx264", 30, options, width=1920, height=1080)
        stream.thread_count = slices  # x264 gives each thread a slice of the frame
        for n in range(60):
            view = scene[:1080, 3 * n : 3 * n + 1920].copy()
            file.mux(stream.encode(av.VideoFrame.from_ndarray(view)))
        file.mux(stream.encode())
    with av.open(path, "w") as file, av.open("part.mp4") as part:
        stream = file.add_stream_from_template(part.streams.video[0])
        for repeat in range(20):
            part.seek(0)
            for packet in (packet for packet in part.demux() if packet.size):
                shift = round(2 * repeat / packet.time_base)
                packet.pts += shift
                packet.dts += shift
                packet.stream = stream
                file.mux(packet)


def screen(ours: bool, preset: str, slices: int) -> float:
    """40 s of 1080p H.264 at about 4 Mbit/s, all flagged, on two cores. The baseline decodes it on one."""
    import av

    write_camera("long.mp4", slices)

    def decode() -> None:
        with av.open("long.mp4") as file:
            file.streams.video[0].thread_count = 1
            for _ in file.decode(video=0):
                pass

    if not ours:
        return median_time(decode, 2)
    from fedgate.beyond.precision import CPU
    from fedgate.model import new_model, weights_of
    from fedgate.routing import Rules
    from fedgate.runtime.models import SavedModel
    from fedgate.screening import run as screening

    gate = Path("gate.safetensors")
    recipe, policy, options = configure(
        preset, model=gate, out=Path(), rule="fixed", threads=2, device="cpu"
    )
    gate.write_bytes(
        SavedModel(weights_of(new_model(recipe, CPU)), recipe, policy, Rules(0.0)).pack()
    )

    def anew() -> None:
        with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(None):
            screening.run(["long.mp4"], replace(options, out=Path(out)))

    return median_time(anew, 2)


def measure(name: str, side: str) -> float:
    if side != "baseline":
        processes.tune()
    if name == "round":
        import federation

        return federation.measure(side)["seconds"]
    if name in ("train", "infer"):
        return cnn(name, side == "ours")
    if name.startswith("screen"):
        preset = "paper" if name == "screen" else "plus"
        return screen(side == "ours", preset, slices=1 if name == "screen-unsliced" else 2)
    return {"load": load, "vlm": vlm}[name](side == "ours")


def compare(name: str, against: Path | None) -> dict[str, float]:
    is_there = against and f'"{name}"' in (against / "bench/run.py").read_text()
    others = SIDES[name] + ["against"] * bool(is_there)
    times: dict[str, list[float]] = {side: [] for side in ["ours", "baseline", *others]}
    for _ in range(TURNS):
        for side in times:
            with tempfile.TemporaryDirectory() as scratch:
                command = [sys.executable, Path(__file__).resolve(), "--side", side, name]
                if side == "against":
                    command[1:4] = against.resolve() / "bench/run.py", "--side", "ours"
                done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{name}, {side}: {done.stderr}")
            times[side].append(float(done.stdout.split()[-1]))
    result = {side: statistics.median(seconds) for side, seconds in times.items()}
    return (
        result
        | {"ratio": result["baseline"] / result["ours"]}
        | {f"ratio_{s}": result[s] / result["ours"] for s in others}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SIDES))
    parser.add_argument("--json", type=Path)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.names) - set(SIDES):
        parser.error(f"no benchmark {min(unknown)}: choose from {', '.join(SIDES)}")
    if args.side:
        return print(measure(args.names[0], args.side))
    results = {}
    for name in args.names or SIDES:
        results[name] = compare(name, args.against)
        print(
            name,
            *(f"{key} {value:.4g}" for key, value in results[name].items()),
            sep="  ",
            flush=True,
        )
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
