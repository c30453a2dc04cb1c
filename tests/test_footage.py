import io
import os
import re
import sys
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest
from helpers import (
    ROOT,
    SHARED,
    draw_noise,
    needs_shared,
    picture,
    run_command,
    write_frames,
    write_video,
)
from PIL import Image

from fedgate.config import Refusal
from fedgate.experiment import answers
from fedgate.footage import cache, listing, reader, video
from fedgate.footage.coverage import total_seconds
from fedgate.footage.listing import Source

VARIABLE = [Fraction(n, 30) for n in range(90) if n % 10 in (0, 1, 7) or n > 80]
FORMS = {
    **{f"a.{suffix}": {} for suffix in ("mp4", "mkv", "avi", "mov", "ts")},
    "é & ü: 100%.MP4": {},
    "mpeg4.avi": {"codec": "mpeg4"},
    "h265.mp4": {"codec": "libx265"},
    "h265.ts": {"codec": "libx265"},
    "fragments.mp4": {"options": {"movflags": "frag_keyframe+empty_moov"}},
    "live.mkv": {"options": {"live": "1"}},
    "raw.h264": {},
    "raw.hevc": {"codec": "libx265"},
    "55 hours in.mkv": {
        "times": [200_000 + Fraction(n, 30) for n in range(90)],
        "draw": lambda s: picture(s % 1000),
    },
    "wraps.ts": {
        "times": [95_442 + Fraction(n, 30) for n in range(90)],
        "draw": lambda s: picture(max(s - 95_442, 0)),
    },
    "1080p.mp4": {"rate": 3, "draw": lambda s: picture(s, 1920, 1080)},
    "12fps.mp4": {"rate": 12},
    "60fps.mkv": {"rate": 60},
    "variable.mp4": {"times": VARIABLE},
    "variable.mkv": {"times": VARIABLE},
    "late start.ts": {
        "times": [1000 + Fraction(n, 30) for n in range(90)],
        "draw": lambda s: picture(s % 1000),
    },
    **{f"rotated{angle}.mp4": {"rotation": angle} for angle in (90, -90, 180)},
    **{f"sound.{suffix}": {"audio": 3} for suffix in ("mp4", "ts")},
    **{f"longer sound.{suffix}": {"audio": 5} for suffix in ("mp4", "mkv")},
}


def read(source, fps=3, source_fps=None):
    """Its frames as training gets them, and what was unseen."""
    video_reader = reader.Reader(replace(source, fps=source_fps), fps)
    small = np.array(
        [frame.pixels for frame in video_reader.frames() for _ in range(frame.repeats)]
    )
    if video_reader.coverage.unusable_because():
        raise Refusal(f"{source.path}: {video_reader.coverage.unusable_because()}")
    return small, video_reader.coverage.unseen


def frames(source, fps=3):
    return read(source, fps)[0]


def only_source(folder):
    (source,) = listing.list_folder(folder, [file.name for file in folder.iterdir()]).sources
    return source


def assert_shows(got, seconds):
    expected = np.array(
        [Image.fromarray(picture(s)).resize((64, 64), Image.Resampling.BILINEAR) for s in seconds]
    )
    assert got.shape == expected.shape
    assert abs(got - expected.astype(int)).mean() < 3
    # Within a frame or so.
    assert abs(got[:, 32, 10, 1] - expected[:, 32, 10, 1].astype(int)).max() <= 3


@pytest.mark.parametrize("name", FORMS)
def test_video_forms_give_the_same_frames(tmp_path, name):
    write_video(tmp_path / name, **FORMS[name])
    assert_shows(frames(only_source(tmp_path)), np.arange(9) / 3)


