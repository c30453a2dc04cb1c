"""Trains one of the models that an experiment needs.

The model's folder is named after a hash of the settings, data and code, so a later run can reuse it.
"""

import math
import timeit
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path

import torch
from torch.optim import Adam

from .. import train
from ..config import Recipe, Refusal
from ..fedavg import Round
from ..model import Network, Weights, new_model, weights_of
from ..nodes import validation_summary
from ..nodes.federation import Federation, LocalSites
from ..nodes.site import Site, SiteData, split_videos
from ..partition import Video
from ..runtime import checkpoints, machine, provenance, storage
from ..runtime.checkpoints import CHECKPOINT_FILE, Checkpoint
from ..runtime.settings import Settings, require_same
from ..runtime.site_records import Declaration
from ..runtime.weights_file import MODEL_FILE, SavedModel
from . import assign_videos, launch


def training_code_hash(network: Network) -> str:
    """A hash of the network's layers, and of the code that trains it."""
    model = network(2)  # built only so that its layers can go into the hash
    # The user's script and the network's module may hold training code too.
    code = provenance.training_hash("__main__", type(model).__module__)
    return storage.fingerprint(str(model), code)


@dataclass(frozen=True)
class Training:
    name: str  # such as f-binary
    videos: list[list[Video]]  # by site. A centralized training pools them.
    is_federated: bool
    settings: Settings
    network: Network  # builds a model, given its number of classes
    code_hash: str  # from `training_code_hash`

    @property
    def recipe(self) -> Recipe:
        return self.settings.recipe

    @cached_property
    def sites(self) -> list[SiteData]:
        return [split_videos(videos, self.recipe) for videos in self.videos]

    @property
    def given_folder(self) -> Path | None:
        """The folder of this model, if the user trained it elsewhere and gave it with --trained."""
        trained = self.settings.options.trained
        return trained / self.recipe.task if trained and self.is_federated else None

    @cached_property
    def folder(self) -> Path:
        if self.given_folder:
            return self.given_folder
        options = self.settings.options
        origin = storage.fingerprint(  # all that the weights depend on
            asdict(self.recipe) | {"segment": None},  # --segment changes only the thresholds
            [site.declaration.data for site in self.sites],
            options.precision,
            self.code_hash,
        )
        return options.out / "models" / f"{self.name}-{origin[:12]}"

    def stored_checkpoint(self) -> Checkpoint | None:
        """Return the stored checkpoint if all its training rounds are done, or else None.

        Validation or a refit may remain to be done: `Checkpoint.finished` says whether they do.
        A checkpoint from --trained is refused unless it is finished, and was trained with this run's
        settings and videos.
        """
        file = self.folder / CHECKPOINT_FILE
        stored = checkpoints.read_checkpoint(file) if file.exists() else None
        # Apply this run's settings. A new --refit needs a refit, and a new --segment a new validation.
        stored = stored and stored.with_policy(self.settings.policy, self.recipe.segment)
        if not self.given_folder:
            return stored if stored and not stored.rounds_left else None
        if not stored or not stored.finished:
            raise Refusal(
                f"{file} is missing or unfinished, or was trained with another --refit or --segment:"
                " give --trained a matching model, or leave out the --systems that need it"
            )
        require_same(self.folder, asdict(stored.recipe), asdict(self.recipe))
        for number, site in enumerate(self.sites):
            old, new = stored.sites.get(number, Declaration([], "")), site.declaration
            # `data` is a hash of a site's videos. Other releases may decode footage differently, so
            # the stored hash is compared only if this release made it.
            has_other_counts = old.counts != new.counts
            if has_other_counts or (old.is_from_this_release and old.data != new.data):
                raise Refusal(
                    f"{file} was trained on other videos:"
                    " give the same --data and --alpha as you gave partition.py"
                )
        return stored

    def run(self) -> tuple[Checkpoint, SavedModel]:
        checkpoint = self.stored_checkpoint()
        state = "already trained" if checkpoint else "training"
        print(f"\n{self.folder.name}, seed {self.recipe.seed}: {state}")
        if not checkpoint or not checkpoint.finished:
            self.fit()
            checkpoint = checkpoints.read_checkpoint(self.folder / CHECKPOINT_FILE)
        saved = checkpoint.finished_model()
        validation_summary.print_summary(checkpoint, saved.rules)
        if not self.given_folder:
            storage.write(self.folder / MODEL_FILE, saved.pack())
        return checkpoint, saved

    def fit(self) -> None:
        recipe, policy, options = self.settings
        if self.is_federated:
            assign_videos.write_site_lists(self.videos, recipe.classes, self.folder)
        if self.is_federated and not options.in_process:
            machine.release_gpu_memory()  # the sites' processes need it
            settings = Settings(recipe, policy, replace(options, out=self.folder))
            return launch.federate(settings, [site.declaration for site in self.sites])
        hardware = machine.hardware(options)
        sites = [
            Site(number, videos, recipe, hardware, self.network)
            for number, videos in enumerate(self.videos)
        ]
        file = self.folder / CHECKPOINT_FILE
        model = new_model(recipe, hardware, self.network)
        start = checkpoints.resume(file, model, recipe, policy)
        federation = Federation(start, file, LocalSites(sites), model)
        if self.is_federated:
            return federation.train()
        # A centralized training uses the federation only to save its rounds, and to validate.
        federation.save_each(centralized_rounds(self.pooled_trainer(), federation, sites))
        federation.finish()

    def pooled_trainer(self) -> train.Trainer:
        """A trainer with a new model, and the training videos of all sites together."""
        hardware = machine.hardware(self.settings.options)
        videos = [video for site in self.sites for video in site.training]
        model = new_model(self.recipe, hardware, self.network)
        return train.Trainer(model, videos, self.recipe, hardware)


