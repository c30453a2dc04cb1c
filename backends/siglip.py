"""SigLIP 2 as the second stage: each class's description is matched against the frames."""

from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from ..vlm import CAPTION, Question


class SigLIP:
    def __init__(self, network: Any, tokenizer: Any) -> None:
        self.network, self.tokenizer = network, tokenizer
        self.text_vector = cache(self.encode_text)

    def encode_text(self, caption: str) -> Tensor:  # (D,)
        # Pad the text to the full length, as in SigLIP's training.
        length = self.network.config.text_config.max_position_embeddings
        tokens = self.tokenizer(
            caption.lower(), padding="max_length", max_length=length, truncation=True
        )
        ids = torch.tensor([tokens["input_ids"]], device=self.network.device)
        return F.normalize(self.network.text_model(ids).pooler_output.float())[0]

    def encode_frames(self, images: list[Image.Image]) -> Tensor:  # (D,)
        side = self.network.config.vision_config.image_size
        squares = np.array(
            [image.resize((side, side), Image.Resampling.BILINEAR) for image in images]
        )
        # (frames, 3, side, side)
        pixels = torch.from_numpy(squares).permute(0, 3, 1, 2) / 127.5 - 1
        vectors = self.network.vision_model(
            pixels.to(self.network.device, self.network.dtype)
        ).pooler_output
        return F.normalize(vectors.float()).mean(0)

    def ask(
        self, images: list[Image.Image], seconds: list[float], questions: list[Question]
    ) -> list[list[float]]:
        video_vector = self.encode_frames(images)
        answers = []
        for question in questions:
            captions = [CAPTION.format(description=words) for words in question.options.values()]
            cosines = torch.stack([self.text_vector(text) for text in captions]) @ video_vector
            answers.append((self.network.logit_scale.float().exp() * cosines).softmax(0).tolist())
        return answers
