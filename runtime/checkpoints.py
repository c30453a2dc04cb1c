"""checkpoint.safetensors holds the state of a training after its latest round, so that it can resume."""

import math
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from ..config import VERSION, Policy, Recipe, Refusal
from ..model import Weights, weights_of
from . import storage, weights_file
from .site_records import Declaration, ValidationScore, choose_rules

CHECKPOINT_FILE = "checkpoint.safetensors"


class RoundRecord(NamedTuple):
    loss: float
    sites: list[int]  # the sites that took part in the round


@dataclass(frozen=True)
class Checkpoint:
    weights: Weights
    recipe: Recipe
    policy: Policy
    sites: dict[int, Declaration] = field(default_factory=dict)
    history: list[RoundRecord] = field(default_factory=list)
    # One loss at the start of each round, and one after the last. NaN means that it was not measured.
    validation_losses: list[float] = field(default_factory=list)
    validation: list[ValidationScore] | None = None  # None until training is over
    validated_by: list[int] = field(default_factory=list)  # the sites that have sent their scores
    state: Weights = field(default_factory=dict)  # the optimizer's state, for the next round
    refitted: Weights = field(default_factory=dict)  # the last layer, after --refit

    @property
    def uses_refit(self) -> bool:
        return self.policy.refit and self.recipe.task == "multiclass"

    @property
    def finished(self) -> bool:
        return self.validation is not None and (bool(self.refitted) or not self.uses_refit)

    @property
    def rounds_left(self) -> range:
        return range(len(self.history), self.recipe.rounds)

    def with_policy(self, policy: Policy, segment: int) -> "Checkpoint":
        """A copy with this policy and --segment. A changed --segment discards the validation scores."""
        validation = self.validation if segment == self.recipe.segment else None
        recipe = replace(self.recipe, segment=segment)
        return replace(self, recipe=recipe, policy=policy, validation=validation)

    def finished_model(self) -> weights_file.SavedModel:
        """The model to save. A gate's thresholds are chosen only now, so a new policy needs no training."""
        is_gate = self.recipe.task == "binary"
        rules = choose_rules(self.validation or [], self.policy) if is_gate else None
        weights = (self.weights | self.refitted) if self.uses_refit else self.weights
        return weights_file.SavedModel(weights, self.recipe, self.policy, rules)

    def write(self, path: Path) -> None:
        metadata = {
            "recipe": asdict(self.recipe),
            "policy": asdict(self.policy),
            "release": VERSION,
            "sites": {site: self.sites[site]._asdict() for site in sorted(self.sites)},
            "history": [record._asdict() for record in self.history],
            "validation_losses": self.validation_losses,
            "validation": self.validation,
            "validated_by": self.validated_by,
        }
        state = {f"optimizer/{name}": tensor for name, tensor in self.state.items()}
        refitted = {f"refitted/{name}": tensor for name, tensor in self.refitted.items()}
        storage.write(path, weights_file.pack(self.weights | state | refitted, metadata))


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint of any release. Fields that an earlier release did not store are left empty."""
    tensors, metadata = weights_file.unpack(path.read_bytes(), path)

    def tensors_in(prefix: str) -> Weights:
        return {
            name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)
        }

    sites = {int(site): Declaration(**entry) for site, entry in metadata.get("sites", {}).items()}
    if metadata.get("release") != VERSION:  # see Declaration.is_from_this_release
        sites = {site: declaration._replace(anomalies=None) for site, declaration in sites.items()}
    history = [RoundRecord(row.get("loss"), row.get("sites", [])) for row in metadata["history"]]
    losses = metadata.get("validation_losses", [None] * len(history))
    scores = metadata["validation"]
    policy = metadata.get("policy") or {"descriptions": {}}
    return Checkpoint(
        weights={name: tensor for name, tensor in tensors.items() if "/" not in name},
        recipe=weights_file.from_metadata(Recipe, metadata["recipe"], path),
        policy=weights_file.from_metadata(Policy, policy, path),
        sites=sites,
        history=history,
        validation_losses=[math.nan if loss is None else loss for loss in losses],
        validation=None if scores is None else [ValidationScore(*row) for row in scores],
        validated_by=metadata.get("validated_by", []),
        state=tensors_in("optimizer/"),
        refitted=tensors_in("refitted/"),
    )


def resume(path: Path, model: nn.Module, recipe: Recipe, policy: Policy) -> Checkpoint:
    """Read the checkpoint, and give it this policy. If there is no file, start a new training."""
    if not path.exists():
        return Checkpoint(weights_of(model), recipe, policy)
    checkpoint = read_checkpoint(path)
    weights_file.require_same_network(checkpoint.weights, model)
    print(f"resuming after round {len(checkpoint.history)} of {recipe.rounds}")
    return checkpoint.with_policy(policy, recipe.segment)


def stored_settings(folder: Path) -> dict[str, Any]:
    """The settings of the training in this folder, if there is one."""
    if not (folder / CHECKPOINT_FILE).exists():
        return {}
    checkpoint = read_checkpoint(folder / CHECKPOINT_FILE)
    policy = checkpoint.policy
    # Prefer the finished model's policy, which is newer than the checkpoint's. If the model's file is
    # missing or damaged, ignore it: it will be written again from the checkpoint.
    with suppress(Refusal, OSError):
        policy = weights_file.read_model(folder / weights_file.MODEL_FILE).policy
    # A checkpoint in file format 1 has no policy. `read_checkpoint` then gives it a placeholder with
    # empty `descriptions`, which must not count as stored settings.
    return asdict(checkpoint.recipe) | (asdict(policy) if policy.descriptions else {})
