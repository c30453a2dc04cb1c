"""Videos, and how they are split: among the sites, and at each site for validation.

python partition.py --data DIR --out DIR [--clients 3] [--alpha 0.3] [--seed N]
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from fedgate.config import Refusal

MAX_DRAWS = 1000


@dataclass(frozen=True)
class Labelled:
    """All that a split needs to know of a video."""

    name: str
    label: int  # index of its class
    # Shared by videos that must stay together, such as copies.
    unit: str = field(default="", kw_only=True)


@dataclass(frozen=True)
class Video(Labelled):
    """A video as the method sees it."""

    frames: Callable[[], np.ndarray]  # reads them: (N, 64, 64, 3) uint8
    seconds: Callable[[int], float]  # the time at which a frame begins
    digest: str  # a hash of its frames
    path: str = ""  # where a user finds it


V = TypeVar("V", bound=Labelled)


def class_counts(videos: Sequence[Labelled], classes: int) -> list[int]:
    return [sum(video.label == label for video in videos) for label in range(classes)]


def units_of(videos: list[V]) -> dict[str, int]:
    """What is dealt and set aside, with its label: as a rule, each video by itself."""
    units: dict[str, int] = {}
    for video in videos:
        units.setdefault(video.unit or video.name, video.label)
    return units


def within(units: set[str], videos: list[V]) -> list[V]:
    return [video for video in videos if (video.unit or video.name) in units]


def dirichlet(videos: list[V], clients: int, alpha: float, seed: int) -> list[list[V]]:
    """Deal each class to the sites, in shares drawn from Dir(alpha). A small alpha skews them."""
    rng = np.random.default_rng(seed)
    units = units_of(videos)
    for _ in range(MAX_DRAWS):
        sites: list[set[str]] = [set() for _ in range(clients)]
        for label in sorted(set(units.values())):
            members = rng.permutation([unit for unit in units if units[unit] == label])
            shares = rng.dirichlet([alpha] * clients)
            cuts = np.round(np.cumsum(shares) * len(members)).astype(int)
            for site, hand in zip(sites, np.split(members, cuts[:-1]), strict=True):
                site.update(hand)
        if all(sites):  # else draw again: a site needs at least one video
            return [within(site, videos) for site in sites]
    raise Refusal(
        f"{len(videos)} videos left a site empty in every draw: lower --clients or raise --alpha"
    )


def set_aside(
    videos: list[V], share: float, seed: int, purpose: str = "validation"
) -> tuple[list[V], list[V]]:
    """(The rest, a share of each class). Names and seed decide, so any machine chooses the same."""

    def lot(name: str) -> str:  # stored runs depend on this hash: it must never change
        return hashlib.sha256(json.dumps([purpose, seed, name]).encode()).hexdigest()

    units = units_of(videos)
    chosen: set[str] = set()
    for label in set(units.values()):
        members = sorted((unit for unit in units if units[unit] == label), key=lot)
        chosen.update(members[: round(share * len(members))])
    return within(set(units) - chosen, videos), within(chosen, videos)


if __name__ == "__main__":
    from fedgate.experiment.assign_videos import write_partition

    write_partition()
