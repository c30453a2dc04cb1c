"""One table of recordings. A whole one is never called damaged, and a hole is never passed over."""

import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
from helpers import write_video

from fedgate.footage.coverage import total_seconds
from fedgate.footage.listing import Source
from fedgate.footage.reader import Reader

RATE, SECONDS, PAUSE = 25, 12, 30
GRAIN = np.arange(64, dtype=np.uint8)  # so that a second of footage fills several sectors
# By name: the video codec, the audio codec, and the container's options.
CONTAINERS = {
    "a.mp4": ("libx264", "aac", {}),
    "fast.mp4": ("libx264", "aac", {"movflags": "faststart"}),
    "fragments.mp4": ("libx264", "aac", {"movflags": "frag_keyframe+empty_moov"}),
    "a.mov": ("mpeg4", "pcm_s16le", {"movflags": "faststart"}),
    "a.mkv": ("libx264", "pcm_s16le", {"reserve_index_space": "50000"}),
    "live.mkv": ("libx264", "aac", {"live": "1"}),
    "a.webm": ("libvpx", "libopus", {}),
    "a.avi": ("mpeg4", "pcm_s16le", {}),
    "h264.avi": ("libx264", "mp2", {}),
    "a.ts": ("libx264", "aac", {}),
    "a.mpg": ("mpeg2video", "mp2", {}),
    "a.wmv": ("wmv2", "wmav2", {}),
    "a.flv": ("libx264", "aac", {}),
    "a.h264": ("libx264", None, {}),
    "a.hevc": ("libx265", None, {}),
    "a.m2v": ("mpeg2video", None, {}),
    "a.mjpeg": ("mjpeg", None, {}),
    "a.gif": ("gif", None, {}),
}
FEATURES = {"B-frames", "sound", "pause", "constant rate", "trailer"}
# These state no length, so a file that is cut off looks like a shorter one.
NO_LENGTH = ("fragments.mp4", "live.mkv", "a.ts", "a.mpg")


