"""Handles footage that the gate cannot judge as it is: repeated, blank, dark or washed-out frames.

Brightness is in grey levels, from 0 to 255. A block is 4x4 pixels, so a frame has 16x16 blocks.
"""

from collections.abc import Iterator

import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view

from ..footage.reader import Frame

CODEC_NOISE = 6  # grey levels by which compression may change a block of a repeated frame
LONGEST_REPEAT = 10.0  # seconds. A frame that repeats for longer is treated as a still scene.
# A frame whose `detail` is below this many grey levels may be blank. A real scene has more detail, even
# at a tenth of its daylight brightness.
MIN_DETAIL = 0.7
# How many of the 256 blocks `detail` uses. The rest may show a clock, a camera's name, or "no signal".
BACKGROUND_BLOCKS = 217
MIN_MOVEMENT = 6.0  # grey levels. A block that changes by more shows movement.
LOW_CONTRAST = 90  # a clip with less contrast than this is also scored with its contrast boosted
NORMAL_CONTRAST = 135  # the contrast that such a clip is boosted to
MAX_GAIN = 16

BLOCK_MEANS = np.kron(np.eye(16), np.full(4, 0.25)).astype(np.float32)  # (16, 64)
Y, X = np.mgrid[-1:1:16j, -1:1:16j].reshape(2, 256)  # each block's position
# Light through a covered lens is a smooth glow, which is a sum of these terms.
GLOW_TERMS = np.column_stack([np.ones(256), X, Y, X * Y, X**2, Y**2])  # (256, 6)


def without_repeats(frames: Iterator[Frame]) -> Iterator[Frame]:
    """Merge each frame with its repeats. Many recorders repeat a slow camera's frames to fill 25 fps."""
    original = latest = next(frames, None)
    if original is None or latest is None:
        return
    for frame in frames:
        if not is_repeat(frame.pixels, original.pixels):
            original = frame
        elif frame.end - original.start <= LONGEST_REPEAT:
            latest = latest._replace(end=frame.end)
            continue
        yield latest
        latest = frame
    yield latest


def is_repeat(frame: ndarray, original: ndarray) -> bool:  # each (64, 64, 3) uint8
    """Whether the frames differ only by noise.

    The tolerance is lower for dark footage, since real movement changes its pixels only a little.
    """
    difference = np.moveaxis(frame - original.astype(np.float32), -1, 0)  # (3, 64, 64)
    # An encoder sharpens a repeated frame, which changes single pixels more than the means of blocks.
    change = abs(BLOCK_MEANS @ difference @ BLOCK_MEANS.T).max()
    return change <= CODEC_NOISE and change <= max(0.5, contrast(original[None]) / 20)


def detail(blocks: ndarray) -> float:  # (16, 16)
    """How much the background varies, once the smooth glow that fits it best is subtracted."""
    values = blocks.ravel()
    background = np.argsort(abs(values - np.median(values)))[:BACKGROUND_BLOCKS]
    coefficients = np.linalg.lstsq(GLOW_TERMS[background], values[background])[0]
    return float(np.std(values[background] - GLOW_TERMS[background] @ coefficients))


def blank_frames(clip: ndarray) -> ndarray:  # (T, 64, 64, 3) uint8 -> (T,) bool
    """Which frames are blank: without detail or movement, like a covered lens or a plain blue screen."""
    is_blank = np.zeros(len(clip), bool)
    red, green, blue = np.moveaxis(clip, -1, 0)
    brightness = np.maximum(np.maximum(red, green), blue).astype(np.float32)  # light of any colour
    blocks = BLOCK_MEANS @ brightness @ BLOCK_MEANS.T  # (T, 16, 16); averages sensor noise away
    # A frame with many edges is not blank. Most real frames have many, and skip the slow fit in `detail`.
    is_edge = abs(np.diff(blocks, 2)) > 4 * MIN_DETAIL
    for t in np.flatnonzero(is_edge.mean(axis=(1, 2)) < 0.4):
        is_blank[t] = detail(blocks[t]) < MIN_DETAIL
    # If something moves between two frames that look blank, as when someone passes a bare wall, then no
    # frame of the clip counts as blank. The top and bottom rows may show a clock, so they are skipped.
    for t in np.flatnonzero(is_blank[:-1] & is_blank[1:]):
        change = blocks[t + 1, 2:-2] - blocks[t, 2:-2]
        if abs(change - np.median(change)).max() > MIN_MOVEMENT:
            return np.zeros(len(clip), bool)
    return is_blank


def contrast(clip: ndarray) -> float:  # (T, 64, 64, colours)
    """The range of brightness, from the 5th to the 95th percentile so that a white clock does not count."""
    levels = np.sort(clip[:, ::4, ::4].reshape(-1, clip.shape[-1]), axis=0, kind="stable")
    return float(np.mean(levels[len(levels) * 19 // 20] - levels[len(levels) // 20]))


def boost_contrast(clip: ndarray) -> ndarray:  # (T, 64, 64, 3) uint8
    """Remove sensor noise, and raise the contrast towards NORMAL_CONTRAST.

    The result is grey, since a lamp may light only one colour.
    """
    grey = clip.mean(-1, np.float32, keepdims=True)  # (T, 64, 64, 1)
    background = grey.mean(0)
    variance = np.pad(grey.var(0)[..., 0], 1, mode="edge")  # of each pixel, over time
    variance = sliding_window_view(variance, (3, 3)).mean((2, 3))[..., None]  # (64, 64, 1)
    noise = np.quantile(variance, 0.25)  # in the calmest quarter of the frame, only noise varies
    # Scale each pixel's changes by the share of its variance that lies above 3 * `noise`. A pixel whose
    # variance is below that level becomes constant.
    movement = (grey - background) * np.clip(1 - 3 * noise / (variance + 1e-6), 0, 1)
    gain = NORMAL_CONTRAST / max(contrast(grey), NORMAL_CONTRAST / MAX_GAIN)
    boosted = 120 + gain * (background + movement - background.mean())
    return np.clip(boosted, 0, 255).round().astype(np.uint8).repeat(3, -1)