def test_slow_video_holds_its_frames(tmp_path):
    assert_shows(frames(Source(write_video(tmp_path / "a.mp4", rate=1))), np.arange(9) // 3)


@pytest.mark.parametrize("clock_restarts", [False, True])
def test_change_of_size_in_mid_file(tmp_path, clock_restarts):
    later = 0 if clock_restarts else 2
    first = write_video(
        tmp_path / "a.ts",
        [Fraction(n + 30, 30) for n in range(60)],
        draw=lambda s: picture(max(s - 1, 0)),
    )
    times = [later + Fraction(n + 30, 30) for n in range(30)]
    second = write_video(
        tmp_path / "b.ts", times, draw=lambda s: picture(max(s + 1 - later, 0), 320, 180)
    )
    first.write_bytes(first.read_bytes() + second.read_bytes())
    assert_shows(frames(Source(first)), np.arange(9) / 3)


@pytest.mark.parametrize("name", ["a.mp4", "fast.mp4", "a.mkv", "a.avi", "a.mov"])
@pytest.mark.parametrize("kept", [0, 0.45, 0.6])
def test_empty_or_cut_off_video_is_an_error(tmp_path, name, kept):
    rng, options = np.random.default_rng(0), {"movflags": "faststart"} if "fast" in name else None
    path = write_video(tmp_path / name, draw=draw_noise(rng), options=options)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(Refusal, match=name):
        frames(Source(path))


def test_a_hole_in_a_recording_is_unseen_and_the_rest_is_read(tmp_path):
    path = write_video(tmp_path / "a.ts", [n / 10 for n in range(150)], codec="mpeg4", rate=10)
    content = bytearray(path.read_bytes())
    fifth = len(content) // 188 // 5 * 188
    content[fifth : 2 * fifth] = bytes(fifth)
    path.write_bytes(content)
    got, ((start, end),) = read(Source(path))
    assert (start, end, len(got)) == pytest.approx((3, 6, 36), abs=1)
    content[fifth : 3 * fifth] = bytes(2 * fifth)
    path.write_bytes(content)
    with pytest.raises(Refusal, match="damaged"):
        read(Source(path))


def remux(source, target, change=lambda number, packet: packet):
    """Copies the video's packets through `change`, which may drop them."""
    with av.open(str(source)) as reading, av.open(str(target), "w") as writing:
        stream = writing.add_stream_from_template(reading.streams.video[0])
        for number, packet in enumerate(p for p in reading.demux(video=0) if p.size):
            if change(number, packet) is not None:
                packet.stream = stream
                writing.mux(packet)
    return target


def restamp(path, shift):
    """Moves the clock of a transport stream's frame n by shift(n) seconds, as no muxer would allow."""
    content = bytearray(path.read_bytes())
    for number, match in enumerate(re.finditer(b"\0\0\1\xe0", bytes(content))):
        at = match.start()
        for place in (at + 9, at + 14)[: 2 if content[at + 7] & 0x40 else 1]:
            bits = int.from_bytes(content[place : place + 5])
            ticks = (bits >> 33 & 7) << 30 | (bits >> 17 & 0x7FFF) << 15 | bits >> 1 & 0x7FFF
            ticks = (ticks + round(90_000 * shift(number))) % 2**33
            bits = (
                bits & 0xF1_0001_0001
                | (ticks >> 30) << 33
                | (ticks >> 15 & 0x7FFF) << 17
                | (ticks & 0x7FFF) << 1
            )
            content[place : place + 5] = bits.to_bytes(5)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    "shift, unseen",
    [
        (lambda n: 1000 - 600 * (n >= 45), []),
        (lambda n: 1000 - 30 * (n >= 45), []),
        (lambda n: 600 * (n >= 45), [(1.5, 601.5)]),
        (lambda n: 9800 * (n == 45), []),
        (lambda n: 9800 * (n in (45, 46, 47)), []),
        (lambda n: 100 - 50 * (n == 45), []),
    ],
)
def test_a_jump_in_a_clock_makes_no_frames(tmp_path, shift, unseen):
    got, lost = read(Source(restamp(write_video(tmp_path / "a.ts", codec="mpeg4"), shift)))
    assert_shows(got, np.arange(9) / 3)
    assert lost == unseen


def test_a_wrong_frame_count_in_the_header_does_no_harm(tmp_path):
    avi = write_video(tmp_path / "a.avi", codec="mpeg4")
    content = bytearray(avi.read_bytes())
    at = content.index(b"vids") + 32  # the count of frames
    content[at : at + 4] = (900).to_bytes(4, "little")
    avi.write_bytes(content)
    assert_shows(frames(Source(avi)), np.arange(9) / 3)


