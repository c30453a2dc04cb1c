"""Nothing is called normal that was not looked at: each change, file, frame and byte has its place."""

import errno
import io
import itertools
import random
from collections import Counter
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from helpers import draw_noise, picture, tiny, write_frames, write_video
from lamps import lamp, lines, offline, scene, states, write_lamp_gate
from PIL import Image

import fedgate
from fedgate import clips
from fedgate.config import Refusal
from fedgate.footage import cache, listing, video
from fedgate.footage.coverage import total_seconds
from fedgate.footage.dataset import find_videos
from fedgate.footage.listing import Source
from fedgate.footage.reader import Reader
from fedgate.screening.scanner import Scanner

FOLDERS = tiny().recipe.folders


def frames_and_coverage(path, fps=3, source_fps=None):
    video_reader = Reader(Source(path, fps=source_fps), fps)
    return list(video_reader.frames()), video_reader.coverage


# Changes of picture.


@pytest.mark.parametrize("seed", range(20))
def test_under_motion_every_change_lies_inside_a_window(seed):
    rng = random.Random(seed)
    recipe = tiny(motion=True, frames=rng.randint(2, 9), stride=rng.randint(1, 3)).recipe
    length = rng.randint(2, 200)
    windows = clips.all_windows(length, recipe)
    assert all(
        any(n in window and n + 1 in window for window in windows) for n in range(length - 1)
    )


@pytest.mark.parametrize("motion", [False, True])
def test_screening_has_the_windows_of_validation(tmp_path, motion):
    hub = write_lamp_gate(tmp_path / "hub", motion=motion)
    gate = fedgate.load(hub / "model.safetensors", device="cpu")
    times = [n / 3 for n in range(40)]
    path = write_video(tmp_path / "a.mp4", times, rate=3, draw=lambda s: scene(round(3 * s)))
    screened = [range(round(3 * a), round(3 * b)) for a, b, _ in gate.judge(path).windows]
    assert screened == clips.all_windows(40, gate.recipe)


@pytest.mark.parametrize("motion", [False, True])
@pytest.mark.parametrize("camera_fps", [1, 2, Fraction(1, 5)])
def test_a_slow_camera_is_judged_alike_whether_or_not_it_is_padded(tmp_path, motion, camera_fps):
    def windows(rate):
        path = write_video(
            tmp_path / "a.mp4",
            [Fraction(n, rate) for n in range(int(12 * rate / camera_fps))],
            rate=rate,
            draw=lambda s: (
                scene(int(s * camera_fps)) + np.uint8([200 * (int(s * camera_fps) % 2), 0, 0])
            ),
        )
        return np.array(gate.judge(path).windows)

    hub = write_lamp_gate(tmp_path / "hub", motion=motion, fps=10.0, stride=1)
    gate = fedgate.load(hub / "model.safetensors", device="cpu")
    plain = windows(camera_fps)
    assert windows(30) == pytest.approx(plain, abs=0.02)
    assert not motion or plain[:, 2].min() > 0.9  # every window sees the lamp change


def test_an_event_in_a_still_scene_begins_near_its_first_change(tmp_path):
    hub = write_lamp_gate(tmp_path / "hub", motion=True, stride=1)
    path = lamp(tmp_path / "a.mp4", [(40, 42)], 80)
    (event,) = fedgate.load(hub / "model.safetensors", device="cpu").judge(path).events
    assert 39 <= event.start <= 40


# Files.

PATTERNS = [
    "{stem}_{n:04}.jpg",
    "{stem}_{n}.png",
    "{n:04}.jpg",
    "{stem}_{n}_flow.jpg",
    "{stem}-{n}-thumb.jpg",
    "{stem}_2026-01-01_12-00-{n:02}.jpg",
    "{stem}_2026-01-01_12-00-{n:02}-01.jpg",
    "{stem}_2026-01-01_{n:02}-00-00.jpg",
    "{stem}_20260101_1200{n:02}.jpg",
    "{stem}_20260101_1200{n:02}_1.jpg",
    "{stem}_{n}.mp4",
    "{stem}.mp4",
    "{stem}.gif",
    "{stem}.txt",
    "{stem}",
    ".{stem}_{n}.jpg",
]