def centralized_rounds(
    pooled: train.Trainer, federation: Federation, sites: list[Site]
) -> Iterator[Round]:
    """Yield centralized training as rounds, so that it is saved and validated like federated training."""
    start = federation.checkpoint
    adam = train.new_optimizer(pooled.model)
    pooled.model.load_state_dict(start.weights)
    load_adam_state(adam, start.state)
    video_count = sum(len(site.data.validation) for site in sites)
    for loss in train.centralized(pooled, adam, start.rounds_left):
        # Like federated sites, validate the weights from before this round. The checkpoint still has them.
        for site in sites:
            site.global_model.load_state_dict(federation.checkpoint.weights)
        total = sum(site.validation_loss() for site in sites)
        federation.validation_loss = total / video_count if video_count else math.nan
        by_parameter = adam.state_dict()["state"]
        state = {
            f"{number}/{key}": tensor
            for number, tensors in by_parameter.items()
            for key, tensor in tensors.items()
        }
        yield Round(weights_of(pooled.model), sites=[], loss=loss, state=state)


def load_adam_state(adam: Adam, state: Weights) -> None:
    """Restore Adam's moments and step counts, which `state` has under names such as "0/exp_avg"."""
    state_dict = adam.state_dict()
    for name, tensor in state.items():
        number, key = name.split("/")
        parameter = adam.param_groups[0]["params"][int(number)]
        if key != "step":  # fused Adam needs each moment in its parameter's memory layout
            tensor = torch.empty_like(parameter).copy_(tensor)
        state_dict["state"].setdefault(int(number), {})[key] = tensor
    adam.load_state_dict(state_dict)


def print_estimate(trainings: list[Training], test: list[Video]) -> None:
    """Print how long the trainings will take, from the time of a few real steps."""
    pooled, recipe = trainings[0].pooled_trainer(), trainings[0].recipe
    batch = pooled.videos[: recipe.batch]
    one_step = replace(pooled, videos=batch, recipe=replace(recipe, epochs=1))
    adam = train.new_optimizer(pooled.model)
    counts = [1 for _ in recipe.outputs.names]
    step = min(timeit.repeat(lambda: one_step.local_epochs(0, adam, counts), number=1, repeat=3))
    clips_trained = recipe.rounds * recipe.epochs * len(pooled.videos)
    clips_scored = sum(len(video.frames()) / recipe.hop + 1 for video in test)
    # Scoring a clip takes about a third as long as training on one.
    seconds = step / len(batch) * len(trainings) * (clips_trained + clips_scored / 3)
    print(
        f"a step takes {step:.2f} s, so training will take"
        f" about {timedelta(seconds=round(seconds))}, not counting the VLM"
    )