def test_a_rare_colour_tag_does_no_harm(tmp_path):
    avi = write_video(tmp_path / "a.avi", codec="mpeg4")
    frame = av.VideoFrame.from_ndarray(picture(0)).reformat(format="yuv420p")
    frame.colorspace = 10  # bt2020c
    assert (
        abs(
            np.asarray(video.image_converter(av.open(avi).streams.video[0])(frame))
            - picture(0).astype(int)
        ).mean()
        < 3
    )


def test_a_sound_track_that_begins_late_does_no_harm(tmp_path):
    rng = np.random.default_rng(0)  # noise makes the first part too long to be probed to its end
    silent = write_video(
        tmp_path / "b.ts",
        [n / 10 for n in range(300)],
        "mpeg4",
        10,
        draw_noise(rng, 160, 160),
    )
    sound = write_video(tmp_path / "c.ts", [n / 10 for n in range(30)], "mpeg4", 10, audio=3)
    silent.write_bytes(silent.read_bytes() + sound.read_bytes())
    assert len(frames(Source(silent))) == pytest.approx(99, abs=1)


@pytest.mark.parametrize("first_frames, doubted", [(1, False), (90, True)])
def test_the_main_track_is_read_and_a_second_camera_is_mentioned(tmp_path, first_frames, doubted):
    with av.open(str(tmp_path / "a.mkv"), "w") as file:
        streams = [
            file.add_stream("mpeg4", rate=30, width=160, height=120, options={"qmax": "2"})
            for _ in range(2)
        ]
        streams[1].disposition = av.stream.Disposition.default
        for stream, count in zip(streams, (first_frames, 90), strict=True):
            for n in range(count):
                frame = av.VideoFrame.from_ndarray(picture(n / 30 if stream is streams[1] else 0))
                frame.pts = n
                file.mux(stream.encode(frame))
            file.mux(stream.encode())
    video_reader = reader.Reader(Source(tmp_path / "a.mkv"), 3)
    assert_shows(np.array([frame.pixels for frame in video_reader.frames()]), np.arange(9) / 3)
    assert ("second video track" in video_reader.coverage.warning) == doubted


@pytest.mark.parametrize("suffix", ["mp4", "mov", "mkv", "avi", "ts", "flv", "asf", "h264"])
def test_any_damage_gives_about_the_right_frames_or_a_named_error(tmp_path, suffix):
    rng = np.random.default_rng(len(suffix) + ord(suffix[-1]))
    scene = rng.integers(0, 256, (48, 160, 3), np.uint8)
    codec = "mpeg4" if suffix in ("avi", "ts", "asf") else "libx264"
    options = {"movflags": "faststart"} if suffix == "mp4" else None
    times = [Fraction(n, 10) for n in range(100)]
    whole = write_video(
        tmp_path / f"whole.{suffix}",
        times,
        codec,
        10,
        lambda s: scene[:, int(10 * s) :][:, :48],
        options=options,
    )
    content, path = whole.read_bytes(), tmp_path / f"damaged.{suffix}"
    for trial in range(40):
        harm, at = ["cut", "pad", "drop", "zero", "restamp"][trial % 5], rng.integers(len(content))
        least, jump = 28, rng.choice([5, 600])
        if harm == "cut":
            path.write_bytes(content[:at])
            least = 1 if suffix in ("ts", "h264") else 21  # those declare no length
        elif harm == "pad":
            path.write_bytes(content + bytes(rng.integers(5000)))
        elif harm == "zero":
            path.write_bytes(content[:at] + bytes(200) + content[at + 200 :])
            least = 1 if suffix == "h264" else 21
        elif suffix == "h264":  # it has no packets or stamps to change
            continue
        elif harm == "drop":
            remux(whole, path, lambda n, packet: packet if n == 0 or rng.random() > 0.03 else None)
        else:

            def later(number, packet, jump=jump):
                ticks = int(jump / packet.time_base) * (number >= 50)
                packet.pts, packet.dts = (
                    None if t is None else t + ticks for t in (packet.pts, packet.dts)
                )
                return packet

            remux(whole, path, later)
        try:
            count = len(frames(Source(path)))
        except Refusal as refusal:
            assert harm in ("cut", "zero") and path.name in str(refusal), (harm, refusal)
        else:
            assert least <= count <= 33, (harm, at, len(content), count)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "flv", "asf"])
