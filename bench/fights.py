"""The studies on the fight clips. Each prints a Markdown table.

python bench/fights.py split CLIPS    lay the clips of fights.tsv out as Train and Test, in runs/fights/data
python bench/fights.py folds CLIPS    the gate's settings, on folds of Train that share no source video
python bench/fights.py test CLIPS     five draws of plus on Test, in both precisions; saves the gates
python bench/fights.py screening CLIPS   those gates on fights inside longer footage, and on calm footage

CLIPS is a clone of github.com/seymanurakti/fight-detection-surv-dataset.
"""

import csv
import itertools
import multiprocessing
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from fedgate.runtime import processes

processes.tune()

import av
import numpy as np
import torch
from sklearn.model_selection import StratifiedGroupKFold
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import fedgate
from fedgate import gate, metrics, partition
from fedgate.beyond import conformal
from fedgate.footage import cache, dataset
from fedgate.footage.listing import Source
from fedgate.footage.reader import Reading
from fedgate.model import BACKBONE, new_model, weights_of
from fedgate.nodes.federation import Federation, LocalSites
from fedgate.nodes.site import Site
from fedgate.runtime import machine, models
from fedgate.runtime.settings import configure

OUT = Path("runs/fights")
DATA, DRAWS = OUT / "data", range(5)
ABLATIONS = {
    "`plus`": {},
    "30 rounds, no `--jitter`": {"rounds": 30, "jitter": False},
    "that, with no `--motion`": {"rounds": 30, "jitter": False, "motion": False},
}
UNTRAINED = "no training: the mean change between frames"


def table(header, rows):
    for row in [header, ["---"] * len(header)]:
        print("|", " | ".join(row), "|")
    for row in rows:
        print(
            "|",
            " | ".join(f"{x:.3f}" if isinstance(x, float) else str(x) for x in row),
            "|",
            flush=True,
        )


def in_parallel(work, jobs):
    """Results in order, with one core to each job."""
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(work, *zip(*jobs, strict=True)))


def listed():
    with open(Path(__file__).with_name("fights.tsv")) as file:
        return list(csv.DictReader(file, delimiter="\t"))


def split(clips):
    files = {file.stem: file for file in Path(clips).rglob("*.mp4")}
    for row in listed():
        if row["video"] not in files:
            sys.exit(f"{clips} has no {row['video']}.mp4: give a clone of the fight clips")
        folder = (
            DATA
            / row["split"]
            / ("NormalVideos" if row["video"].startswith("nofi") else "Fighting")
        )
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / f"{row['video']}.mp4").exists():
            shutil.copy2(files[row["video"]], folder)


def videos_of(part):
    recipe = configure("plus", fps=10.0).recipe
    found = [video for video in dataset.find_videos(DATA, recipe.folders) if video.split == part]
    return cache.build(found, recipe.fps, OUT / "cache")


def fold(number):
    """(Training videos, held-out videos). Every three folds cover Train once."""
    videos, source = videos_of("train"), {row["video"]: row["source"] for row in listed()}
    labels, groups = [video.label for video in videos], [source[video.name] for video in videos]
    splits = StratifiedGroupKFold(3, shuffle=True, random_state=number // 3).split(
        labels, labels, groups
    )
    return [[videos[i] for i in part] for part in list(splits)[number % 3]]


def federated(videos, settings, hardware, network=BACKBONE):
    """The final model, and its checkpoint."""
    recipe, policy, options = settings
    model = new_model(recipe, hardware, network)
    dealt = partition.dirichlet(videos, recipe.clients, options.alpha, recipe.seed)
    sites = LocalSites([Site(n, own, recipe, hardware, network) for n, own in enumerate(dealt)])
    with TemporaryDirectory() as scratch, redirect_stdout(None):
        start = models.Checkpoint(weights_of(model), recipe, policy)
        federation = Federation(start, Path(scratch, "checkpoint"), sites, model)
        federation.train()
    model.load_state_dict(federation.checkpoint.weights)
    return model, federation.checkpoint


def mean_logits(model, videos, recipe, hardware):
    return gate.mean_logits(gate.score_videos(model, videos, recipe, hardware))


