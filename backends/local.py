"""A VLM in this process, through transformers: it is downloaded, checked for size, and loaded."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download

from ..beyond.precision import Hardware
from ..config import SMALL_VLM, Refusal
from ..runtime import machine, processes
from ..vlm import Question, Stills
from .generative import Generative
from .siglip import SigLIP

ALTERNATIVES = f"give --vlm a folder, an OpenAI-compatible URL, {SMALL_VLM}, or none"
MODEL_FILES = ("*.json", "*.txt", "*.jinja", "model*.safetensors")
# The models that we suggest if memory is short, and their numbers of parameters.
SMALLER = {"Qwen/Qwen3-VL-4B-Instruct": 4.44e9, "Qwen/Qwen3-VL-2B-Instruct": 2.13e9}


def fetch(name: str, *files: str) -> Path:
    """Return the model's folder. Unless `name` is a folder, download these files from Hugging Face."""
    return Path(
        name if Path(name).is_dir() else snapshot_download(name, allow_patterns=list(files))
    )


class LocalVLM:
    def __init__(self, name: str, side: int, hardware: Hardware) -> None:
        self.name, self.side, self.device = name, side, hardware.device
        self.loaded: SigLIP | Generative | None = None  # `ask` loads it when it is needed
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            self.config = transformers.AutoConfig.from_pretrained(fetch(name, "config.json"))
            self.is_siglip = self.config.model_type == "siglip"
            # On a CPU, the generative models use float32, since we have not tested them there in bfloat16.
            use_bfloat16 = hardware.bfloat16 and (self.is_siglip or self.device.type != "cpu")
            self.dtype = (
                torch.bfloat16 if use_bfloat16 or self.device.type == "mps" else torch.float32
            )
            self.model_class: Any = (
                transformers.AutoModel
                if self.is_siglip
                else transformers.AutoModelForImageTextToText
            )
            self.require_supported_and_small_enough()
            self.folder = fetch(name, *MODEL_FILES)
        except Refusal:
            raise
        except Exception as error:  # Hugging Face's client and transformers raise many kinds
            raise self.load_error(error) from None

    def __str__(self) -> str:
        return f"{self.name}, on {self.device} in {str(self.dtype).removeprefix('torch.')}"

    def load_error(self, error: object) -> Refusal:
        cause = " ".join(str(error).split())[:160] or type(error).__name__
        return Refusal(f"the VLM {self.name} cannot be loaded ({cause}): {ALTERNATIVES}")

    def require_supported_and_small_enough(self) -> None:
        if self.config.model_type not in ("qwen3_vl", "qwen3_vl_moe", "smolvlm", "siglip"):
            raise Refusal(
                f"the VLM {self.name} is not Qwen3-VL, SmolVLM2 or fixed-size SigLIP: {ALTERNATIVES}"
            )
        # A quantised model's size is known only once it is loaded, so it cannot be checked here.
        if hasattr(self.config, "quantization_config"):
            return
        with torch.device("meta"):
            parameters = self.model_class.from_config(self.config).num_parameters()
        gib_per_parameter = 1.15 * self.dtype.itemsize / 2**30  # 15% more, for activations
        needed = parameters * gib_per_parameter
        free = machine.memory(self.device) / 2**30
        if needed > free:
            fitting = [name for name in SMALLER if SMALLER[name] * gib_per_parameter <= free]
            advice = f"try {fitting[0]}, " if fitting else ""
            if self.dtype == torch.float32 and self.device.type == "cuda":
                advice += "halve its size with --precision auto if the GPU has bfloat16, "
            raise Refusal(
                f"the VLM {self} needs {needed:.1f} GiB, and {free:.1f} are free: {advice}{ALTERNATIVES}"
            )

    @cached_property
    def digest(self) -> str:
        """A hash of the model's files. A download changes their times, and fine-tuning keeps their sizes."""
        digests = []
        for path in sorted(path for pattern in MODEL_FILES for path in self.folder.glob(pattern)):
            with open(path, "rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        return " ".join(digests)

    def identity(self) -> str:
        return f"{self.dtype} {self.side} {self.digest}"

    def load(self) -> SigLIP | Generative:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder)
            network, report = self.model_class.from_pretrained(
                self.folder, dtype=self.dtype, use_safetensors=True, output_loading_info=True
            )
            network = network.to(self.device)
        except Exception as error:  # such as a quantized model whose library is missing
            # A Refusal would be reported as a fault in the set-up, but a lack of memory may be temporary.
            if processes.is_out_of_memory(error):
                raise
            raise self.load_error(error) from None
        if report["missing_keys"]:  # transformers has filled the missing weights at random
            raise self.load_error(f"its files lack weights, such as {min(report['missing_keys'])}")
        # Without its vocabulary's file, transformers makes a tokenizer that knows no words.
        if "video" not in tokenizer.decode(tokenizer.encode("video")):
            raise self.load_error("its tokenizer has no vocabulary, such as tokenizer.json")
        if self.is_siglip:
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
