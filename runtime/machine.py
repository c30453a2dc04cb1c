"""This machine: its device, its precision, its threads and its memory."""

import gc
import math
import os
import platform
from contextlib import suppress
from importlib import metadata

import torch

from ..beyond.precision import Hardware
from ..config import VERSION, Refusal
from . import processes
from .settings import Options


def hardware(options: Options) -> Hardware:
    torch.set_num_threads(options.threads or min(torch.get_num_threads(), processes.cores()))
    device = choose_device(options.device)
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
        # Make runs repeatable. cuDNN's benchmark mode picks kernels by timing, which varies between runs.
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.allow_tf32 = options.precision != "float32"
    else:
        features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
        has_bfloat16 = bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    return Hardware(device, bfloat16=has_bfloat16 and options.precision == "auto")


def choose_device(name: str) -> torch.device:
    gpus = [f"cuda:{n}" for n in range(torch.cuda.device_count())]
    available = ["cuda", *gpus] if gpus else []
    # --device auto takes the first device in `available`. Apple's GPU (mps) comes last, since torch does
    # not test 3D layers on it.
    available += ["cpu", "mps"] if torch.backends.mps.is_available() else ["cpu"]
    if name not in ("auto", *available):
        raise Refusal(f"--device {name} is not on this machine: choose from {', '.join(available)}")
    device = torch.device(available[0] if name == "auto" else name)
    if device.type == "cuda":
        try:
            # Only running a kernel shows whether the driver and this build of torch work.
            torch.ones(1, device=device).add(1).item()
        except (RuntimeError, AssertionError) as error:
            cause = str(error).strip().splitlines()[0]
            is_taken = "out of memory" in cause or "busy" in cause
            remedy = "free it" if is_taken else "install a torch for its driver and model"
            raise Refusal(f"cannot use the GPU ({cause}): {remedy}, or give --device cpu") from None
    return device


def release_gpu_memory() -> None:
    """Release the GPU memory of freed tensors. torch caches it, so other processes could not use it."""
    gc.collect()
    torch.cuda.empty_cache()


def describe(used: Hardware) -> dict[str, str | int]:
    """The device, precision, threads and library versions, which can change a result's last digits."""
    versions = {"fedgate": VERSION, "python": platform.python_version()}
    for package in ("torch", "numpy", "pillow", "av", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "device": str(used.device),
        "precision": used.precision,
        "threads": torch.get_num_threads(),
        **versions,
    }


def memory(device: torch.device) -> float:
    """The bytes that a model may take on this device."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device.index)[0]
    if not hasattr(os, "sysconf"):  # Windows
        return math.inf
    limits = processes.cgroup_limits("memory.max", "memory/memory.limit_in_bytes")  # v2 and v1
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(limit for (limit,) in limits)])