@pytest.mark.parametrize("seed", range(40))
def test_each_file_of_a_folder_is_in_exactly_one_place(seed):
    rng = random.Random(seed)
    stems = ["yard", "cam1", "yard_", "yard.mp4", "yard_0001.jpg", "yard_flow", "mp4"]
    files = set()
    for pattern in rng.choices(PATTERNS, k=rng.randint(1, 8)):
        stem = rng.choice(stems)
        files |= {pattern.format(stem=stem, n=n) for n in range(rng.choice([1, 3, 20]))}
    found = listing.list_folder(Path("cam1"), list(files))
    placed = [file for source in found.sources for file in source.files()]
    placed += found.text_files + found.passed_over
    assert Counter(Path(file).name for file in placed) == Counter(files)
    assert len({source.path for source in found.sources}) == len(found.sources)


@pytest.mark.parametrize(
    "lit, calm",
    [
        ("yard_{:04}.jpg", "yard_2026-01-01_12-00-{:02}.jpg"),
        ("yard_{:04}.jpg", "yard_2026-01-01_{:02}-00-00.jpg"),
        ("{:04}.jpg", "cam1_{:04}.jpg"),
        ("cam_2026-01-01_12-00-{:02}-01.jpg", "cam_2026-01-01_13-00-{:02}.jpg"),
        ("yard_20260101_1200{:02}.jpg", "yard_20260101_1200{:02}_1.jpg"),
    ],
)
def test_one_run_of_frames_never_replaces_another(hub, tmp_path, lit, calm):
    (tmp_path / "cam1").mkdir()
    for n in range(12):
        Image.fromarray(scene(n) + np.uint8([230, 0, 0])).save(tmp_path / "cam1" / lit.format(n))
        Image.fromarray(scene(n)).save(tmp_path / "cam1" / calm.format(n))
    offline(hub, tmp_path, tmp_path / "cam1")
    assert [line["status"] for line in lines(tmp_path)].count("flagged") == 1


def test_a_link_to_an_unmounted_class_stops_training(tmp_path):
    write_frames(tmp_path / "Arson/a_{}.png")
    (tmp_path / "Robbery").symlink_to("/not-mounted/Robbery")
    with pytest.raises(Refusal, match="Robbery .*link to the missing /not-mounted/Robbery"):
        find_videos(tmp_path, FOLDERS)


def test_a_link_to_an_unmounted_camera_is_an_error(hub, tmp_path):
    (tmp_path / "cams/door").symlink_to("/not-mounted/door")
    with pytest.raises(Refusal, match="1 kept, 1 flagged, 1 errors"):
        offline(hub, tmp_path, tmp_path / "cams")
    assert "link to the missing /not-mounted/door" in states(tmp_path)["door"]["error"]


def test_footage_in_a_folder_called_events_is_screened_and_no_screeners_pictures_are(hub, tmp_path):
    site = tmp_path / "site"
    lamp(site / "events/1/1-video.mp4", [(0, 2)])
    for out in (site, site / "another", site):
        offline(hub, out, site)
        assert list(states(out)) == ["1-video.mp4"]


def test_a_lost_file_is_noticed_though_its_inode_is_used_again(tmp_path):
    (tmp_path / "1.ts").write_text("first")
    scanner = Scanner([tmp_path], 10)
    scanner.scan()
    (tmp_path / "1.ts").rename(tmp_path / "2.ts").write_text("the second")
    scanner.scan()
    assert [recording.source.name for recording in scanner.lost] == ["1"]


