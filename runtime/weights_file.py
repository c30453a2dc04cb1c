"""Weights on disk: a safetensors file, with JSON under the metadata key "fedgate".

This module reads and writes that format, and finished models. checkpoints.py stores unfinished trainings.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import nn

from ..beyond.precision import Hardware
from ..config import Policy, Recipe, Refusal
from ..model import BACKBONE, Network, Weights, new_model
from ..routing import Rules
from . import storage
from .settings import build

MODEL_FILE = "model.safetensors"
FORMAT = 2  # format 1 had no checksum, and is still read


@dataclass(frozen=True)
class SavedModel:
    """A finished model, with all that is needed to use it."""

    weights: Weights
    recipe: Recipe
    policy: Policy
    rules: Rules | None  # a gate's thresholds; None for a multiclass model

    def pack(self) -> bytes:
        metadata = {"recipe": asdict(self.recipe), "policy": asdict(self.policy)}
        if self.rules:
            metadata["rules"] = asdict(self.rules)
        return pack(self.weights, metadata)

    def restore(self, hardware: Hardware, network: Network = BACKBONE) -> nn.Module:
        model = new_model(self.recipe, hardware, network)
        require_same_network(self.weights, model)
        model.load_state_dict(self.weights)
        return model


def read_model(path: Path) -> SavedModel:
    return unpack_model(path.read_bytes(), path)


def unpack_model(packed: bytes, path: Path) -> SavedModel:
    weights, metadata = unpack(packed, path)
    if "history" in metadata or "policy" not in metadata:
        raise Refusal(f"{path} is a checkpoint: give the {MODEL_FILE} that training ends with")
    recipe = from_metadata(Recipe, metadata["recipe"], path)
    policy = from_metadata(Policy, metadata["policy"], path)
    rules = from_metadata(Rules, metadata["rules"], path) if "rules" in metadata else None
    return SavedModel(weights, recipe, policy, rules)


def unpack_gate(packed: bytes, path: Path) -> tuple[SavedModel, Rules]:
    saved = unpack_model(packed, path)
    if saved.rules is None:
        raise Refusal(f"{path} is a multiclass model: give a gate, trained with --task binary")
    return saved, saved.rules


def gate_id(packed: bytes) -> str:
    return hashlib.sha256(packed).hexdigest()[:12]


def from_metadata(kind: Any, values: dict[str, Any], origin: Path | str) -> Any:
    """Build the dataclass `kind`. A missing setting gets its default, and an unknown one is refused."""
    unknown = values.keys() - {field.name for field in fields(kind)}
    if unknown:
        raise Refusal(
            f"{origin} has the unknown setting {min(unknown)!r}: use the FedGate that made it"
        )
    return build(kind, values)


def require_same_network(weights: Weights, model: nn.Module) -> None:
    stored_shapes = {name: tensor.shape for name, tensor in weights.items()}
    model_shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    if stored_shapes != model_shapes:
        raise Refusal(
            f"the weights do not fit the network {type(model).__name__}:"
            " use the model.py that made them"
        )


def checksum(tensors: Weights, metadata: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(metadata).encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def pack(weights: Weights, metadata: dict[str, Any]) -> bytes:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in weights.items()}
    # JSON changes some values, such as NaN to null. Convert the metadata to JSON and back first, so that
    # `unpack` computes the same checksum.
    metadata = json.loads(storage.as_json({"format": FORMAT} | metadata))
    metadata["sha256"] = checksum(tensors, metadata)
    return save(tensors, {"fedgate": json.dumps(metadata)})


def unpack(packed: bytes, path: Path) -> tuple[Weights, dict[str, Any]]:
    def damaged(cause: object) -> Refusal:
        return Refusal(f"{path} is damaged ({cause}): restore or delete it")

    try:
        tensors = load(packed)
        # A safetensors file begins with 8 bytes that give the size of its JSON header.
        header_size = int.from_bytes(packed[:8], "little")
        header = json.loads(packed[8 : 8 + header_size])
        metadata = json.loads(header.get("__metadata__", {}).get("fedgate", "{}"))
    except (SafetensorError, ValueError, KeyError) as error:
        raise damaged(error) from None
    if not metadata:
        raise Refusal(f"{path} was not written by FedGate: give a model that FedGate has trained")
    version = metadata.get("format")
    if version not in (1, FORMAT):
        raise Refusal(
            f"{path} has format {version}, and this FedGate reads 1 and {FORMAT}: upgrade FedGate"
        )
    if version == FORMAT and metadata.pop("sha256", None) != checksum(tensors, metadata):
        raise damaged("its checksum is wrong")
    for name, tensor in tensors.items():
        if not torch.isfinite(tensor.sum()):
            raise damaged(f"{name} has NaN or infinity")
    return tensors, metadata
