"""One training of an experiment.

Its folder is named after its settings, data and code, so it is done once.
"""

import json
import math
import time
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path

from torch.optim import Adam

from .. import clips, train
from ..config import Recipe, Refusal, Settings, differences
from ..model import Network, Weights, new_model, weights_of
from ..nodes import federation, quality
from ..nodes.site import LocalSites, Site, content_hash
from ..partition import Video
from ..precision import Hardware
from ..runtime import models, storage
from ..runtime.models import Checkpoint, RoundRecord
from . import deal, launch, provenance


@dataclass(frozen=True)
class Training:
    name: str  # such as f-binary
    federated: bool
    videos: list[list[Video]]  # by site. A centralized training pools them.
    settings: Settings
    hardware: Hardware
    network: Network

    @property
    def recipe(self) -> Recipe:
        return self.settings.recipe

    @cached_property
    def origin(self) -> dict:
        """All that its weights follow from. It is kept in the folder, as origin.json."""
        return {
            "recipe": asdict(self.recipe),
            "data": [content_hash(videos) for videos in self.videos],
            "precision": self.settings.options.precision,
            "code": provenance.training_code(self.network),
        }

    @cached_property
    def folder(self) -> Path:
        options = self.settings.options
        if self.federated and options.trained:
            return options.trained / self.recipe.task
        return options.out / "models" / f"{self.name}-{storage.fingerprint(self.origin)[:12]}"

    @property
    def file(self) -> Path:
        return self.folder / "checkpoint.safetensors"

    def sites(self) -> LocalSites:
        model = new_model(self.recipe, self.hardware, self.network)  # they take turns with it
        sites = [
            Site(n, videos, model, self.recipe, self.hardware)
            for n, videos in enumerate(self.videos)
        ]
        return LocalSites(sites)

    def finished(self) -> bool:
        checkpoint = models.read_checkpoint(self.file) if self.file.exists() else None
        if self.federated and self.settings.options.trained:
            self.require_ours(checkpoint)
        return checkpoint is not None and checkpoint.finished(self.settings.policy)

    def require_ours(self, checkpoint: Checkpoint | None) -> None:
        """A model from --trained must be the one that this run would train."""
        if not checkpoint or not checkpoint.finished(self.settings.policy):
            raise Refusal(
                f"{self.file} is missing, unfinished or lacks --refit: mend --trained, or narrow --systems"
            )
        changes = differences(checkpoint.recipe, self.recipe)
        if changes:
            raise Refusal(
                f"{self.folder} was trained with {'; '.join(changes)}: give the same settings"
            )
        theirs, ours = checkpoint.sites, self.sites().declared
        if theirs.keys() != ours.keys() or not all(theirs[n].fits(ours[n]) for n in ours):
            raise Refusal(
                f"{self.file} had other videos: give the --data and --alpha of partition.py"
            )

    def run(self) -> Checkpoint:
        finished = self.finished()
        state = "already trained" if finished else self.why()
        print(f"\n{self.folder.name}, seed {self.recipe.seed}: {state}")
        if not finished:
            storage.write(self.folder / "origin.json", json.dumps(self.origin, indent=1))
            self.fit()
        checkpoint = models.read_checkpoint(self.file)
        saved = checkpoint.model(self.settings.policy)
        if saved.rules:
            print(quality.describe(checkpoint, saved.rules, saved.policy))
        if not (self.federated and self.settings.options.trained):
            storage.write(self.folder / "model.safetensors", saved.pack())
        return checkpoint

    def why(self) -> str:
        """Why the nearest earlier model of this name does not serve."""
        earlier = sorted(self.folder.parent.glob(f"{self.name}-*"))
        if self.folder in earlier:
            return "training goes on"
        if not earlier:
            return "training"
        changes = {folder: self.changes_from(folder) for folder in earlier}
        nearest = min(changes, key=lambda folder: len(changes[folder]) or math.inf)
        if not changes[nearest]:
            return (
                f"training again: {nearest.name} stays, but it is not known which code trained it"
            )
        return f"training again: {nearest.name} stays, but it had {'; '.join(changes[nearest])}"

    def changes_from(self, folder: Path) -> list[str]:
        """Empty if that is not known."""
        try:
            theirs = json.loads((folder / "origin.json").read_bytes())
            changes = differences(models.from_notes(Recipe, theirs["recipe"], folder), self.recipe)
        except (OSError, ValueError, Refusal):
            return []
        if theirs["data"] != self.origin["data"]:
            changes.append("other videos")
        if theirs["precision"] != self.origin["precision"]:
            changes.append(f"--precision {theirs['precision']}")
        for file, code in self.origin["code"].items():
            if theirs["code"].get(file) != code:
                changes.append(f"another {file}")
        return changes

    def fit(self) -> None:
        recipe, policy, options = self.settings
        if self.federated:
            deal.write_sites(self.videos, recipe.classes, self.folder)
        if self.federated and not options.in_process:
            launch.federate(
                Settings(recipe, policy, replace(options, out=self.folder)), self.sites().declared
            )
            return
        if self.file.exists():
            checkpoint = models.read_checkpoint(self.file)
            print(f"resuming after round {len(checkpoint.history)} of {recipe.rounds}")
        else:
            checkpoint = Checkpoint(
                weights_of(new_model(recipe, self.hardware, self.network)), recipe
            )
        checkpoint = replace(checkpoint, policy=policy)
        if self.federated:
            federation.train(checkpoint, self.sites(), self.file)
        else:
            self.fit_centralized(checkpoint)

    def pooled(self, weights: Weights | None = None) -> train.Trainer:
        """The sites' training videos together. Their validation videos stay aside."""
        model = new_model(self.recipe, self.hardware, self.network)
        if weights:
            model.load_state_dict(weights)
        videos = [video for site in self.sites().sites for video in site.training]
        return train.Trainer(model, videos, self.recipe, self.hardware)

    def fit_centralized(self, checkpoint: Checkpoint) -> None:
        pooled = self.pooled(checkpoint.weights)
        adam = train.new_optimizer(pooled.model)
        load_optimizer(adam, checkpoint.optimizer)
        with federation.Progress(checkpoint, self.file) as progress:
            for loss in train.centralized(pooled, adam, checkpoint.rounds_left):
                weights = weights_of(pooled.model)
                progress.add(
                    RoundRecord(loss, []), weights=weights, optimizer=optimizer_state(adam)
                )
        federation.finish(progress.checkpoint, self.sites(), self.file)