def test_a_file_that_grew_and_was_renamed_is_not_lost(tmp_path):
    (tmp_path / "upload.ts").write_text("first")
    scanner = Scanner([tmp_path], 10)
    scanner.scan()
    (tmp_path / "upload.ts").rename(tmp_path / "done.ts").write_text("first, and more")
    scanner.scan()
    assert not scanner.lost


def test_a_split_that_was_made_frame_by_frame_is_named(tmp_path):
    for n in range(10):
        side = "Test" if n % 3 == 0 else "Train"
        write_frames(tmp_path / side / f"Arson/divided_{n}{{}}.png", 1)
    for side, count in (("Train", 3), ("Test", 4)):
        write_frames(tmp_path / side / "Arson/namesake_{}.png", count)
    notes = []
    find_videos(tmp_path, FOLDERS, notes.append)
    (note,) = notes
    assert "Test/Arson/divided are frames of the same video, on both sides" in note
    assert "1 test videos" in note


# Frames and bytes.


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
@pytest.mark.parametrize("steps", [[2, 3], [1.2, 9.6, 4], [4, 4.2, 9.1, 1.3], [60]])
def test_each_frame_of_a_slow_uneven_camera_reaches_the_gate(tmp_path, suffix, steps):
    times = np.cumsum([0, *steps * (60 // len(steps))]).tolist()
    path = write_video(tmp_path / f"a.{suffix}", times, "mpeg4", 25, lambda s: scene(round(25 * s)))
    sampled, coverage = frames_and_coverage(path)
    assert len(sampled) == 61 and not coverage.unusable_because()


@pytest.mark.parametrize("seed", range(40))
def test_with_any_times_and_damage_each_frame_is_sampled_or_unseen(tmp_path, seed):
    """The gate samples three times a second, so a frame counts as seen if a sample is near it."""
    rng = np.random.default_rng(seed)
    steps = rng.choice([0.1, 0.2, 0.7, 2.3, 45], 150, p=rng.dirichlet([20, 5, 2, 2, 1]))
    times = np.cumsum([0, *steps]).round(1).tolist()
    suffix, options = [
        ("mp4", {"movflags": "faststart"}),
        ("mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("mkv", {}),
        ("ts", {}),
    ][seed % 4]
    path = write_video(
        tmp_path / f"a.{suffix}", times, "mpeg4", 10, draw_noise(rng, 48, 64), options=options
    )
    content = path.read_bytes()
    at = rng.integers(0.1 * len(content), 0.9 * len(content))
    size = rng.choice([0, 512, 20_000])
    path.write_bytes(content[:at] + bytes(size) + content[at + size :])

    sampled, coverage = frames_and_coverage(path)
    seen = [(frame.start, frame.end) for frame in sampled]
    # No overlap.
    assert total_seconds(seen) + coverage.gap_seconds == pytest.approx(coverage.seconds, abs=0.7)
    spans = seen + coverage.unseen
    uncovered = [t for t in times if not any(a - 0.34 <= t <= b + 0.34 for a, b in spans)]
    if uncovered:  # the length of an end that cannot be read is only estimated, from its bytes
        assert min(uncovered) > coverage.seconds and coverage.lost[-1][1] == coverage.seconds
    if not size:
        assert not coverage.lost and all(
            any(a - 0.34 <= t <= b + 0.34 for a, b in seen) for t in times
        )


def test_the_rest_behind_a_bad_sector_is_unseen(hub, tmp_path):
    options = {"movflags": "frag_keyframe+empty_moov"}
    times = [n / 5 for n in range(600)]
    path = write_video(
        tmp_path / "a.mp4",
        times,
        "mpeg4",
        5,
        draw_noise(np.random.default_rng(0), 48, 64),
        options=options,
    )
    content = path.read_bytes()
    at = content.index(b"moof", len(content) // 10) // 512 * 512
    path.write_bytes(content[:at] + bytes(512) + content[at + 512 :])
    _, coverage = frames_and_coverage(path)
    assert coverage.unseen[-1] == pytest.approx((14, 120), abs=5) and coverage.unusable_because()


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "flv"])
def test_bytes_after_the_last_packet_are_unseen_unless_they_are_zeros(tmp_path, suffix):
    rng = np.random.default_rng(0)
    path = write_video(tmp_path / f"a.{suffix}", draw=draw_noise(rng, 48, 64))
    content = path.read_bytes()
    path.write_bytes(content + bytes(len(content)))
    assert frames_and_coverage(path)[1].unseen == []
    path.write_bytes(content + rng.bytes(len(content)))
    assert frames_and_coverage(path)[1].unusable_because()


# Faults of the machine.


@pytest.fixture
def share(monkeypatch):
    """Makes one read fail: of the frame called `frame`, or of a video file from byte `offset` on."""

    def fail_once(frame=None, offset=None):
        failures = [OSError(errno.EIO, "Input/output error")]
        read_bytes = Path.read_bytes

        class Disk(io.FileIO):
            def read(self, size):
                if offset and self.tell() >= offset and failures:
                    raise failures.pop()
                return super().read(size)

        def read_frame(path):
            if path.name == frame and failures:
                raise failures.pop()
            return read_bytes(path)

        monkeypatch.setattr(video, "VideoFile", type("OnShare", (video.VideoFile, Disk), {}))
        monkeypatch.setattr(Path, "read_bytes", read_frame)

    return fail_once


def late_incident(second):
    grain = np.random.default_rng(round(3 * second)).integers(0, 9, (48, 64, 3), np.uint8)
    return np.minimum(scene(), 245) + grain + np.uint8([230 if second > 95 else 80, 0, 0])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a_{}.png"])
def test_after_a_read_error_no_verdict_stands(hub, tmp_path, share, name):
    path, times = tmp_path / "yard" / name, [n / 3 for n in range(300)]
    if path.suffix == ".png":
        path.parent.mkdir()
        for n, second in enumerate(times):
            Image.fromarray(late_incident(second)).save(str(path).format(n))
        share(frame="a_290.png")
    else:
        write_video(path, times, "mpeg4", 3, late_incident)
        share(offset=path.stat().st_size * 0.8)
    with pytest.raises(Refusal, match="0 kept, 0 flagged, 1 errors"):
        offline(hub, tmp_path, path.parent)
    offline(hub, tmp_path, path.parent)
    assert lines(tmp_path)[-1]["status"] == "flagged" and "unseen" not in lines(tmp_path)[-1]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_whichever_seek_fails_it_is_a_fault_of_the_machine(tmp_path, monkeypatch, name):
    path = write_video(tmp_path / name, [n / 3 for n in range(60)], "mpeg4", 3, late_incident)

    def read_video(failing_seek):
        """Returns the number of seeks, and the coverage."""
        numbers = itertools.count()

        class Disk(io.FileIO):
            def seek(self, *place):
                if next(numbers) == failing_seek:
                    raise OSError(errno.EIO, "Input/output error")
                return super().seek(*place)

        with monkeypatch.context() as patch:
            patch.setattr(video, "VideoFile", type("OnShare", (video.VideoFile, Disk), {}))
            _, coverage = frames_and_coverage(path)
        return next(numbers), coverage

    seeks, healthy = read_video(failing_seek=None)
    assert seeks > 2 and not healthy.is_machine_fault
    for number in range(seeks):
        _, coverage = read_video(failing_seek=number)
        assert coverage.is_machine_fault, f"seek {number}"


def test_after_a_read_error_the_cache_has_no_entry(tmp_path, share):
    write_frames(tmp_path / "Arson/a_{}.png", 12)
    (found,) = find_videos(tmp_path, FOLDERS)
    share(frame="a_100.png")
    with pytest.raises(Refusal, match="Input/output error"):
        cache.decode(found.source, 3, tmp_path / "cache/a.u8")
    assert not list((tmp_path / "cache").iterdir())


def test_a_video_on_a_share_that_is_down_stops_training(tmp_path):
    write_video(tmp_path / "Arson/a.mp4")
    (tmp_path / "Arson/b.mp4").symlink_to("/not-mounted/b.mp4")
    with pytest.raises(Refusal, match="link to the missing /not-mounted/b.mp4"):
        cache.build(find_videos(tmp_path, FOLDERS), 3, tmp_path / ".cache")


# Ordinary files.


def test_a_cheap_ip_cameras_file_is_read(tmp_path):
    """It has a header before each unit of H.264, and an index of 200,000 bytes at its end."""
    units = write_video(tmp_path / "a.h264", rate=25, slices=1).read_bytes()
    with av.open(tmp_path / "a.h264") as file:
        packets = [bytes(packet) for packet in file.demux() if packet.size]
    assert b"".join(packets) == units
    words = lambda *numbers: b"".join(n.to_bytes(4, "little") for n in numbers)  # noqa: E731
    content = b"HXVS" + words(160, 120, 0)
    for n, packet in enumerate(packets):
        content += b"HXVF" + words(len(packet), 40 * n, 1 + (n > 0)) + packet
    (tmp_path / "a.264").write_bytes(content + b"HXFI" + words(200_000, 3000, 0) + bytes(200_000))
    sampled, coverage = frames_and_coverage(tmp_path / "a.264")
    assert (len(sampled), coverage.unseen, coverage.error) == (9, [], "")


def test_bare_mpeg_2_is_read(tmp_path):
    path = write_video(tmp_path / "a.m2v", codec="mpeg2video", rate=25)
    sampled, coverage = frames_and_coverage(path)
    assert (len(sampled), coverage.unseen, coverage.error) == (9, [], "")


def test_multipart_mjpeg_is_read_at_the_given_rate(tmp_path):
    with open(tmp_path / "a.mjpg", "wb") as file:
        for n in range(30):
            file.write(b"--frame\r\nContent-Type: image/jpeg\r\n\r\n")
            Image.fromarray(picture(n / 10)).save(file, "JPEG")
            file.write(b"\r\n")
    sampled, coverage = frames_and_coverage(tmp_path / "a.mjpg", source_fps=10)
    assert (len(sampled), coverage.unseen, coverage.error) == (9, [], "")


def test_a_large_paletted_video_is_read(tmp_path):
    with av.open(tmp_path / "a.avi", "w") as file:
        stream = file.add_stream("png", rate=3, width=1024, height=576, pix_fmt="pal8")
        palette = np.tile(np.uint8([255, 200, 0, 0]), (256, 1))
        for _ in range(3):
            frame = av.VideoFrame.from_ndarray((np.zeros((576, 1024), np.uint8), palette), "pal8")
            file.mux(stream.encode(frame))
    sampled, _ = frames_and_coverage(tmp_path / "a.avi")
    assert len(sampled) == 3 and sampled[0].pixels[0, 0] == pytest.approx([200, 0, 0], abs=3)


def test_a_format_that_is_not_read_is_named(tmp_path):
    write_video(tmp_path / "a.nut").rename(tmp_path / "a.avi")
    assert frames_and_coverage(tmp_path / "a.avi")[1].error == "its format, NUT, is not supported"


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirror", [False, True])
def test_each_display_matrix_comes_out_as_a_player_shows_it(tmp_path, degrees, mirror):
    with av.open(tmp_path / "a.mp4", "w") as file:
        stream = file.add_stream("libx264", rate=3, width=160, height=120)
        stream.set_display_rotation(degrees, hflip=mirror)
        file.mux(stream.encode(av.VideoFrame.from_ndarray(picture(1))) + stream.encode())
    turned = np.rot90(picture(1), degrees // 90)
    shown = turned[:, ::-1] if mirror else turned
    (frame,), _ = frames_and_coverage(tmp_path / "a.mp4")
    assert abs(np.asarray(frame.image) - shown.astype(int)).mean() < 4
