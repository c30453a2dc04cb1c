"""Footage that the gate cannot judge as it is: blank, dark, washed out, or with repeated frames."""

from collections.abc import Iterator

import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view

from ..footage.reader import Shot

FLAT = 0.7  # grey levels of detail. A scene at a tenth of its daylight brightness has more.
MOST = 217  # of 256 blocks. The rest may hold a clock, a camera's name, or "no signal".
MOVES = 6.0  # grey levels of change in a block
DIM, ORDINARY = 90, 135  # grey levels of contrast: what is helped, and to how much
MOST_GAIN = 16
CODEC_NOISE = 6  # grey levels by which compression may change a repeated frame
LONGEST_REPEAT = 10.0  # seconds. A picture that stays for longer is taken for a still scene.

SHRINK = np.kron(np.eye(16), np.full(4, 0.25)).astype(np.float32)  # (16, 64): means of four
Y, X = np.mgrid[-1:1:16j, -1:1:16j].reshape(2, 256)
# The shapes of light through a cover.
GLOW = np.column_stack([np.ones(256), X, Y, X * Y, X**2, Y**2])


def without_repeats(shots: Iterator[Shot]) -> Iterator[Shot]:
    """Many recorders repeat a slow camera's frames to fill 25 fps. This joins them again."""
    original = latest = next(shots, None)
    if original is None or latest is None:
        return
    for shot in shots:
        if not is_repeat(shot.small, original.small):
            original = shot
        elif shot.end - original.start <= LONGEST_REPEAT:
            latest = latest._replace(end=shot.end)
            continue
        yield latest
        latest = shot
    yield latest


def is_repeat(frame: ndarray, original: ndarray) -> bool:  # each (64, 64, 3) uint8
    """In dark footage, real movement changes the pixels little, so less is put down to compression."""
    change = abs(frame - original.astype(np.int16)).max()
    return change <= CODEC_NOISE and change <= max(1, contrast(original[None]) / 10)


def detail(blocks: ndarray) -> float:  # (16, 16)
    """What is left of most of a picture, once a smooth glow is taken away."""
    values = blocks.ravel()
    usual = np.argsort(abs(values - np.median(values)))[:MOST]
    amounts = np.linalg.lstsq(GLOW[usual], values[usual])[0]
    return float(np.std(values[usual] - GLOW[usual] @ amounts))


def blank_frames(clip: ndarray) -> ndarray:  # (T, 64, 64, 3) uint8 -> (T,) bool
    """A covered lens, or a black, white or blue screen: no detail, and nothing moves."""
    blank = np.zeros(len(clip), bool)
    red, green, blue = np.moveaxis(clip, -1, 0)
    # A lamp may have any colour.
    light = np.maximum(np.maximum(red, green), blue).astype(np.float32)
    blocks = SHRINK @ light @ SHRINK.T  # (T, 16, 16), with the sensor's noise averaged away
    bent = abs(np.diff(blocks, 2)) > 4 * FLAT  # a quick test, which settles most real frames
    for t in np.flatnonzero(bent.mean(axis=(1, 2)) < 0.4):
        blank[t] = detail(blocks[t]) < FLAT
    # Someone may walk past a bare wall. The top and bottom rows are left to the clock.
    for t in np.flatnonzero(blank[:-1] & blank[1:]):
        change = blocks[t + 1, 2:-2] - blocks[t, 2:-2]
        if abs(change - np.median(change)).max() > MOVES:
            return np.zeros(len(clip), bool)
    return blank


def contrast(clip: ndarray) -> float:  # (T, 64, 64, colours)
    """By percentiles, so that a white clock in the corner does not hide the night."""
    levels = np.sort(clip[:, ::4, ::4].reshape(-1, clip.shape[-1]), axis=0, kind="stable")
    return float(np.mean(levels[len(levels) * 19 // 20] - levels[len(levels) // 20]))


def brightened(clip: ndarray) -> ndarray:  # (T, 64, 64, 3) uint8
    """In grey, since a lamp may light one colour only. A sensor's noise is not lifted with the rest."""
    grey = clip.mean(-1, np.float32, keepdims=True)  # (T, 64, 64, 1)
    scene = grey.mean(0)
    energy = np.pad(grey.var(0)[..., 0], 1, mode="edge")
    energy = sliding_window_view(energy, (3, 3)).mean((2, 3))[..., None]  # (64, 64, 1)
    noise = np.quantile(energy, 0.25)  # the calmest quarter of the picture has nothing else
    calmed = scene + (grey - scene) * np.clip(1 - 3 * noise / (energy + 1e-6), 0, 1)
    gain = ORDINARY / max(contrast(grey), ORDINARY / MOST_GAIN)
    return (
        np.clip(120 + gain * (calmed - scene.mean()), 0, 255).round().astype(np.uint8).repeat(3, -1)
    )
