"""The studies on the fight clips. Each prints a Markdown table.

python bench/fights.py split CLIPS       copy the clips of fights.tsv to Train and Test in runs/fights/data
python bench/fights.py folds CLIPS       compare the gate's settings, by cross-validation on Train
python bench/fights.py test CLIPS        test five draws of plus in both precisions, and save the gates
python bench/fights.py screening CLIPS   screen longer, darker and slower footage with those gates

CLIPS is a clone of github.com/seymanurakti/fight-detection-surv-dataset.
A draw is one training with its own seed. A calm clip is one with no fight.
"""

import csv
import itertools
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

# This import comes first, because it sets the path and tunes the process.
from common import Row, print_table, run_in_parallel, train_federated, video_logits  # isort: skip

import av
import numpy as np
import torch
from numpy import ndarray
from numpy.random import Generator
from numpy.typing import ArrayLike
from sklearn.model_selection import StratifiedGroupKFold
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import fedgate
from fedgate import gate, metrics
from fedgate.beyond import conformal
from fedgate.footage import cache, dataset
from fedgate.footage.listing import Source
from fedgate.footage.reader import Reader
from fedgate.partition import Video
from fedgate.routing import Rules
from fedgate.runtime import machine
from fedgate.runtime.settings import configure
from fedgate.screening.judge import Gate

OUT = Path("runs/fights")
DATA = OUT / "data"
FOOTAGE = OUT / "screening"  # the videos that the screening study makes
DRAWS = range(5)
FPS = 10
WIDTH, HEIGHT = 160, 120
FRAMES_AN_HOUR = 36_000
ABLATIONS: dict[str, dict[str, Any]] = {
    "`plus`": {},
    "30 rounds, no `--jitter`": {"rounds": 30, "jitter": False},
    "that, with no `--motion`": {"rounds": 30, "jitter": False, "motion": False},
}
UNTRAINED = "no training: the mean change between frames"

Frames = list[ndarray]  # each (HEIGHT, WIDTH, 3) uint8
Span = tuple[float, float]  # a start and an end, in seconds


# The clips.


def read_clip_list() -> list[dict[str, str]]:
    """Each row of fights.tsv has a clip's name, its split, and the source video that it was cut from."""
    with open(Path(__file__).with_name("fights.tsv")) as file:
        return list(csv.DictReader(file, delimiter="\t"))


def is_fight(name: str) -> bool:
    return not name.startswith("nofi")


def copy_clips(clone: Path) -> None:
    """Copy each listed clip into the folder of its split and its class."""
    files = {file.stem: file for file in clone.rglob("*.mp4")}
    for row in read_clip_list():
        name = row["video"]
        if name not in files:
            sys.exit(f"{clone} has no {name}.mp4: give a clone of the fight clips")
        folder = DATA / row["split"] / ("Fighting" if is_fight(name) else "NormalVideos")
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / f"{name}.mp4").exists():
            shutil.copy2(files[name], folder)


def load_videos(split: str) -> list[Video]:
    recipe = configure("plus", fps=float(FPS)).recipe
    on_disk = dataset.find_videos(DATA, recipe.folders)
    in_split = [video for video in on_disk if video.split == split]
    return cache.build(in_split, recipe.fps, OUT / "cache")


def fight_auc(videos: list[Video], scores: ArrayLike) -> float:
    return metrics.auc(np.array([is_fight(video.name) for video in videos]), np.array(scores))


def untrained_auc(videos: list[Video]) -> float:
    """The simplest baseline scores a video by the mean change between its frames."""
    changes = [np.abs(np.diff(video.frames().astype(float), axis=0)).mean() for video in videos]
    return fight_auc(videos, changes)


# The folds study.