def write_recording(path, features, rng):
    codec, sound_codec, options = CONTAINERS[path.name]
    is_raw = not sound_codec
    tuning = {"g": "25", "crf": "20", "preset": "ultrafast", "x265-params": "log-level=none"}
    if codec not in ("libx264", "libx265"):
        tuning["b"] = "200000"
    if "B-frames" in features and codec in ("libx264", "mpeg4", "mpeg2video"):
        tuning["bf"] = "2"
    if "constant rate" in features and codec in ("libx264", "mpeg4", "mpeg2video"):
        del tuning["crf"]
        tuning |= dict.fromkeys(["b", "minrate", "maxrate"], "600000")
        tuning |= {"bufsize": "300000", "nal-hrd": "cbr"}
        options = options | ({"muxrate": "1000000"} if path.suffix in (".ts", ".mpg") else {})
    scene = rng.integers(0, 256, (12, 16, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    with av.open(str(path), "w", options=options) as file:
        stream = file.add_stream(codec, RATE, tuning, width=64, height=48)
        stream.pix_fmt = {"mjpeg": "yuvj420p", "gif": "rgb8"}.get(codec, "yuv420p")
        stream.thread_count = 1
        sound = None
        if "sound" in features and sound_codec:
            sound = file.add_stream(sound_codec, 16000, layout="mono", bit_rate=32000)
        pause = RATE * PAUSE if "pause" in features and not is_raw else 0
        for n in range(RATE * SECONDS + pause):
            if not RATE * 2 <= n < RATE * 2 + pause:
                frame = av.VideoFrame.from_ndarray(
                    np.roll(scene, n, 1) ^ rng.choice(GRAIN, scene.shape)
                )
                frame.pts, frame.time_base = n, Fraction(1, RATE)
                file.mux(stream.encode(frame))
            if sound:  # silence, which goes on during the pause
                silence = av.AudioFrame.from_ndarray(np.zeros((1, 640), np.int16), "s16", "mono")
                silence.sample_rate, silence.pts = 16000, 640 * n
                file.mux(sound.encode(silence))
        file.mux(stream.encode() + (sound.encode() if sound else []))
    return path.read_bytes()


def trailer(suffix, size, rng):
    if suffix in (".mp4", ".mov"):
        return (8 + size).to_bytes(4) + b"free" + rng.bytes(size)
    if suffix == ".ts":
        return (b"\x47\x1f\xff\x10" + b"\xff" * 184) * (size // 188)
    return bytes(size)


def look(path, content):
    path.write_bytes(content)
    reader = Reader(Source(path), 3)
    seconds = sum(frame.repeats for frame in reader.frames()) / 3
    return seconds, reader.coverage


def features_of(name):
    """None, all, and two random halves, so that each feature is tried with and without others."""
    half = set(np.random.default_rng(zlib.crc32(name.encode())).permutation(sorted(FEATURES))[:2])
    return [set(), FEATURES, half, FEATURES - half]


TABLE = [(name, ", ".join(sorted(chosen))) for name in CONTAINERS for chosen in features_of(name)]


@pytest.mark.parametrize("name, features", TABLE)
def test_whole_cut_off_and_with_a_hole(tmp_path, name, features):
    path, rng = tmp_path / name, np.random.default_rng(zlib.crc32(f"{name}{features}".encode()))
    whole = write_recording(path, features, rng)
    end = trailer(path.suffix, len(whole), rng) if "trailer" in features else b""
    seconds, coverage = look(path, whole + end)
    assert (coverage.lost, coverage.error) == ([], "")
    assert seconds == pytest.approx(SECONDS, abs=0.7)

    with av.open(str(path)) as file:
        sizes = [(packet.pos, packet.size) for packet in file.demux(video=0) if packet.size]
    positions = [position for position, _ in sizes if position is not None]

    def place(share):
        """The start of the sector that holds the frame at this share of the footage."""
        return positions[int(share * len(positions))] // 512 * 512

    seconds, coverage = look(path, whole[: place(0.6)])
    assert seconds < 0.7 * SECONDS
    if name not in NO_LENGTH and CONTAINERS[name][1]:
        assert coverage.unusable_because()

    for first, share in [(rng.uniform(0.3, 0.5), 0.15), (rng.uniform(0.3, 0.5), 0.4), (0, 0.4)]:
        a, b = place(first), place(first + share)
        _, coverage = look(path, whole[:a] + bytes(b - a) + whole[b:] + end)
        assert coverage.error or total_seconds(coverage.lost) > 0.6 * share * SECONDS, first
        assert coverage.unusable_because() or share < 0.25


def test_jpegs_that_are_padded_with_zeros_are_whole(tmp_path):
    path, rng = tmp_path / "a.mjpeg", np.random.default_rng(0)
    write_recording(path, set(), rng)
    with av.open(str(path)) as file:
        padded = [bytes(packet).ljust(16384, b"\0") for packet in file.demux() if packet.size]
    seconds, coverage = look(path, b"".join(padded))
    assert (seconds, coverage.unseen) == (SECONDS, [])


def test_transport_streams_that_were_joined_have_a_pause_and_no_hole(tmp_path):
    first, second = (
        write_video(tmp_path / "a.ts", [start + n / 10 for n in range(53)], rate=10).read_bytes()
        for start in (10, 70)
    )
    _, coverage = look(tmp_path / "a.ts", first + second)
    assert len(coverage.gaps) == 1 and not coverage.lost


def test_a_header_that_asks_for_too_much_memory_is_damage(tmp_path):
    content = write_video(tmp_path / "a.mp4").read_bytes()
    at = content.index(b"stts") + 8  # its count of entries
    _, coverage = look(tmp_path / "a.mp4", content[:at] + b"\xff" * 64 + content[at + 64 :])
    assert "damaged" in coverage.error and not coverage.is_machine_fault