@pytest.mark.parametrize("zeroed", [(0.15, 0.85), (0.3, 1)])
def test_a_file_that_is_mostly_zeros_is_an_error(tmp_path, suffix, zeroed):
    rng, options = np.random.default_rng(0), {"movflags": "faststart"} if suffix == "mp4" else None
    times, codec = [Fraction(n, 10) for n in range(200)], "libx264" if suffix == "flv" else "mpeg4"
    path = write_video(
        tmp_path / f"a.{suffix}",
        times,
        codec,
        10,
        draw_noise(rng),
        options=options,
    )
    content = bytearray(path.read_bytes())
    start, end = (int(share * len(content)) for share in zeroed)
    content[start:end] = bytes(end - start)
    path.write_bytes(content)
    with pytest.raises(Refusal, match="truncated, damaged"):
        frames(Source(path))


def test_a_clock_that_stands_still_and_much_padding_lose_no_frames(tmp_path):
    path = restamp(write_video(tmp_path / "a.ts", codec="mpeg4"), lambda n: -max(n - 30, 0) / 30)
    path.write_bytes(path.read_bytes() + bytes(200_000))
    assert len(frames(Source(path))) == 9


def test_a_pipe_is_an_error_not_a_wait(tmp_path):
    os.mkfifo(tmp_path / "a.mp4")
    with pytest.raises(Refusal, match="not a regular file"):
        frames(Source(tmp_path / "a.mp4"))


@pytest.mark.parametrize(
    "files, recordings, passed_over",
    [
        (
            "17/00001-capture.jpg 17/00002-capture.jpg 17/snapshot.jpg 18/18-video.mp4",
            {"17": 2, "18-video": 0},
            1,
        ),
        (
            "10-00-05.mp4 10-00-05.mp4.thumb 10-00-06.jpg 10-00-07.jpg 10-00-08.jpg",
            {"10-00-05": 0},
            3,
        ),
        ("Yard_00_20240101100009.jpg Yard_00_20240101183004.jpg Yard_00_20240101190000.jpg", {}, 3),
        ("hiv00000.mp4 hiv00000.pic index00.bin", {"hiv00000": 0}, 2),
        ("yard.m3u8 yard0.ts yard1.ts", {"yard0": 0, "yard1": 0}, 0),
        (
            "yard.mp4 @eaDir/yard.mp4/SYNOPHOTO_FILM_M.mp4 #recycle/old.mp4 $RECYCLE.BIN/a.mp4",
            {"yard": 0},
            3,
        ),
        ("e/1700000000.666.png e/1700000001.000.png e/1700000001.333.png", {"e": 3}, 0),
        ("c01-00001.jpg c01-00002.jpg c02-00001.jpg c02-00002.jpg", {"c01": 2, "c02": 2}, 0),
        ("t/10-00-58.5.jpg t/10-00-59.5.jpg t/10-01-00.5.jpg", {"t": 3}, 0),
        ("f1.mp4 f2.mp4 f3.mp4 f1.jpg f2.jpg f3.jpg f1.gif", {"f1": 0, "f2": 0, "f3": 0}, 4),
        ("IMG_17.jpg IMG_342.jpg IMG_2290.jpg", {}, 3),
        ("a.mp4 b_0.png b_10.png b_20.png a_1.jpg", {"a": 0, "b": 3}, 1),
    ],
)
def test_a_recorders_folder_gives_its_recordings_once(tmp_path, files, recordings, passed_over):
    for name in files.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    found = list(listing.walk(tmp_path, pytest.fail))
    assert {
        source.name: len(source.images) for one in found for source in one.sources
    } == recordings
    assert sum(len(one.passed_over) for one in found) == passed_over


def test_a_recording_in_pieces_is_named_as_one(tmp_path):
    (tmp_path / "init.mp4").touch()
    (tmp_path / "1.m4s").touch()
    with pytest.raises(Refusal, match="m4s pieces"):
        frames(only_source(tmp_path))