def one_fold(changes, number):
    settings = configure("plus", **{"fps": 10.0, "seed": number, "threads": 1} | changes)
    videos, held_out = fold(number)
    hardware = machine.hardware(settings.options)
    model, _ = federated(videos, settings, hardware)
    return auc(held_out, gate.log_odds(mean_logits(model, held_out, settings.recipe, hardware)))


def auc(videos, scores):
    return metrics.auc(
        np.array([not video.name.startswith("nofi") for video in videos]), np.array(scores)
    )


def untrained(videos):
    """The simplest baseline: the mean change between frames."""
    return auc(
        videos, [np.abs(np.diff(video.frames().astype(float), axis=0)).mean() for video in videos]
    )


def folds(count=6):
    numbers = range(int(count))

    def row(name, aucs):
        return [name, np.mean(aucs), f"{min(aucs):.2f} to {max(aucs):.2f}"]

    def rows():
        yield row(UNTRAINED, [untrained(fold(n)[1]) for n in numbers])
        for name, changes in ABLATIONS.items():
            yield row(name, in_parallel(one_fold, [(changes, number) for number in numbers]))

    table(["gate", "AUC", "by fold"], rows())


class Emulation(TorchDispatchMode):
    """bfloat16 convolutions as hardware does them: rounded inputs, float32 sums, rounded results."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        convolutions = (
            torch.ops.aten.convolution.default,
            torch.ops.aten.convolution_backward.default,
        )
        if func not in convolutions or args[0].dtype != torch.bfloat16:
            return func(*args, **kwargs or {})
        results = func(*tree_map_only(torch.Tensor, torch.Tensor.float, args))
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, results)


def one_test(bfloat16, seed):
    """Trained in one precision, and scored in both."""
    settings = configure("plus", fps=10.0, seed=seed, threads=1)
    recipe, videos = settings.recipe, videos_of("test")
    native = machine.hardware(settings.options)
    with nullcontext() if native.bfloat16 or not bfloat16 else Emulation():
        model, last = federated(videos_of("train"), settings, native._replace(bfloat16=bfloat16))
    saved, found = last.model(), []
    for scored_in in (bfloat16, not bfloat16):
        with nullcontext() if native.bfloat16 else Emulation():
            logits = gate.score_videos(model, videos, recipe, native._replace(bfloat16=scored_in))
        mean = gate.log_odds(gate.mean_logits(logits))
        highest = [conformal.highest(gate.log_odds(one), recipe.segment) for one in logits]
        sent = [saved.rules.sends("fixed", mean), saved.rules.sends("conformal", highest)]
        found.append((mean, np.array(sent)))
    (mean, sent), (_, other) = found
    if not bfloat16:
        (OUT / f"gate-{seed}.safetensors").write_bytes(saved.pack())
    fights = np.array([video.label != recipe.classes.normal for video in videos])
    changed = (sent != other).sum(1).max()
    return auc(videos, mean), np.mean(~sent[1, fights]), np.mean(sent[1, ~fights]), changed


def test():
    def rows():
        yield [UNTRAINED, untrained(videos_of("test")), "", "", "", ""]
        videos_of("train")
        jobs = [(bfloat16, seed) for bfloat16 in (False, True) for seed in DRAWS]
        found = np.reshape(in_parallel(one_test, jobs), (2, len(DRAWS), -1))
        for name, draws in zip(("float32", "bfloat16"), found, strict=True):
            aucs, missed, alarms, changed = draws.T
            each = " ".join(f"{a:.2f}" for a in aucs)
            yield [
                f"`plus`, {name}",
                aucs.mean(),
                each,
                missed.mean(),
                alarms.mean(),
                int(changed.max()),
            ]

    table(["gate", "AUC", "by draw", "missed", "false alarms", "most decisions changed"], rows())


def write_video(path, frames, rate=10):
    with av.open(str(path), "w") as file:
        stream = file.add_stream(
            "libx264", rate, {"crf": "18", "preset": "veryfast"}, width=160, height=120
        )
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        file.mux(stream.encode())


def screening(*gates):
    """Each test fight inside 15 to 30 s of other footage. It is missed unless an event overlaps it."""
    rng, folder = np.random.default_rng(0), OUT / "screening"
    folder.mkdir(exist_ok=True)
    fights, calm = (
        sorted((DATA / "Test" / kind).iterdir()) for kind in ("Fighting", "NormalVideos")
    )

    def frames(path):
        return [
            np.asarray(shot.picture.resize((160, 120)))
            for shot in Reading(Source(path), 10).shots()
        ]

    def still(frame, count):
        return [
            np.clip(frame + rng.normal(0, 2, (120, 160, 1)), 0, 255).astype(np.uint8)
            for _ in range(count)
        ]

    def to_and_fro(path, count):
        clip = frames(path)
        return list(itertools.islice(itertools.cycle(clip + clip[-2:0:-1]), count))

    spans = {}
    for number, path in enumerate(fights):
        fight, total = frames(path), rng.integers(150, 301)
        before = rng.integers(total - len(fight))
        after = total - len(fight) - before
        spans[path.name] = before / 10, (before + len(fight)) / 10
        write_video(
            folder / f"still-{path.name}", still(fight[0], before) + fight + still(fight[-1], after)
        )
        around = to_and_fro(calm[number], before + after)
        write_video(folder / f"calm-{path.name}", around[:before] + fight + around[before:])
    for path in calm:
        write_video(folder / f"empty-{path.name}", still(frames(path)[0], 200))
    write_video(
        folder / "hour.mp4",
        (frame for path in calm for frame in to_and_fro(path, 36_000 // len(calm))),
    )

    def row(file):
        judge = fedgate.load(file).judge

        def missed(kind):
            events = {name: judge(folder / f"{kind}-{name}").events for name in spans}
            return sum(
                not any(e.start < spans[n][1] and e.end > spans[n][0] for e in events[n])
                for n in spans
            )

        bare = sum(not judge(path).send for path in fights)
        kept = sum(not judge(folder / f"empty-{path.name}").send for path in calm)
        hour = judge(folder / "hour.mp4").events
        minutes = round(sum(event.end - event.start for event in hour) / 60)
        return [Path(file).name, bare, missed("still"), missed("calm"), kept, len(hour), minutes]

    header = [
        "gate",
        "missed bare",
        "in a still scene",
        "in calm footage",
        "still scenes kept",
        "alarms an hour",
        "minutes",
    ]
    gates = gates or sorted(OUT.glob("gate-*.safetensors"))
    table(header, map(row, gates))

    def dimmed(clip, light, noise=0):
        noisy = np.array(clip) * light + rng.normal(0, noise, (len(clip), 120, 160, 1))
        return np.clip(noisy.round(), 0, 255).astype(np.uint8)

    def padded(clip, rate):
        """As a recorder fills 25 fps with a slow camera's frames."""
        return [clip[n * rate // 25] for n in range(len(clip) * 25 // rate)]

    cameras = {  # each one's frames, and their rate
        "as they are": lambda clip: (clip, 10),
        **{f"brightness {k}": lambda clip, k=k: (dimmed(clip, k), 10) for k in (0.3, 0.15, 0.08)},
        "0.15, with noise of 2 grey levels": lambda clip: (dimmed(clip, 0.15, 2), 10),
        "red light": lambda clip: (dimmed(clip, [1, 0, 0]), 10),
        "2 fps": lambda clip: (clip[::5], 2),
        "2 fps, padded to 25": lambda clip: (padded(clip[::5], 2), 25),
        "1 fps": lambda clip: (clip[::10], 1),
        "1 fps, padded to 25": lambda clip: (padded(clip[::10], 1), 25),
    }

    def camera_row(name):
        for path in fights + calm:
            write_video(folder / f"camera-{path.name}", *cameras[name](frames(path)))
        sent = [
            [judge(folder / f"camera-{path.name}").send for path in fights + calm]
            for judge in judges
        ]
        kept = ~np.array(sent)  # (gates, clips)
        counts = kept[:, : len(fights)].sum(1), kept[:, len(fights) :].sum(1)
        return [name, *(" ".join(map(str, by_gate)) for by_gate in counts)]

    print()
    judges = [fedgate.load(file).judge for file in gates]
    table(["footage", "fights missed, by gate", "calm clips kept"], map(camera_row, cameras))


if __name__ == "__main__":
    studies = {"split": lambda: print(DATA), "folds": folds, "test": test, "screening": screening}
    if len(sys.argv) < 3 or sys.argv[1] not in studies:
        sys.exit(__doc__)
    split(sys.argv[2])
    studies[sys.argv[1]](*sys.argv[3:])
