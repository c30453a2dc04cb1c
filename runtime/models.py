"""The two stored forms of a model: a checkpoint during training, and the finished model.

Both are safetensors files, with their notes as JSON under the metadata key "fedgate".
"""

import hashlib
import json
import math
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import nn

from .. import routing
from ..beyond import conformal
from ..beyond.precision import Hardware
from ..config import VERSION, Policy, Recipe, Refusal
from ..model import BACKBONE, Network, Weights, new_model, weights_of
from ..routing import Rules
from . import storage
from .settings import build

CHECKPOINT, MODEL = "checkpoint.safetensors", "model.safetensors"
FORMAT = 2  # format 1 had no checksum, and is still read


class Declaration(NamedTuple):
    """What a site says of its data when it joins."""

    counts: list[int]  # training videos of each class
    data: str  # one hash over all its videos
    anomalies: list[str] | None = None  # a short hash of each validation anomaly

    @property
    def binds(self) -> bool:
        """Not if an earlier release stored it, which read and split footage a little differently."""
        return self.anomalies is not None


def total_counts(sites: dict[int, Declaration]) -> list[int]:
    return list(map(sum, zip(*(site.counts for site in sites.values()), strict=True)))


class Validated(NamedTuple):
    """All that the server learns of a validation video."""

    anomalous: bool
    mean: float  # log odds of the whole video
    highest: float  # log odds of its highest stretch
    site: int | None = None
    digest: str = ""  # of its frames, so that a copy at another site counts once


def calibrate(validation: list[Validated], policy: Policy) -> Rules:
    anomalous = np.array([video.anomalous for video in validation], bool)
    rules = routing.calibrate(np.array([video.mean for video in validation]), anomalous, policy)
    highest = np.array([video.highest for video in validation if video.anomalous])
    return replace(rules, conformal=conformal.threshold(highest, policy.max_miss))


def lack(rule: str, policy: Policy) -> Refusal:
    """Why a gate does not have this rule."""
    if rule == "sensitive":
        return Refusal(
            "the sensitive rule needs normal and anomalous validation videos:"
            " raise --validation, or give --temperature 1.2 --p-low 0.5 --h-low 0.69"
        )
    return Refusal(
        f"--max-miss {policy.max_miss} needs at least {conformal.anomalies_needed(policy.max_miss)}"
        " validation anomalies: train with more footage, raise --max-miss, or screen with --rule fixed"
    )


class RoundRecord(NamedTuple):
    loss: float
    sites: list[int]


@dataclass(frozen=True)
class SavedModel:
    """model.safetensors."""

    weights: Weights
    recipe: Recipe
    policy: Policy
    rules: Rules | None  # of a gate

    def pack(self) -> bytes:
        notes = {"recipe": asdict(self.recipe), "policy": asdict(self.policy)}
        if self.rules:
            notes["rules"] = asdict(self.rules)
        return pack(self.weights, notes)


@dataclass(frozen=True)
class Checkpoint:
    """checkpoint.safetensors: a training after its latest round."""

    weights: Weights
    recipe: Recipe
    policy: Policy
    sites: dict[int, Declaration] = field(default_factory=dict)
    history: list[RoundRecord] = field(default_factory=list)
    # At the start of each round, and after the last. NaN if it was not measured.
    validation_losses: list[float] = field(default_factory=list)
    validation: list[Validated] | None = None  # None until training is over
    validated_by: list[int] = field(default_factory=list)
    state: Weights = field(default_factory=dict)  # what else the next round needs
    refitted: Weights = field(default_factory=dict)  # the last layer, after --refit

    @property
    def refits(self) -> bool:
        return self.policy.refit and self.recipe.task == "multiclass"

    @property
    def finished(self) -> bool:
        return self.validation is not None and (bool(self.refitted) or not self.refits)

    @property
    def rounds_left(self) -> range:
        return range(len(self.history), self.recipe.rounds)

    def under(self, recipe: Recipe, policy: Policy) -> "Checkpoint":
        """With today's settings of screening. Another --segment needs the validation scores again."""
        validation = self.validation if recipe.segment == self.recipe.segment else None
        own = replace(self.recipe, segment=recipe.segment)
        return replace(self, recipe=own, policy=policy, validation=validation)

    def write(self, path: Path) -> None:
        notes = {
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
        storage.write(path, pack(self.weights | state | refitted, notes))

    def model(self) -> SavedModel:
        """A gate's thresholds are set here, so another policy needs no training."""
        is_gate = self.recipe.task == "binary"
        rules = calibrate(self.validation or [], self.policy) if is_gate else None
        weights = self.weights | self.refitted if self.refits else self.weights
        return SavedModel(weights, self.recipe, self.policy, rules)


def resume(file: Path, model: nn.Module, recipe: Recipe, policy: Policy) -> Checkpoint:
    """The checkpoint in this file, under today's policy, or else a new one."""
    if not file.exists():
        return Checkpoint(weights_of(model), recipe, policy)
    checkpoint = read_checkpoint(file)
    require_fit(checkpoint.weights, model)
    print(f"resuming after round {len(checkpoint.history)} of {recipe.rounds}")
    return checkpoint.under(recipe, policy)


def read_checkpoint(path: Path) -> Checkpoint:
    tensors, notes = unpack(path.read_bytes(), path)

    def under(prefix: str) -> Weights:
        return {
            name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)
        }

    rows = notes["validation"]
    return Checkpoint(
        weights={name: tensor for name, tensor in tensors.items() if "/" not in name},
        recipe=from_notes(Recipe, notes["recipe"], path),
        policy=from_notes(Policy, notes.get("policy") or {"descriptions": {}}, path),
        sites={
            int(site): Declaration(
                **entry | ({} if notes.get("release") == VERSION else {"anomalies": None})
            )
            for site, entry in notes.get("sites", {}).items()
        },
        history=[
            RoundRecord(entry.get("loss"), entry.get("sites", [])) for entry in notes["history"]
        ],
        validation_losses=[
            math.nan if loss is None else loss
            for loss in notes.get("validation_losses", [None] * len(notes["history"]))
        ],
        validation=None if rows is None else [Validated(*row) for row in rows],
        validated_by=notes.get("validated_by", []),
        state=under("optimizer/"),
        refitted=under("refitted/"),
    )