@needs_shared
def test_the_recorders_files_give_their_expected_frames():
    folder = SHARED / "data/recorder"
    rows = [line.split("\t") for line in (folder / "expected.tsv").read_text().splitlines()]
    files = {name: right for name, _, right in rows if name.startswith("files/")}
    assert len(files) == 21
    for name, right in files.items():
        if right.startswith("an error"):
            with pytest.raises(Refusal, match="no video track"):
                frames(Source(folder / name))
        else:
            assert len(frames(Source(folder / name))) == int(right.split()[0]), name


def test_audio_only_file_is_an_error(tmp_path):
    with pytest.raises(Refusal, match="a.mp4.*no video track"):
        frames(Source(write_video(tmp_path / "a.mp4", times=[], audio=1)))


def test_a_playlist_is_not_followed(tmp_path):
    write_video(tmp_path / "other.mp4")
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(Refusal, match="a.mp4"):
        frames(Source(tmp_path / "a.mp4"))


def test_a_recording_over_48_hours_is_refused(tmp_path):
    with pytest.raises(Refusal, match="over 48 hours"):
        frames(Source(tmp_path / "long", tuple(f"{n}.png" for n in range(49 * 36))), 0.01)


def test_a_huge_frame_is_refused(tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "huge_0.png")
    with pytest.raises(Refusal, match="9000x9000"):
        frames(Source(tmp_path / "huge", ("huge_0.png",)))


def test_without_pyav_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "fedgate.footage.video")
    monkeypatch.delattr("fedgate.footage.video")
    write_frames(tmp_path / "v_{}.png")
    assert len(frames(only_source(tmp_path))) == 3
    with pytest.raises(Refusal, match=r"pip install '.\[video\]'"):  # and is not left out
        cache.decode(Source(tmp_path / "a.mp4"), 3, tmp_path / "a.u8")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the address space")
def test_a_lack_of_memory_is_never_taken_for_damage(tmp_path):
    large = picture(0, 3840, 2160)
    path = write_video(tmp_path / "4k.mp4", [n / 3 for n in range(8)], rate=3, draw=lambda _: large)
    program = """
import os, resource, sys, pathlib, fedgate
from fedgate.footage import listing, reader, timeline
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
for spare in [*range(10, 150, 10), 1000]:
    if not os.fork():
        resource.setrlimit(resource.RLIMIT_AS, [used + spare * 2**20] * 2)
        reading = reader.Reader(listing.Source(pathlib.Path(sys.argv[1])), 3)
        frames = sum(1 for _ in reading.frames())
        print("machine" if reading.coverage.is_machine_fault else frames, flush=True)
        os._exit(0)
    os.wait()
"""
    done = run_command(sys.executable, "-c", program, path, cwd=ROOT)
    assert set(done.stdout.split()) == {"machine", "8"}, done.stderr


@pytest.mark.parametrize(
    "pattern, mode",
    [("v_{}.png", mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "I;16")]
    + [
        ("v_{:05}.JPG", "RGB"),
        ("{}.jpeg", "L"),
        ("caméra 1-{}.PNG", "RGB"),
        ("frame{}.jpg", "CMYK"),
    ],
)
def test_frame_forms_give_the_same_frames(tmp_path, pattern, mode):
    for n in range(0, 120, 10):
        image = (
            Image.new("L", (80, 60), n).convert(mode)
            if mode != "I;16"
            else Image.new(mode, (80, 60), n * 257)
        )
        image.save(tmp_path / pattern.format(n))
    assert frames(only_source(tmp_path)).mean((1, 2, 3)) == pytest.approx(range(0, 120, 10), abs=1)


def test_one_bad_frame_among_three_is_an_error(tmp_path):
    write_frames(tmp_path / "v_{}.png")
    (tmp_path / "v_10.png").write_bytes((tmp_path / "v_10.png").read_bytes()[:60])
    with pytest.raises(Refusal, match="only 0.7 of its 1.0 s"):
        frames(only_source(tmp_path))


def test_two_frames_with_one_number_are_an_error(tmp_path):
    write_frames(tmp_path / "v_{}.png")
    write_frames(tmp_path / "v_{:03}.png")
    with pytest.raises(Refusal, match="same number"):
        frames(only_source(tmp_path))


