"""Footage of a red lamp, and a gate whose weights are set by hand to flag what is bright red."""

import io
import json
import zlib

import numpy as np
import torch
from helpers import tiny, write_video
from PIL import Image

from fedgate.beyond.precision import CPU
from fedgate.model import new_model
from fedgate.runtime.checkpoints import Checkpoint, RoundRecord
from fedgate.runtime.settings import Options
from fedgate.runtime.site_records import ValidationScore
from fedgate.screening import run as screen


def scene(seed=0):
    """Of ordinary contrast, and with a red that the gate takes for calm."""
    blocks = np.random.default_rng(seed).integers(0, [16, 256, 256], (6, 8, 3), np.uint8)
    return blocks.repeat(8, 0).repeat(8, 1)


def lamp(path, lit=(), seconds=2, covered=(), codec="mpeg4", seed=None, rate=3):
    """Each file, and each time that its red lamp is lit, has a scene of its own."""
    seed = zlib.crc32(path.name.encode()) if seed is None else seed

    def draw(second):
        if any(a <= second < b for a, b in covered):
            return 0 * scene()
        on = [n for n, (a, b) in enumerate(lit, 1) if a <= second < b]
        return scene([seed, *on]) + np.uint8([230 if on else 80, 0, 0])

    return write_video(path, [n / rate for n in range(rate * seconds)], codec, rate, draw)


def write_lamp_gate(folder, **changes):
    """A server's folder after training. Its windows last 2.3 seconds, and begin every 2.7."""
    recipe, policy, _ = tiny(**changes)
    weights = {
        name: torch.zeros_like(tensor)
        for name, tensor in new_model(recipe, CPU).state_dict().items()
    }
    for n in range(5):
        weights[f"blocks.{n}.conv.weight"][0, 0, 1, 1, 1] = 1
        weights[f"blocks.{n}.norm.weight"][:] = weights[f"blocks.{n}.norm.running_var"][:] = 1
    weights["head.0.weight"][0, 0] = 1
    weights["head.3.weight"][0, 0] = 10
    weights["head.3.bias"][1] = 1
    validation = [ValidationScore(True, 0.5, 0.5)] * 3 + [ValidationScore(False, -1, -1)] * 3
    history = [RoundRecord(0.1, [0])] * 3
    done = Checkpoint(
        weights,
        recipe,
        policy,
        history=history,
        validation=validation,
        validated_by=[0, 1, 2],
    )
    done.write(folder / "checkpoint.safetensors")
    (folder / "model.safetensors").write_bytes(done.finished_model().pack())
    return folder


def lines(out):
    return [json.loads(line) for line in (out / "decisions.jsonl").read_text().splitlines()]


def states(out):
    return {line["video"].rsplit("/", 1)[1]: line for line in lines(out)}


def verdicts(out):
    return sorted(
        (x["video"].rsplit("/", 1)[1], x["status"]) for x in lines(out) if x["status"] != "pending"
    )


def brightness(request):
    return [np.array(Image.open(io.BytesIO(jpeg)))[..., 0].mean() for jpeg in request.jpegs]


def offline(hub, out, *paths, fps=None, **more):
    screen.run(
        list(paths), Options(model=hub / "model.safetensors", out=out, device="cpu", **more), fps
    )