def stored_settings(folder: Path) -> dict[str, Any]:
    """Those of the training in this folder, if there is one. Its model has the latest policy."""
    if not (folder / CHECKPOINT).exists():
        return {}
    checkpoint = read_checkpoint(folder / CHECKPOINT)
    policy = checkpoint.policy
    with suppress(Refusal, OSError):  # if the model is missing or damaged, it is made anew
        policy = read_model(folder / MODEL).policy
    # A checkpoint of format 1 has no policy.
    return asdict(checkpoint.recipe) | (asdict(policy) if policy.descriptions else {})


def read_model(path: Path) -> SavedModel:
    return unpack_model(path.read_bytes(), path)


def unpack_model(packed: bytes, where: object) -> SavedModel:
    weights, notes = unpack(packed, where)
    if "history" in notes or "policy" not in notes:
        raise Refusal(
            f"{where} is no finished model: give the model.safetensors that training ends with"
        )
    recipe = from_notes(Recipe, notes["recipe"], where)
    policy = from_notes(Policy, notes["policy"], where)
    rules = from_notes(Rules, notes["rules"], where) if "rules" in notes else None
    return SavedModel(weights, recipe, policy, rules)


def unpack_gate(packed: bytes, where: object) -> tuple[SavedModel, Rules]:
    saved = unpack_model(packed, where)
    if saved.rules is None:
        raise Refusal(f"{where} is a multiclass model: give a gate, trained with --task binary")
    return saved, saved.rules


def from_notes(kind: Any, values: dict[str, Any], where: object) -> Any:
    """A missing setting gets its default. An unknown one might change the model's meaning."""
    unknown = values.keys() - {f.name for f in fields(kind)}
    if unknown:
        raise Refusal(
            f"{where} has the unknown setting {min(unknown)!r}: use the FedGate that made it"
        )
    return build(kind, values)


def restore(
    weights: Weights, recipe: Recipe, hardware: Hardware, network: Network = BACKBONE
) -> nn.Module:
    model = new_model(recipe, hardware, network)
    require_fit(weights, model)
    model.load_state_dict(weights)
    return model


def require_fit(weights: Weights, model: nn.Module) -> None:
    theirs = {name: tensor.shape for name, tensor in weights.items()}
    ours = {name: tensor.shape for name, tensor in model.state_dict().items()}
    if theirs != ours:
        kind = type(model).__name__
        raise Refusal(
            f"the weights are of another network than {kind}: use the model.py that made them"
        )


def gate_id(packed: bytes) -> str:
    return hashlib.sha256(packed).hexdigest()[:12]


def digest(tensors: Weights, notes: dict[str, Any]) -> str:
    hashed = hashlib.sha256(json.dumps(notes).encode())
    for name in sorted(tensors):
        hashed.update(name.encode())
        hashed.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def pack(weights: Weights, notes: dict[str, Any]) -> bytes:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in weights.items()}
    notes = json.loads(storage.as_json({"format": FORMAT} | notes))  # as they will be read
    return save(tensors, {"fedgate": json.dumps(notes | {"sha256": digest(tensors, notes)})})


def unpack(packed: bytes, where: object) -> tuple[Weights, dict[str, Any]]:
    def damaged(cause: object) -> Refusal:
        return Refusal(f"{where} is damaged ({cause}): restore or delete it")

    try:
        tensors = load(packed)
        header = json.loads(packed[8 : 8 + int.from_bytes(packed[:8], "little")])
        notes = json.loads(header.get("__metadata__", {}).get("fedgate", "{}"))
    except (SafetensorError, ValueError, KeyError) as error:
        raise damaged(error) from None
    found, checksum = notes.get("format"), notes.pop("sha256", None)
    if found not in (1, FORMAT):
        raise Refusal(
            f"{where} has format {found}, and this FedGate reads 1 and {FORMAT}: upgrade FedGate"
        )
    if found == FORMAT and checksum != digest(tensors, notes):
        raise damaged("its checksum is wrong")
    for name, tensor in tensors.items():
        if not torch.isfinite(tensor.sum()):
            raise damaged(f"{name} has NaN or infinity")
    return tensors, notes