def optimizer_state(adam: Adam) -> Weights:
    """Adam's moments and step counts, named "<parameter's number>/<what>"."""
    tensors = {}
    for number, state in adam.state_dict()["state"].items():
        for what, tensor in state.items():
            tensors[f"{number}/{what}"] = tensor.to("cpu", copy=True)
    return tensors


def load_optimizer(adam: Adam, tensors: Weights) -> None:
    saved = adam.state_dict()
    for name, tensor in tensors.items():
        number, what = name.split("/")
        parameter = adam.param_groups[0]["params"][int(number)]
        if tensor.shape == parameter.shape:  # fused Adam needs the parameter's own memory layout
            tensor = parameter.detach().clone().copy_(tensor)
        saved["state"].setdefault(int(number), {})[what] = tensor
    adam.load_state_dict(saved)


def print_estimate(trainings: list[Training], test: list[Video]) -> None:
    """Time a few real steps, and scale up. Scoring a clip costs about a third of training on one."""
    todo = [training for training in trainings if not training.finished()]
    if not todo:
        return
    pooled = todo[0].pooled()
    recipe, device = pooled.recipe, pooled.hardware.device
    one_step = replace(
        pooled, videos=pooled.videos[: recipe.batch], recipe=replace(recipe, epochs=1)
    )
    adam = train.new_optimizer(pooled.model)
    times = []
    for _ in range(3):
        started = time.monotonic()
        one_step.local_epochs(0, adam, [1] * len(recipe.outputs))
        times.append(time.monotonic() - started)
    trained = recipe.rounds * recipe.epochs * len(pooled.videos)
    scored = sum(len(video.frames()) / clips.hop(recipe) + 1 for video in test)
    steps = len(todo) * (trained + scored / 3) / len(one_step.videos)
    total = timedelta(seconds=round(steps * min(times)))
    print(
        f"a step takes {min(times):.2f} s on {device}: about {total} for {len(todo)} trainings, the VLM aside"
    )
