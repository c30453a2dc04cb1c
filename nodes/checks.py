"""What the server checks before a site's answer may count. Each check raises a Refusal.

They guard against accidents. A dishonest site can still poison the model.
"""

import math

import torch
from safetensors import SafetensorError

from ..config import Recipe, Refusal
from ..model import Weights
from ..proto import fedgate_pb2 as pb
from ..proto import wire
from ..runtime.models import Declaration, Validated


def declaration(join: pb.Join, recipe: Recipe) -> Declaration:
    videos = sum(join.counts)
    if len(join.counts) != len(recipe.outputs) or not 1 <= videos <= wire.MAX_VIDEOS:
        raise Refusal(
            f"it declares {videos} training videos, and the limit is 1 to {wire.MAX_VIDEOS}"
        )
    anomalies = [digest[:16] for digest in join.anomalies]
    return Declaration(list(join.counts), join.data[:64], anomalies)


def tensors(reply: pb.Reply, like: Weights) -> Weights:
    """Finite ones, with the names, shapes and types of these."""
    try:
        found = wire.unpack(reply.tensors)
    except (SafetensorError, KeyError):  # KeyError: a type that torch lacks
        raise Refusal("tensors that cannot be read") from None
    if found.keys() != like.keys():
        raise Refusal(f"wrong names, such as {min(found.keys() ^ like.keys())[:80]!r}")
    for name, tensor in found.items():
        if (tensor.shape, tensor.dtype) != (like[name].shape, like[name].dtype):
            raise Refusal(f"the wrong shape or type for {name}")
        # One NaN or infinity spoils the sum, and the root of a negative variance is NaN.
        values = tensor.sqrt() if "running_var" in name else tensor
        if not torch.isfinite(values.sum() + reply.loss):
            raise Refusal(f"NaN or infinity in {name} or its loss, perhaps from too high an --lr")
    return found


def validation(site: int, reply: pb.Reply) -> list[Validated]:
    rows = [
        Validated(v.anomalous, v.mean, v.highest, site, v.digest[:16]) for v in reply.validation
    ]
    if not all(math.isfinite(row.mean + row.highest) for row in rows):
        raise Refusal("scores that are not finite")
    return rows