def split_fold(fold: int) -> tuple[list[Video], list[Video]]:
    """Return the training and the held-out videos, which share no source video.

    Every three folds hold out each video of Train once.
    """
    videos = load_videos("train")
    source_of = {row["video"]: row["source"] for row in read_clip_list()}
    labels = [video.label for video in videos]
    sources = [source_of[video.name] for video in videos]
    splitter = StratifiedGroupKFold(3, shuffle=True, random_state=fold // 3)
    training, held_out = list(splitter.split(labels, labels, sources))[fold % 3]
    return [videos[i] for i in training], [videos[i] for i in held_out]


def fold_auc(changes: dict[str, Any], fold: int) -> float:
    """Train `plus` with these changes to its settings, and score the fold's held-out videos."""
    given: dict[str, Any] = {"fps": float(FPS), "seed": fold, "threads": 1} | changes
    settings = configure("plus", **given)
    training, held_out = split_fold(fold)
    hardware = machine.hardware(settings.options)
    model, _ = train_federated(training, settings, hardware)
    logits = video_logits(model, held_out, settings.recipe, hardware)
    return fight_auc(held_out, gate.log_odds(logits))


def fold_rows(folds: range) -> Iterator[Row]:
    def row(name: str, aucs: list[float]) -> Row:
        return [name, float(np.mean(aucs)), f"{min(aucs):.2f} to {max(aucs):.2f}"]

    held_out_by_fold = [split_fold(fold)[1] for fold in folds]
    yield row(UNTRAINED, [untrained_auc(held_out) for held_out in held_out_by_fold])
    for name, changes in ABLATIONS.items():
        yield row(name, run_in_parallel(fold_auc, [(changes, fold) for fold in folds]))


def folds_study(count: str = "6") -> None:
    print_table(["gate", "AUC", "by fold"], fold_rows(range(int(count))))


# The test study.


class EmulatedBfloat16(TorchDispatchMode):
    """Convolve as bfloat16 hardware does: the inputs and results are rounded, and the sums are float32."""

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: tuple[type, ...],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        convolutions = (
            torch.ops.aten.convolution.default,
            torch.ops.aten.convolution_backward.default,
        )
        if func not in convolutions or args[0].dtype != torch.bfloat16:
            return func(*args, **kwargs or {})
        results = func(*tree_map_only(torch.Tensor, torch.Tensor.float, args))
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, results)


class DrawMetrics(NamedTuple):
    auc: float
    miss_rate: float  # under the conformal rule, as is the next
    false_alarm_rate: float
    # The decisions that change when the gate scores in the other precision, under the worse rule.
    changed_decisions: int


def sent_by_rule(window_logits: list[ndarray], rules: Rules, segment: int) -> dict[str, ndarray]:
    """Which videos the fixed rule sends, and which the conformal rule sends."""
    mean = gate.log_odds(gate.mean_logits(window_logits))
    highest = [conformal.highest(gate.log_odds(logits), segment) for logits in window_logits]
    return {"fixed": rules.sends("fixed", mean), "conformal": rules.sends("conformal", highest)}


def measure_draw(bfloat16: bool, seed: int) -> DrawMetrics:
    """Train a gate in one precision, and score Test in both. A float32 gate is saved for screening."""
    settings = configure("plus", fps=float(FPS), seed=seed, threads=1)
    recipe = settings.recipe
    videos = load_videos("test")
    native = machine.hardware(settings.options)
    hardware = native._replace(bfloat16=bfloat16)
    other_hardware = native._replace(bfloat16=not bfloat16)

    with EmulatedBfloat16() if bfloat16 and not native.bfloat16 else nullcontext():
        model, checkpoint = train_federated(load_videos("train"), settings, hardware)
    saved = checkpoint.finished_model()
    assert saved.rules  # Every gate has rules.
    if not bfloat16:
        (OUT / f"gate-{seed}.safetensors").write_bytes(saved.pack())

    with nullcontext() if native.bfloat16 else EmulatedBfloat16():
        logits = gate.score_videos(model, videos, recipe, hardware)
        other_logits = gate.score_videos(model, videos, recipe, other_hardware)
    sent = sent_by_rule(logits, saved.rules, recipe.segment)
    other_sent = sent_by_rule(other_logits, saved.rules, recipe.segment)
    fights = np.array([video.label != recipe.classes.normal for video in videos])
    return DrawMetrics(
        auc=fight_auc(videos, gate.log_odds(gate.mean_logits(logits))),
        miss_rate=metrics.share(~sent["conformal"][fights]),
        false_alarm_rate=metrics.share(sent["conformal"][~fights]),
        changed_decisions=max(int(np.sum(sent[rule] != other_sent[rule])) for rule in sent),
    )


