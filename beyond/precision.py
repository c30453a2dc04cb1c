"""Where a model runs, and in which arithmetic. Weights, updates and the optimizer are always float32."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from . import speed


def needs_float32(operation: Callable, x: Tensor) -> bool:
    if operation in (F.linear, Tensor.mean):  # cheap in float32, and the logits stay precise
        return True
    # On a CPU, torch 2.13 gets conv3d's gradient wrong in bfloat16 if the input has exactly 2 frames.
    return operation is F.conv3d and x.is_cpu and x.shape[2] == 2 and torch.is_grad_enabled()


class Float32Ops(TorchFunctionMode):
    """Intercepts every torch operation, and turns autocast off for those that need float32."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        if args and needs_float32(func, args[0]):
            x, *rest = args
            with torch.autocast(x.device.type, enabled=False):
                return func(x.float(), *rest, **kwargs or {})
        return func(*args, **kwargs or {})


class Hardware(NamedTuple):
    device: torch.device
    bfloat16: bool = False

    def __str__(self) -> str:
        return f"{self.device} in {self.precision}"

    @property
    def precision(self) -> str:
        return "bfloat16" if self.bfloat16 else "float32"

    def prepare(self, model: nn.Module) -> nn.Module:
        """Move a new model to the device, in its fastest form."""
        speed.rearrange(model)
        return model.to(self.device)

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Run a forward pass in this precision.

        Unlike float16, bfloat16 has the range of float32, so training needs no loss scaling.
        """
        if not self.bfloat16:
            yield
            return
        with torch.autocast(self.device.type, torch.bfloat16), Float32Ops():
            yield


CPU = Hardware(torch.device("cpu"))
