"""A VLM in this process, through transformers: finding it, seeing that it fits, and loading it whole."""

from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download

from ..beyond.precision import Hardware
from ..config import SMALL_VLM, Refusal
from ..vlm import Question, Stills
from . import machine
from .vlm_contrastive import SigLIP
from .vlm_generative import Generative

WAY_OUT = f"give --vlm a folder, an OpenAI-compatible URL, {SMALL_VLM}, or none"
SMALLER = {"Qwen/Qwen3-VL-4B-Instruct": 4.44e9, "Qwen/Qwen3-VL-2B-Instruct": 2.13e9}  # parameters


def fetch(name: str, *files: str) -> Path:
    """A model's folder. From the hub, only these files are downloaded."""
    return Path(
        name if Path(name).is_dir() else snapshot_download(name, allow_patterns=list(files))
    )


class LocalVLM:
    def __init__(self, name: str, side: int, hardware: Hardware) -> None:
        self.name, self.side, self.device = name, side, hardware.device
        self.loaded: SigLIP | Generative | None = None
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            self.config = transformers.AutoConfig.from_pretrained(fetch(name, "config.json"))
            self.contrastive = self.config.model_type == "siglip"
            # On a CPU, the generative models have only been run in float32.
            halved = hardware.bfloat16 and (self.contrastive or self.device.type != "cpu")
            self.dtype = torch.bfloat16 if halved or self.device.type == "mps" else torch.float32
            self.maker: Any = (
                transformers.AutoModel
                if self.contrastive
                else transformers.AutoModelForImageTextToText
            )
            self.check_fit()
            self.folder = fetch(name, "*.json", "*.txt", "*.jinja", "model*.safetensors")
        except Refusal:
            raise
        except Exception as error:  # the hub's client and transformers raise many kinds
            raise self.cannot_be_had(error) from None

    def __str__(self) -> str:
        return f"{self.name}, on {self.device} in {str(self.dtype).removeprefix('torch.')}"

    def cannot_be_had(self, error: object) -> Refusal:
        cause = " ".join(str(error).split())[:160] or type(error).__name__
        return Refusal(f"the VLM {self.name} cannot be had ({cause}): {WAY_OUT}")

    def check_fit(self) -> None:
        if self.config.model_type not in ("qwen3_vl", "qwen3_vl_moe", "smolvlm", "siglip"):
            raise Refusal(
                f"the VLM {self.name} is not Qwen3-VL, SmolVLM2 or fixed-size SigLIP: {WAY_OUT}"
            )
        if hasattr(self.config, "quantization_config"):  # only loading it will tell
            return
        with torch.device("meta"):
            parameters = self.maker.from_config(self.config).num_parameters()
        each = 1.15 * self.dtype.itemsize / 2**30  # GiB a parameter, with room to work
        free = machine.memory(self.device) / 2**30
        if parameters * each > free:
            cures = [f"try {name}, " for name in SMALLER if SMALLER[name] * each <= free][:1]
            cures += ["halve that with --precision auto if the GPU has bfloat16, "] * (
                self.dtype.itemsize > 2 and self.device.type == "cuda"
            )
            raise Refusal(
                f"the VLM {self} needs {parameters * each:.1f} GiB, and there are {free:.1f}:"
                f" {''.join(cures)}{WAY_OUT}"
            )

    def identity(self) -> str:
        files = [
            (file.name, file.stat().st_size, file.stat().st_mtime_ns)
            for file in self.folder.glob("[!.]*.*")
        ]
        return f"{self.name} {self.dtype} {self.side} {sorted(files)}"

    def load(self) -> SigLIP | Generative:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder)
            network, report = self.maker.from_pretrained(
                self.folder, dtype=self.dtype, use_safetensors=True, output_loading_info=True
            )
            network = network.to(self.device)
        except (MemoryError, torch.OutOfMemoryError):  # another try may find the memory free
            raise
        except Exception as error:  # such as a quantized model whose library is missing
            raise self.cannot_be_had(error) from None
        if report["missing_keys"]:  # transformers has filled those with random numbers
            raise self.cannot_be_had(
                f"its files lack weights, such as {min(report['missing_keys'])}"
            )
        if self.contrastive:
            return SigLIP(network, tokenizer)
        return Generative(network, tokenizer, self.side)

    def release(self) -> None:
        """Free the model's memory, until the next question."""
        self.loaded = None
        machine.release_gpu_memory()

    @torch.inference_mode()
    def ask(self, stills: Stills, questions: list[Question]) -> list[list[float]]:
        self.loaded = self.loaded or self.load()
        return self.loaded.ask(stills.images(), stills.seconds, questions)