def precision_row(precision: str, draws: list[DrawMetrics]) -> Row:
    aucs, miss_rates, false_alarm_rates, changed_decisions = np.array(draws).T
    return [
        f"`plus`, {precision}",
        aucs.mean(),
        " ".join(f"{auc:.2f}" for auc in aucs),
        miss_rates.mean(),
        false_alarm_rates.mean(),
        int(changed_decisions.max()),
    ]


def test_rows() -> Iterator[Row]:
    yield [UNTRAINED, untrained_auc(load_videos("test")), "", "", "", ""]
    load_videos("train")  # Fill the cache once, before the jobs read it.
    jobs = [(bfloat16, seed) for bfloat16 in (False, True) for seed in DRAWS]
    draws = run_in_parallel(measure_draw, jobs)
    yield precision_row("float32", draws[: len(DRAWS)])
    yield precision_row("bfloat16", draws[len(DRAWS) :])


def test_study() -> None:
    header = ["gate", "AUC", "by draw", "missed", "false alarms", "most decisions changed"]
    print_table(header, test_rows())


# The screening study. All its footage comes from one random generator, so the order of calls matters.


def read_frames(path: Path) -> Frames:
    sampled = Reader(Source(path), FPS).frames()
    return [np.asarray(frame.image.resize((WIDTH, HEIGHT))) for frame in sampled]


def write_video(path: Path, frames: Iterable[ndarray], fps: int = FPS) -> None:
    with av.open(str(path), "w") as file:
        options = {"crf": "18", "preset": "veryfast"}
        stream = file.add_stream("libx264", fps, options, width=WIDTH, height=HEIGHT)
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        file.mux(stream.encode())


def still_scene(frame: ndarray, length: int, rng: Generator) -> Frames:
    """Repeat a frame, each time with new sensor noise."""
    noisy = (frame + rng.normal(0, 2, (HEIGHT, WIDTH, 1)) for _ in range(length))
    return [np.clip(pixels, 0, 255).astype(np.uint8) for pixels in noisy]


def looped(clip: Frames, length: int) -> Frames:
    """Play a clip forwards and backwards in turn, so that it has no cut."""
    there_and_back = clip + clip[-2:0:-1]
    return list(itertools.islice(itertools.cycle(there_and_back), length))


def write_embedded_fight(fight_path: Path, calm_path: Path, rng: Generator) -> Span:
    """Put a fight inside 15 to 30 s of a still scene, and of calm footage. Return when it happens."""
    fight = read_frames(fight_path)
    length = int(rng.integers(15 * FPS, 30 * FPS + 1))
    before = int(rng.integers(length - len(fight)))
    after = length - len(fight) - before

    still_before = still_scene(fight[0], before, rng)
    still_after = still_scene(fight[-1], after, rng)
    write_video(FOOTAGE / f"still-{fight_path.name}", still_before + fight + still_after)

    calm = looped(read_frames(calm_path), before + after)
    write_video(FOOTAGE / f"calm-{fight_path.name}", calm[:before] + fight + calm[before:])
    return before / FPS, (before + len(fight)) / FPS


def write_calm_footage(calm_clips: list[Path], rng: Generator) -> None:
    """Write 20 s of a still scene from each calm clip, and one hour of all those clips."""
    for path in calm_clips:
        first_frame = read_frames(path)[0]
        write_video(FOOTAGE / f"empty-{path.name}", still_scene(first_frame, 20 * FPS, rng))
    frames_a_clip = FRAMES_AN_HOUR // len(calm_clips)
    loops = (looped(read_frames(path), frames_a_clip) for path in calm_clips)
    write_video(FOOTAGE / "hour.mp4", itertools.chain.from_iterable(loops))


def count_not_sent(screener: Gate, paths: Iterable[Path]) -> int:
    return sum(not screener.judge(path).send for path in paths)


def count_missed(screener: Gate, background: str, fight_spans: dict[Path, Span]) -> int:
    """A fight inside longer footage is missed unless an event overlaps it."""
    missed = 0
    for path, (start, end) in fight_spans.items():
        events = screener.judge(FOOTAGE / f"{background}-{path.name}").events
        if not any(event.start < end and event.end > start for event in events):
            missed += 1
    return missed


