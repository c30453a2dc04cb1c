"""What the studies share: Markdown tables, parallel jobs, and federated training in one process.

Importing this file puts the repository on the path, and tunes the process as fedgate.py does.
"""

import multiprocessing
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from fedgate.runtime import processes

processes.tune()

from numpy import ndarray
from torch import nn

from fedgate import gate, partition
from fedgate.beyond.precision import Hardware
from fedgate.config import Recipe
from fedgate.model import BACKBONE, Network, new_model, weights_of
from fedgate.nodes.federation import Federation, LocalSites
from fedgate.nodes.site import Site
from fedgate.partition import Video
from fedgate.runtime import checkpoints
from fedgate.runtime.settings import Settings

Row = list[str | int | float]  # the cells in one line of a table
Result = TypeVar("Result")


def print_table(header: list[str], rows: Iterable[Row]) -> None:
    """Print a Markdown table. Each row appears as soon as it has been computed."""
    print_row(header)
    print_row(["---"] * len(header))
    for row in rows:
        print_row(row)


def print_row(row: Sequence[str | int | float]) -> None:
    cells = [f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row]
    print("|", " | ".join(cells), "|", flush=True)


def run_in_parallel(function: Callable[..., Result], jobs: Sequence[tuple]) -> list[Result]:
    """Call `function(*job)` for each job, with one process a core. The results keep the jobs' order."""
    with ProcessPoolExecutor(processes.cores(), multiprocessing.get_context("spawn")) as pool:
        arguments_by_position = zip(*jobs, strict=True)
        return list(pool.map(function, *arguments_by_position))


def train_federated(
    videos: list[Video], settings: Settings, hardware: Hardware, network: Network = BACKBONE
) -> tuple[nn.Module, checkpoints.Checkpoint]:
    """Partition the videos among the sites, and run FedAvg. Return the model and its last checkpoint."""
    recipe, policy, options = settings
    model = new_model(recipe, hardware, network)
    videos_by_site = partition.dirichlet(videos, recipe.clients, options.alpha, recipe.seed)
    sites = [
        Site(number, site_videos, recipe, hardware, network)
        for number, site_videos in enumerate(videos_by_site)
    ]
    with TemporaryDirectory() as scratch, redirect_stdout(None):
        start = checkpoints.Checkpoint(weights_of(model), recipe, policy)
        federation = Federation(start, Path(scratch, "checkpoint"), LocalSites(sites), model)
        federation.train()
    model.load_state_dict(federation.checkpoint.weights)
    return model, federation.checkpoint


def video_logits(
    model: nn.Module, videos: list[Video], recipe: Recipe, hardware: Hardware
) -> ndarray:  # (videos, C)
    """Score the videos. The logits of a video are the mean over its windows."""
    return gate.mean_logits(gate.score_videos(model, videos, recipe, hardware))
