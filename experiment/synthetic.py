"""The demo's footage: small moving scenes of five classes, laid out like Kaggle's frames."""

from pathlib import Path

import numpy as np
from numpy import ndarray
from PIL import Image, ImageDraw

CLASSES = ("Destruction", "PropertyCrime", "Violence", "RoadAccidents", "NormalVideos")
DEMO = {"Train": [16, 24, 20, 16, 64], "Test": [5, 5, 5, 5, 10]}  # videos of each class
FRAMES = 20
CLASSES_FILE = Path(__file__).with_name("demo.toml")


def scene(kind: str, rng: np.random.Generator) -> list[Image.Image]:
    """A random backdrop with two passers-by, and the incident of this class."""
    backdrop = Image.fromarray(rng.integers(60, 150, (4, 4, 3), np.uint8)).resize((64, 64))
    walkers = rng.uniform(8, 56, (2, 2))
    pace = rng.uniform(-0.7, 0.7, (2, 2))
    spot = rng.uniform(22, 42, 2)
    direction = np.array([rng.choice([-1, 1]), 0])  # left or right
    frames = []
    for t in range(FRAMES):
        # Each shape's centre, half its width and height, and its colour.
        shapes: list[tuple[ndarray, tuple, str]] = [
            (centre, (2, 5), "black") for centre in walkers + t * pace
        ]
        if kind == "Destruction":  # a fire that grows and flickers
            shapes += [
                (spot, (5 + t / 3 + rng.uniform(0, 3),) * 2, "orangered"),
                (spot, (3, 4), "yellow"),
            ]
        elif kind == "PropertyCrime":  # someone runs off with a box
            thief = spot + direction * (2 * t - FRAMES)
            shapes += [(thief, (3, 7), "black"), (thief + 6 * direction, (5, 5), "lime")]
        elif kind == "Violence":  # two people lunge at each other
            shapes += [
                (spot + sign * 4 * direction + rng.uniform(-4, 4, 2), (4, 8), "white")
                for sign in (-1, 1)
            ]
        elif kind == "RoadAccidents":  # two cars meet and stop
            shapes += [
                (spot + sign * direction * max(8, 26 - 2 * t), (8, 4), "blue") for sign in (-1, 1)
            ]
        frames.append(backdrop.copy())
        for centre, half, colour in shapes:
            ImageDraw.Draw(frames[-1]).rounded_rectangle(
                [*(centre - half), *(centre + half)], 2, colour
            )
    return frames


def write(root: Path, counts: dict[str, list[int]] = DEMO) -> Path:
    """Write the scenes into `root`, unless it exists. The folder appears only when it is complete."""
    if not root.exists():
        partial = root.with_name(f".partial-{root.name}")
        rng = np.random.default_rng(0)
        for split in counts:
            for kind, count in zip(CLASSES, counts[split], strict=True):
                folder = partial / split / kind
                folder.mkdir(parents=True, exist_ok=True)
                for n in range(count):
                    for t, frame in enumerate(scene(kind, rng)):
                        frame.save(folder / f"{kind}{split}{n:03}_{10 * t}.png", compress_level=1)
        partial.rename(root)
    return root