def test_jpegs_are_the_chosen_frames_and_nothing_else(tmp_path):
    for n in range(6):
        Image.new("RGB", (640, 480), (40 * n,) * 3).save(
            tmp_path / f"v_{n}.jpg", comment=b"/home/guard"
        )
    picks = [[0, 3], [2, 3, 5]]
    for pick in picks:
        jpegs = answers.read_stills(only_source(tmp_path), 3, pick, 128).jpegs
        images = [np.array(Image.open(io.BytesIO(jpeg))) for jpeg in jpegs]
        assert [round(image.mean() / 40) for image in images] == pick and images[0].shape == (
            96,
            128,
            3,
        )
        assert b"guard" not in b"".join(jpegs)


@needs_shared
def test_a_real_video_equals_its_kaggle_frames():
    sample = SHARED / "data/ucf-sample"
    video = frames(Source(sample / "videos/Vandalism/Vandalism017_x264.mp4"))
    assert np.array_equal(video, frames(only_source(sample / "frames/Vandalism")))


def test_one_bad_frame_among_many_is_unseen(tmp_path):
    write_frames(tmp_path / "v_{}.png", 12)
    (tmp_path / "v_30.png").write_bytes(b"")
    got, unseen = read(only_source(tmp_path))
    assert len(got) == 12 and unseen == [(1.0, 1.333)]


def test_frames_named_by_their_time_have_pauses_and_go_on_past_midnight(tmp_path):
    for n, time in enumerate(["23-59-58", "23-59-59", "00-00-00", "00-10-01", "00-10-02"]):
        Image.new("L", (64, 64), n).save(tmp_path / f"{time}.png")
    got, unseen = read(only_source(tmp_path), 1)
    assert got[:, 0, 0, 0].tolist() == [0, 1, 2, 3, 4] and unseen == [(3, 603)]


def test_a_long_time_lapse_is_refused_before_it_is_decoded(tmp_path):
    path = write_video(
        tmp_path / "a.mkv", [30 * n for n in range(6000)], "mpeg4", 1, lambda _: picture(0, 16, 16)
    )
    video_reader = reader.Reader(Source(path), 3)
    assert (
        next(video_reader.frames(), None) is None and "over 48 hours" in video_reader.coverage.error
    )


@pytest.mark.parametrize("slices, shared", [(1, "AUTO"), (2, "SLICE")])
def test_threads_share_slices_if_there_are_any(tmp_path, slices, shared):
    picture = np.zeros((240, 320, 3), np.uint8)
    file = write_video(tmp_path / "a.mp4", draw=lambda _: picture, slices=slices)
    with video.VideoFile(file) as opened, av.open(file) as container:
        assert len(list(video.Decoder(opened, container))) == 90
        assert container.streams.video[0].thread_type.name == shared


@pytest.mark.parametrize("slices", [1, 2])
@pytest.mark.parametrize("name", ["a.mp4", "a.ts", "a.mkv"])
def test_threads_do_not_change_the_account_of_a_damaged_file(tmp_path, name, slices):
    def read(threads):
        video_reader = reader.Reader(Source(tmp_path / name), 3, threads=threads)
        return len(list(video_reader.frames())), total_seconds(video_reader.coverage.unseen)

    rng = np.random.default_rng(0)
    scene = rng.integers(0, 256, (40, 40, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    options = {"movflags": "faststart"} if name == "a.mp4" else None
    file = write_video(
        tmp_path / name,
        draw=lambda s: np.roll(scene, int(20 * s), 1),
        options=options,
        slices=slices,
    )
    whole, unseen = file.read_bytes(), []
    for at in rng.integers(0.3 * len(whole), 0.6 * len(whole), 4):
        holes = [whole[:at] + bytes(size) + whole[at + size :] for size in (2000, len(whole) // 4)]
        for content in (whole[:at], *holes):
            file.write_bytes(content)
            for threads in (2, 16):
                assert read(threads) == pytest.approx(read(1), abs=0.1)
            unseen.append(read(1)[1])
    assert max(unseen) > 0.5