def long_footage_row(file: Path, fight_spans: dict[Path, Span], calm_clips: list[Path]) -> Row:
    """Screen the longer footage with the gate in this file."""
    screener = fedgate.load(file)
    still_scenes = [FOOTAGE / f"empty-{path.name}" for path in calm_clips]
    false_alarms = screener.judge(FOOTAGE / "hour.mp4").events
    flagged_seconds = sum(event.end - event.start for event in false_alarms)
    return [
        file.name,
        count_not_sent(screener, fight_spans.keys()),
        count_missed(screener, "still", fight_spans),
        count_missed(screener, "calm", fight_spans),
        count_not_sent(screener, still_scenes),
        len(false_alarms),
        round(flagged_seconds / 60),
    ]


class Camera(NamedTuple):
    """A simulated camera, which is darker or slower than the real one."""

    brightness: float | tuple[float, float, float] | None = None  # of all colours, or of each
    noise: float = 0  # its standard deviation in grey levels, which only a dimmed camera has
    fps: int = FPS
    recorder_fps: int | None = None  # A recorder repeats frames to fill this rate.


CAMERAS = {
    "as they are": Camera(),
    "brightness 0.3": Camera(brightness=0.3),
    "brightness 0.15": Camera(brightness=0.15),
    "brightness 0.08": Camera(brightness=0.08),
    "0.15, with noise of 2 grey levels": Camera(brightness=0.15, noise=2),
    "red light": Camera(brightness=(1, 0, 0)),
    "2 fps": Camera(fps=2),
    "2 fps, padded to 25": Camera(fps=2, recorder_fps=25),
    "1 fps": Camera(fps=1),
    "1 fps, padded to 25": Camera(fps=1, recorder_fps=25),
}


def write_camera_view(path: Path, camera: Camera, rng: Generator) -> Path:
    """Write a clip as this camera would have recorded it, and return the new file."""
    frames = read_frames(path)[:: FPS // camera.fps]
    if camera.brightness is not None:
        noise = rng.normal(0, camera.noise, (len(frames), HEIGHT, WIDTH, 1))
        dimmed = np.array(frames) * camera.brightness + noise
        frames = list(np.clip(dimmed.round(), 0, 255).astype(np.uint8))
    file_fps = camera.recorder_fps or camera.fps
    length = len(frames) * file_fps // camera.fps
    recorded = [frames[n * camera.fps // file_fps] for n in range(length)]
    file = FOOTAGE / f"camera-{path.name}"
    write_video(file, recorded, file_fps)
    return file


def camera_rows(
    screeners: list[Gate], fight_clips: list[Path], calm_clips: list[Path], rng: Generator
) -> Iterator[Row]:
    for name, camera in CAMERAS.items():
        row: Row = [name]
        for clips in (fight_clips, calm_clips):
            views = [write_camera_view(path, camera, rng) for path in clips]
            row.append(" ".join(str(count_not_sent(screener, views)) for screener in screeners))
        yield row


def screening_study(*gate_paths: str) -> None:
    """Use the gates in these files, or else those that the test study saved."""
    gate_files = [Path(path) for path in gate_paths] or sorted(OUT.glob("gate-*.safetensors"))
    fight_clips = sorted((DATA / "Test/Fighting").iterdir())
    calm_clips = sorted((DATA / "Test/NormalVideos").iterdir())
    rng = np.random.default_rng(0)
    FOOTAGE.mkdir(exist_ok=True)

    fight_spans = {}
    for number, path in enumerate(fight_clips):
        fight_spans[path] = write_embedded_fight(path, calm_clips[number], rng)
    write_calm_footage(calm_clips, rng)
    header = [
        "gate",
        "missed bare",
        "in a still scene",
        "in calm footage",
        "still scenes kept",
        "alarms an hour",
        "minutes",
    ]
    print_table(header, (long_footage_row(file, fight_spans, calm_clips) for file in gate_files))

    print()
    screeners = [fedgate.load(file) for file in gate_files]
    header = ["footage", "fights missed, by gate", "calm clips kept"]
    print_table(header, camera_rows(screeners, fight_clips, calm_clips, rng))


STUDIES: dict[str, Callable[..., None]] = {
    "split": lambda: print(DATA),
    "folds": folds_study,
    "test": test_study,
    "screening": screening_study,
}

if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in STUDIES:
        sys.exit(__doc__)
    study, clone, *arguments = sys.argv[1:]
    copy_clips(Path(clone))
    STUDIES[study](*arguments)
