"""Asks Qwen3-VL or SmolVLM2 a multiple-choice question, and reads the probability of each letter.

The models' inputs are built here, and not by the processor classes in transformers. Those classes need
torchvision, and they drop frames by default.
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

QWEN_TOKENS = 128, 768  # the fewest and most tokens for a pair of frames, as in qwen-vl-utils


def qwen_input(
    images: list[Image.Image], seconds: list[float], config: Any
) -> tuple[str, dict[str, Tensor]]:
    """The prompt text and the tensors that show these frames to Qwen.

    Qwen takes frames in pairs, each preceded by its time. A square of 2 x 2 patches becomes one token.
    """
    if len(images) % 2:
        images, seconds = [*images, images[-1]], [*seconds, seconds[-1]]
    patch, merge = config.vision_config.patch_size, config.vision_config.spatial_merge_size
    token_side = patch * merge  # in pixels
    min_pixels, max_pixels = (2 * tokens * token_side**2 for tokens in QWEN_TOKENS)  # of a pair
    size = smart_resize(
        num_frames=2,
        height=images[0].height,
        width=images[0].width,
        temporal_factor=2,
        factor=token_side,
        min_pixels=min_pixels,
        max_pixels=max_pixels,
    )
    frames = [torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].float() for image in images]
    video = torch.cat(
        [F.interpolate(frame, size, mode="bicubic", antialias=True) for frame in frames]
    )
    video = video.round().clamp(0, 255) / 127.5 - 1  # (frames, 3, height, width)

    pairs, rows, columns = len(images) // 2, size[0] // token_side, size[1] // token_side
    patches = video.reshape(pairs, 2, 3, rows, merge, patch, columns, merge, patch)
    # To (pairs, rows, columns, merge, merge, 3 colours, 2 frames, patch, patch).
    patches = patches.permute(0, 3, 6, 4, 7, 2, 1, 5, 8)
    patches = patches.flatten(5).flatten(0, 4)  # (patches, 3 * 2 * patch * patch)
    placeholders = f"<|vision_start|>{'<|video_pad|>' * rows * columns}<|vision_end|>"
    text = "".join(
        f"<{(a + b) / 2:.1f} seconds>{placeholders}"
        for a, b in zip(seconds[::2], seconds[1::2], strict=True)
    )
    grid = torch.tensor([[pairs, rows * merge, columns * merge]])
    return text, {"pixel_values_videos": patches, "video_grid_thw": grid}


def smol_input(
    images: list[Image.Image], seconds: list[float], config: Any, side: int
) -> tuple[str, dict[str, Tensor]]:
    """The prompt text and the tensors that show these frames to SmolVLM2.

    Each frame is resized to a single square, as in the model's training, and is preceded by its time.
    """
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
        # Close a reasoning model's <think> block, so that the next token is the answer.
        if prompt.rstrip().endswith("<think>"):
            prompt += "\n</think>\n\n"
        return self.tokenizer.encode(prompt, add_special_tokens=False)

    def encode(
        self, images: list[Image.Image], seconds: list[float], questions: list[str]
    ) -> tuple[dict, list]:
        """Build a prompt for each question, and split it after the last visual token.

        Return the model's inputs for the prefix that all prompts share, and the tokens of each suffix.
        """
        if self.is_qwen:
            text, shared = qwen_input(images, seconds, self.config)
            visual_token = self.config.video_token_id
        else:
            text, shared = smol_input(images, seconds, self.config, self.side)
            visual_token = self.config.image_token_id
        # Each prompt has the shape (1, tokens).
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

    def letter_probabilities(self, logits: Tensor, option_count: int) -> list[float]:
        """The probability of each option's letter. That of "A" is the sum for the tokens "A" and " A"."""
        forms = [form for letter in LETTERS[:option_count] for form in (letter, f" {letter}")]
        ids = [self.tokenizer.encode(form, add_special_tokens=False)[-1] for form in forms]
        return logits[ids].float().softmax(0).view(option_count, 2).sum(1).tolist()

    def ask(
        self, images: list[Image.Image], seconds: list[float], questions: list[Question]
    ) -> list[list[float]]:
        shared, suffixes = self.encode(images, seconds, [question.text for question in questions])
        # Run the frames through the model once. Each question continues from the cached keys and values.
        cache = self.network(**shared, use_cache=True, logits_to_keep=1).cache
        answers = []
        for tokens, question in zip(suffixes, questions, strict=True):
            output = self.network(input_ids=tokens, cache=cache, use_cache=True, logits_to_keep=1)
            cache.crop(-tokens.shape[1])  # remove this question from the cache
            answers.append(self.letter_probabilities(output.logits[0, -1], len(question.options)))
        return answers
