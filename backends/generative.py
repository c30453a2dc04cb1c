"""Qwen3-VL or SmolVLM2 as the second stage: the next-token probability of each option's letter.

Their own processors need torchvision, and drop frames by default, so the inputs are built here.
"""

from string import ascii_uppercase as LETTERS
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

from ..vlm import Question

QWEN_TOKENS = 128, 768  # the least and most for a pair of frames, as in qwen-vl-utils


def qwen_input(
    images: list[Image.Image], seconds: list[float], config: Any
) -> tuple[str, dict[str, Tensor]]:
    """Qwen takes frames in pairs, each pair after its time. Each 2 x 2 patches become one token."""
    if len(images) % 2:
        images, seconds = [*images, images[-1]], [*seconds, seconds[-1]]
    patch, merge = config.vision_config.patch_size, config.vision_config.spatial_merge_size
    token = patch * merge  # pixels a side
    least, most = (2 * tokens * token**2 for tokens in QWEN_TOKENS)  # pixels of a pair
    size = smart_resize(2, images[0].height, images[0].width, 2, token, least, most)
    frames = [torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].float() for image in images]
    video = torch.cat(
        [F.interpolate(frame, size, mode="bicubic", antialias=True) for frame in frames]
    )
    video = video.round().clamp(0, 255) / 127.5 - 1  # (frames, 3, height, width)

    pairs, rows, columns = len(images) // 2, size[0] // token, size[1] // token
    patches = video.reshape(pairs, 2, 3, rows, merge, patch, columns, merge, patch)
    # (pairs, rows, columns, 2, 2, 3, 2, patch, patch)
    patches = patches.permute(0, 3, 6, 4, 7, 2, 1, 5, 8)
    patches = patches.flatten(5).flatten(0, 4)  # (patches, 3 * 2 * patch * patch)
    pair = f"<|vision_start|>{'<|video_pad|>' * rows * columns}<|vision_end|>"
    text = "".join(
        f"<{(a + b) / 2:.1f} seconds>{pair}"
        for a, b in zip(seconds[::2], seconds[1::2], strict=True)
    )
    grid = torch.tensor([[pairs, rows * merge, columns * merge]])
    return text, {"pixel_values_videos": patches, "video_grid_thw": grid}


def smol_input(
    images: list[Image.Image], seconds: list[float], config: Any, side: int
) -> tuple[str, dict[str, Tensor]]:
    """One untiled image for each frame, after its time. This model is trained on squares."""
    squares = np.array([image.resize((side, side)) for image in images])
    pixels = torch.from_numpy(squares).permute(0, 3, 1, 2) / 127.5 - 1  # (frames, 3, side, side)
    tokens = (side // (config.vision_config.patch_size * config.scale_factor)) ** 2
    image = f"<fake_token_around_image><global-img>{'<image>' * tokens}<fake_token_around_image>"
    text = "".join(f"Frame at {time:.1f} seconds:{image}\n" for time in seconds)
    return text, {"pixel_values": pixels[None]}


class Generative:
    def __init__(self, network: Any, tokenizer: Any, side: int) -> None:
        self.network, self.tokenizer, self.side = network, tokenizer, side
        self.config = network.config
        self.is_qwen = self.config.model_type.startswith("qwen3_vl")

    def tokens(self, text: str) -> list[int]:
        chat = [{"role": "user", "content": [{"type": "text", "text": text}]}]
        prompt = self.tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=False
        )
        # The next token must be the answer, not a first thought.
        if prompt.rstrip().endswith("<think>"):
            prompt += "\n</think>\n\n"
        return self.tokenizer.encode(prompt, add_special_tokens=False)

    def encode(
        self, images: list[Image.Image], seconds: list[float], questions: list[str]
    ) -> tuple[dict, list]:
        """The input up to the last visual token, which all questions share, and each one's own tokens."""
        if self.is_qwen:
            text, shared = qwen_input(images, seconds, self.config)
            visual_token = self.config.video_token_id
        else:
            text, shared = smol_input(images, seconds, self.config, self.side)
            visual_token = self.config.image_token_id
        # Each (1, tokens).
        prompts = [torch.tensor([self.tokens(text + question)]) for question in questions]
        is_visual = prompts[0] == visual_token
        end = int(is_visual.nonzero()[-1, 1]) + 1
        shared["input_ids"] = prompts[0][:, :end]
        if self.is_qwen:
            shared["mm_token_type_ids"] = 2 * is_visual[:, :end].int()  # 2 marks video
        for name, tensor in shared.items():
            dtype = self.network.dtype if tensor.is_floating_point() else None
            shared[name] = tensor.to(self.network.device, dtype)
        return shared, [prompt[:, end:].to(self.network.device) for prompt in prompts]

    def letter_probabilities(self, logits: Tensor, options: int) -> list[float]:
        """Next-token probabilities among the first letters. Some models put a space before the letter."""
        forms = [form for letter in LETTERS[:options] for form in (letter, f" {letter}")]
        ids = [self.tokenizer.encode(form, add_special_tokens=False)[-1] for form in forms]
        return logits[ids].float().softmax(0).view(options, 2).sum(1).tolist()

    def ask(
        self, images: list[Image.Image], seconds: list[float], questions: list[Question]
    ) -> list[list[float]]:
        shared, suffixes = self.encode(images, seconds, [question.text for question in questions])
        # The frames are encoded once.
        cache = self.network(**shared, use_cache=True, logits_to_keep=1).cache
        answers = []
        for tokens, question in zip(suffixes, questions, strict=True):
            output = self.network(input_ids=tokens, cache=cache, use_cache=True, logits_to_keep=1)
            cache.crop(-tokens.shape[1])
            answers.append(self.letter_probabilities(output.logits[0, -1], len(question.options)))
        return answers
