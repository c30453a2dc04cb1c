"""Screening, with a gate whose weights are set by hand: it flags what is bright red."""

import gc
import hashlib
import json
import os
import shutil
import stat
import subprocess
import sys
import tracemalloc
from contextlib import suppress
from dataclasses import replace
from time import gmtime, strftime
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    SHARED,
    eventually,
    free_address,
    jpegs_in,
    load_gate,
    model_server,
    needs_shared,
    run_command,
    serving,
    table,
    write_video,
)
from lamps import brightness, lamp, lines, offline, scene, states, verdicts
from PIL import Image, ImageDraw
from pytest import approx

from fedgate.backends import remote
from fedgate.config import Refusal
from fedgate.footage import reader, video
from fedgate.footage.listing import Source
from fedgate.proto import fedgate_pb2 as pb
from fedgate.runtime.settings import Options
from fedgate.screening import preprocess, report
from fedgate.screening import run as screen
from fedgate.screening.log import Log
from fedgate.screening.preprocess import blank_frames
from fedgate.screening.scanner import Scanner


def test_nothing_of_a_kept_video_arrives_and_the_log_says_what_did(hub, tmp_path, capsys):
    with model_server() as http, serving(hub, vlm=http.url) as service:
        for _ in range(2):
            screen.run([tmp_path / "cams"], service.options(out=tmp_path))
    assert verdicts(tmp_path) == [("bright.mp4", "classified"), ("dark.mp4", "kept")]
    (request,) = service.received
    assert min(brightness(request)) > 200
    assert (
        request == pb.Frames(jpegs=request.jpegs, seconds=request.seconds)
        and request.seconds[0] == 0
    )
    hashes = [h for line in lines(tmp_path) for h in line.get("sha256", [])]
    assert hashes == [hashlib.sha256(jpeg).hexdigest() for jpeg in request.jpegs]
    bright, dark = states(tmp_path)["bright.mp4"], states(tmp_path)["dark.mp4"]
    assert (bright["predicted"], bright["probability"], dark["bytes_sent"]) == ("Violence", 1, 0)
    assert bright["bytes_sent"] == sum(map(len, request.jpegs))
    said = "bright.mp4: 0.0-2.0 s possible incident (score 1.00), most like Violence\n"
    assert said in capsys.readouterr().out
    files = [tmp_path / picture for picture in bright["segments"][0]["pictures"]]
    assert [file.read_bytes() for file in files] == jpegs_in(http.requests[0])
    assert sorted(tmp_path.rglob("*.jpg")) == files
    assert not any(path.stat().st_mode & 0o077 for path in [*files, *files[0].parents[:2]])
    assert not list((tmp_path / "outbox").iterdir())


def test_events_in_a_long_recording_are_joined_bounded_and_read_once(hub, tmp_path, monkeypatch):
    path = lamp(tmp_path / "long.mkv", [(100, 103), (200, 260)], seconds=400)
    readings, real = [], reader.Reader.frames
    monkeypatch.setattr(reader.Reader, "frames", lambda self: readings.append(self) or real(self))
    with model_server() as http, serving(hub, vlm=http.url) as service:
        screen.run([path], service.options(out=tmp_path))
    segments = states(tmp_path)["long.mkv"]["segments"]
    assert [time for s in segments for time in (s["start"], s["end"])] == approx(
        [100, 103, 200, 260], abs=2.7
    )
    assert [len(request.jpegs) for request in service.received] == [2, 2] and len(readings) == 1


def test_the_papers_score_averages_a_short_event_away(hub, tmp_path):
    path = lamp(tmp_path / "long.mkv", [(100, 103)], seconds=400)
    assert load_gate(hub).judge(path).score < 0.5


def test_memory_does_not_follow_a_recordings_frames(hub, tmp_path):
    gate, alive = load_gate(hub), []
    video_reader = reader.Reader(
        Source(lamp(tmp_path / "long.mkv", [(300, 303), (590, 600)], 600)), 3
    )

    def hold(*_):
        alive.append(sum(type(thing) is Image.Image for thing in gc.get_objects()))

    tracemalloc.start()
    gate.screen(video_reader, hold)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(alive) == 2 and max(alive) < 1800 / 10 and peak < 1800 * 64 * 64 * 3 / 2


def test_a_video_never_sends_more_than_its_own_size(hub, tmp_path):
    scene = (
        np.random.default_rng(0).integers(200, 256, (30, 40, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    )
    path = write_video(tmp_path / "still.mp4", draw=lambda _: scene)
    with model_server() as http, serving(hub, vlm=http.url, vlm_frames=32, vlm_size=512) as service:
        screen.run([path], service.options(out=tmp_path))
    assert 0 < states(tmp_path)["still.mp4"]["bytes_sent"] <= path.stat().st_size


@pytest.mark.parametrize("how", ["replace", "write over", "delete"])
def test_only_frames_that_were_scored_leave(hub, tmp_path, monkeypatch, how):
    path = lamp(tmp_path / "ring.ts", [(0, 200)], 200)
    calm, real = lamp(tmp_path / "calm.ts", seconds=200), reader.Reader.frames
    change = {
        "replace": calm.replace,
        "write over": lambda to: shutil.copyfile(calm, to),
        "delete": os.remove,
    }

    def sampled(video_reader):
        for number, frame in enumerate(real(video_reader)):
            if number == 30:
                change[how](path)
            yield frame

    monkeypatch.setattr(reader.Reader, "frames", sampled)
    with model_server() as http, serving(hub, vlm=http.url) as service, suppress(Refusal):
        screen.run([path], service.options(out=tmp_path))
    (request,) = service.received
    assert min(brightness(request)) > 200
    assert verdicts(tmp_path) == [("ring.ts", "classified" if how == "delete" else "error")]


def test_a_video_is_kept_only_if_three_quarters_of_it_were_seen(hub, tmp_path):
    cams = tmp_path / "cams"
    lamp(cams / "partly.mp4", seconds=50, covered=[(10, 20)])
    lamp(cams / "mostly.mp4", seconds=60, covered=[(1, 60)])
    lamp(cams / "covered.mp4", covered=[(0, 2)])
    write_video(
        cams / "paused.mkv", [0, 1 / 3, 2 / 3, 600, 601 - 2 / 3], "mpeg4", 3, lambda _: scene()
    )
    both = lamp(cams / "covered and cut.mkv", seconds=100, covered=[(0, 15)])
    both.write_bytes(both.read_bytes()[: both.stat().st_size * 82 // 100])
    with pytest.raises(Refusal, match="3 kept, 1 flagged, 3 errors"):
        offline(hub, tmp_path, cams)
    found = states(tmp_path)
    assert found["partly.mp4"]["unseen"] == [[10, 20]] and found["paused.mkv"]["unseen"] == [
        [1, 600]
    ]
    assert "only 1.0 of its 60.0 s can be seen" in found["mostly.mp4"]["error"]
    assert "unseen" not in found["dark.mp4"] and not (tmp_path / "outbox").exists()


def test_an_event_before_a_cut_is_sent_once_and_its_video_is_an_error(service, hub, tmp_path):
    path = lamp(tmp_path / "cut.mkv", [(2, 5)], 100)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    for _ in range(2):
        with pytest.raises(Refusal, match="0 classified, 0 pending, 1 errors; 1 not fully seen"):
            screen.run([path], service.options(out=tmp_path))
    last = lines(tmp_path)[-1]
    assert (last["status"], last["predicted"], len(service.received)) == ("error", "Violence", 1)
    assert "of its 100.0 s" in last["error"] and last["unseen"]
    with pytest.raises(Refusal, match="0 flagged, 1 errors"):
        offline(hub, tmp_path / "offline", path)
    assert len(lines(tmp_path / "offline")[-1]["segments"]) == 1


def test_only_what_was_seen_is_called_normal(hub, tmp_path, capsys):
    cams = tmp_path / "yard"
    lamp(cams / "blink.mp4", seconds=60, covered=[(10, 12)])
    lamp(cams / "covered.mp4", seconds=60, covered=[(10, 13)])
    write_video(cams / "paused.mkv", [0, 1 / 3, 2 / 3, 9, 9 + 1 / 3], "mpeg4", 3, lambda _: scene())
    for _ in range(2):  # the second run takes the verdicts from the log
        offline(hub, tmp_path, cams)
    said = capsys.readouterr().out
    assert said.count("3 kept, 0 flagged, 0 errors; 2 not fully seen, with 11.0 s unseen\n") == 2
    assert "3.0 s unseen, at 10.0-13.0 s)" in said
    predicted = {name: line.get("predicted") for name, line in states(tmp_path).items()}
    assert predicted == {"blink.mp4": "NormalVideos", "covered.mp4": None, "paused.mkv": None}
    report.build(tmp_path)
    text = (tmp_path / "report.md").read_text()
    assert "paused.mkv | 8.0 s unseen, at 1.0-9.0 s |" in text and "blink" not in text


def test_a_vlm_that_clears_an_event_does_not_clear_what_was_unseen(hub, tmp_path):
    lamp(tmp_path / "cams/covered.mp4", [(0, 2)], seconds=60, covered=[(10, 20)])
    with model_server() as http, serving(hub, vlm=http.url, vlm_clears=True) as service:
        http.choice = {"message": {"content": "E"}}
        screen.run([tmp_path / "cams"], service.options(out=tmp_path))
    assert states(tmp_path)["bright.mp4"]["predicted"] == "NormalVideos"
    assert "predicted" not in states(tmp_path)["covered.mp4"]


@pytest.mark.parametrize("striking", ["in the read", "just before it"])
def test_a_signal_during_a_read_ends_the_run_and_leaves_no_verdict(hub, tmp_path, striking):
    program = f"""
import io, os, signal, fedgate
from fedgate.footage import video
signals = [signal.SIGTERM]
class Share(io.FileIO):
    def read(self, size):
        if signals and self.tell() > 0.8 * os.path.getsize(self.name):
            os.kill(os.getpid(), signals.pop())
        return super().read(size)
order = (video.VideoFile, Share) if {striking == "in the read"} else (Share, video.VideoFile)
video.VideoFile = type("File", order, {{}})
fedgate.main()
"""
    flags = ["--role", "screen", "--model", hub / "model.safetensors", "--out", tmp_path]
    path = lamp(tmp_path / "a.mkv", seconds=900)
    done = run_command(sys.executable, "-c", program, *flags, path, cwd=ROOT)
    assert done.returncode == 130, done.stderr
    assert lines(tmp_path) == []


def test_dim_footage_is_brightened(hub, tmp_path):
    gate = load_gate(hub)
    red_left = scene() * np.uint8([0, 1, 1]) + np.uint8([[[250, 0, 0]] * 32 + [[0, 0, 0]] * 32])
    for light in (1, 0.3, 0.08):
        verdict = gate.judge(
            write_video(tmp_path / "a.mp4", draw=lambda _, k=light: np.uint8(k * red_left))
        )
        # The paper's score is not helped.
        assert verdict.send and (verdict.score > 0.5) == (light == 1)


def test_brightening_lifts_what_moves_and_not_a_sensors_noise():
    rng = np.random.default_rng(0)
    clip = np.array([0.15 * np.array(Image.fromarray(scene()).resize((64, 64)))] * 5)
    for t in range(5):
        clip[t, 20:30, 10 * t : 10 * t + 10] = 38
    helped = preprocess.boost_contrast(
        np.uint8(clip + 3 + rng.normal(0, 1, (5, 64, 64, 1)))
    ).astype(float)
    change = abs(np.diff(helped, axis=0))
    assert change[:, 40:].mean() < 1 and change[0, 20:30, :10].mean() > 50


def test_only_our_own_pictures_of_finished_events_are_deleted(hub, tmp_path):
    theirs = [
        tmp_path / name
        for name in ("outbox/letter.json", "outbox/a.frames", "events/party/00.jpg", ".partial-x")
    ]
    for file in theirs:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("{}")
    with model_server() as http, serving(hub, vlm=http.url) as service:
        options = service.options(out=tmp_path, keep_days=0)
        http.intervene = lambda request: not request["is_trial"] and (500, {})
        with pytest.raises(Refusal, match="1 pending"):
            screen.run([tmp_path / "cams"], options)
        offline(hub, tmp_path, tmp_path / "cams", keep_days=0)
        assert len(list(tmp_path.glob("events/*/*.jpg"))) == 3
        http.intervene = lambda request: None
        screen.run([tmp_path / "cams"], replace(options, keep_days=1))
        assert len(list(tmp_path.glob("events/*/*.jpg"))) == 3
        os.utime(tmp_path / "cams/bright.mp4")
        screen.run([tmp_path / "cams"], options)
    assert len(list(tmp_path.glob("events/*/*.jpg"))) == 1 and len(service.received) == 2
    assert all(file.read_text() == "{}" for file in theirs)


def test_the_report_has_each_event_once_and_all_that_left(hub, tmp_path, start, capsys):
    lamp(tmp_path / "cams/=a|<b>[c](d)\n.mp4", [(0, 2), (20, 22)], 30)
    with model_server() as http, serving(hub, vlm=http.url) as service:
        http.intervene = lambda request: len(http.requests) == 1 and (500, {})
        with pytest.raises(Refusal, match="1 pending"):
            screen.run([tmp_path / "cams"], service.options(out=tmp_path))
        os.utime(tmp_path / "cams/bright.mp4")
        screen.run([tmp_path / "cams"], service.options(out=tmp_path))
    offline(hub, tmp_path, tmp_path / "cams")
    assert capsys.readouterr().out.endswith("1 kept, 2 flagged, 0 errors\n")
    start("report", out=tmp_path).ends(0)
    jpegs = [jpeg for request in service.received for jpeg in request.jpegs]
    text, rows = (tmp_path / "report.md").read_text(), table(tmp_path / "events.csv")
    assert f"3 events. 8 frames and {sum(map(len, jpegs)):,} bytes left" in text
    assert r"=a\|\<b\>\[c\](d)" in text and text.count("most like Violence\n") == 3
    assert sorted(row["frames_sent"] for row in rows) == ["2", "2", "4"]
    pictures = [picture for row in rows for picture in row["pictures"].split()]
    assert {(tmp_path / picture).read_bytes() for picture in pictures} == set(jpegs)
    assert all(f"({picture})" in text for picture in pictures)


def test_a_model_server_that_trickles_meets_the_deadline(hub, tmp_path, monkeypatch):
    with model_server() as http, serving(hub, vlm=http.url) as service:
        service.service.backend.check()
        monkeypatch.setattr(remote, "DEADLINE", 1)
        http.trickles = True
        with pytest.raises(Refusal, match="1 pending"):
            screen.run([tmp_path / "cams"], service.options(out=tmp_path))
    assert "does not answer in time" in states(tmp_path)["bright.mp4"]["error"]


def test_loading_a_gate_leaves_the_callers_random_numbers_alone(hub):
    torch.manual_seed(123)
    before = torch.get_rng_state()
    load_gate(hub)
    assert torch.get_rng_state().equal(before)


def as_clip(draw, noise=0):
    rng = np.random.default_rng(0)
    frames = [
        np.clip(draw(t) + rng.normal(0, noise, (240, 320, 1)), 0, 255).astype(np.uint8)
        for t in range(4)
    ]
    return np.array(
        [Image.fromarray(frame).resize((64, 64), Image.Resampling.BILINEAR) for frame in frames]
    )


def test_a_repeat_that_was_sharpened_is_a_repeat_and_a_small_movement_is_not():
    original = np.asarray(Image.fromarray(scene() // 2 + 60).resize((64, 64), Image.NEAREST))
    sharpened = original + 10 * (np.indices((64, 64, 3)).sum(0) % 2 * 2 - 1)
    assert preprocess.is_repeat(np.uint8(sharpened), original)
    moved = original.copy()
    moved[20:22, 20:22] += 40
    assert not preprocess.is_repeat(moved, original)


def test_what_is_blank():
    def screen_with(colour, text=False, walker=False):
        def draw(t):
            image = Image.new("RGB", (320, 240), colour)
            if text:
                ImageDraw.Draw(image).text((5, 5), f"2024-01-01 10:00:0{t}", "white", font_size=14)
                ImageDraw.Draw(image).text((110, 110), "NO SIGNAL", "white", font_size=20)
            if walker:
                ImageDraw.Draw(image).rectangle((100 + 9 * t, 100, 112 + 9 * t, 140), "black")
            return np.asarray(image)

        return draw

    rows, columns = np.mgrid[:240, :320]
    glow = (60 - ((rows - 120) ** 2 + (columns - 160) ** 2) / 900)[..., None] * [1, 0.5, 0.3]
    for draw in [
        *map(screen_with, ["black", "white", "blue"]),
        screen_with("blue", text=True),
        lambda t: glow,
    ]:
        assert blank_frames(as_clip(draw)).all() and blank_frames(as_clip(draw, noise=6)).all()
    assert not blank_frames(as_clip(screen_with("white", walker=True))).any()


@needs_shared
def test_a_dark_but_real_scene_is_not_blank():
    for path in sorted((SHARED / "data/fights/Test").rglob("*.mp4")):
        clip = np.array([frame.pixels for frame in reader.Reader(Source(path), 3).frames()])
        for light in (0.08, [0.5, 0, 0]):
            assert not blank_frames(np.round(clip * light).astype(np.uint8)).any(), path


def test_a_folder_of_frames_is_screened_at_its_own_rate(hub, tmp_path):
    (tmp_path / "frames").mkdir()
    for n in range(60):
        Image.fromarray(scene() + np.uint8([230, 0, 0])).save(tmp_path / f"frames/{n}.png")
    offline(hub, tmp_path, tmp_path / "frames", fps=30)
    assert [(s["start"], s["end"]) for s in states(tmp_path)["frames"]["segments"]] == [(0, 2)]


def test_an_unreadable_video_is_an_error_and_the_rest_go_on(hub, tmp_path, capsys):
    (tmp_path / "cams/unknown.xyz").write_bytes(b"a recorder's own format")
    (tmp_path / "cams/a\n\x1b[2Kcut.mp4").write_bytes(
        (tmp_path / "cams/dark.mp4").read_bytes()[:500]
    )
    with model_server() as http, serving(hub, vlm=http.url) as service:
        for _ in range(2):
            with pytest.raises(Refusal, match="1 kept, 1 classified, 0 pending, 2 errors"):
                screen.run(
                    [tmp_path / "cams", tmp_path / "absent.mp4"], service.options(out=tmp_path)
                )
    assert [line["status"] for line in states(tmp_path).values()].count("error") == 2
    said = capsys.readouterr().out
    assert "a\\n\\x1b[2Kcut.mp4: error" in said and "\x1b" not in said and "passed over 1 " in said


def test_a_reply_that_is_cut_off_is_an_error(hub, tmp_path):
    with (
        model_server() as http,
        serving(hub, vlm=http.url) as service,
        pytest.raises(Refusal, match="1 errors"),
    ):
        http.choice = {"message": {"content": "A"}, "finish_reason": "length"}
        screen.run([tmp_path / "cams"], service.options(out=tmp_path))
    failed = states(tmp_path)["bright.mp4"]
    assert "cut off" in failed["error"] and "predicted" not in failed
    (tmp_path / "cams/bright.mp4").unlink()  # its frames still wait for the server to be mended
    with model_server() as http, serving(hub, vlm=http.url) as service:
        screen.run([tmp_path / "cams"], service.options(out=tmp_path))
    last = states(tmp_path)["bright.mp4"]
    assert (last["predicted"], last["bytes_sent"]) == ("Violence", 2 * failed["bytes_sent"])


def test_a_video_on_which_the_vlm_fails_holds_up_no_other(hub, tmp_path):
    lamp(tmp_path / "cams/later.mp4", [(0, 3)], 3)
    with model_server() as http, serving(hub, vlm=http.url) as service:
        http.intervene = lambda request: (
            any(request is first for first in http.requests[:1]) and (500, {})
        )
        with pytest.raises(Refusal, match="1 kept, 1 classified, 1 pending"):
            screen.run([tmp_path / "cams"], service.options(out=tmp_path))


def test_a_lower_threshold_finds_a_second_event_and_the_first_is_not_sent_again(hub, tmp_path):
    def draw(second):
        red = {0: 238, 4: 170}.get(int(second // 10), 80)
        return scene(int(second // 20)) + np.uint8([red, 0, 0])

    path = write_video(tmp_path / "a.mp4", [n / 3 for n in range(180)], "mpeg4", 3, draw)
    events, sent = [], []
    for threshold in (0.99, 0.5, 1.0):
        with model_server() as http, serving(hub, vlm=http.url, threshold=threshold) as service:
            screen.run([path], service.options(out=tmp_path, rule="fixed"))
        events.append(len(lines(tmp_path)[-1].get("segments", [])))
        sent += [sum(map(len, request.jpegs)) for request in service.received]
    assert (events, len(sent)) == ([1, 2, 0], 2)
    report.build(tmp_path)
    assert sorted(int(row["bytes_sent"]) for row in table(tmp_path / "events.csv")) == sorted(sent)


@pytest.mark.parametrize(
    "threshold, said", [(0.55, "0.5500, set by --threshold"), (0.8, "0.6225, set by --max-miss")]
)
def test_the_default_rules_threshold_can_be_raised_as_far_as_max_miss_allows(
    hub, capsys, threshold, said
):
    with serving(hub, threshold=threshold):
        assert f"threshold {said}" in capsys.readouterr().out
    assert load_gate(hub).threshold == float(said[:6])


def test_a_finished_gate_serves_with_other_classes(hub, tmp_path, start):
    classes = tmp_path / "classes.toml"
    classes.write_text("[Fire]\n[Theft]\n[Fall]\n[Calm]\nnormal = true\n")
    key, address = hub / "keys/site-0.pem", free_address()
    with model_server() as http:
        for flags in ({"classes": classes}, {}):  # a restart remembers them
            server = start("server", out=hub, listen=address, vlm=http.url, **flags)
            server.says("chooses among Fire, Theft, Fall;").says("serving until")
            screen.run([tmp_path / "cams"], Options(server=address, key=key, out=tmp_path))
            server.kill()
    assert [line["predicted"] for _, line in sorted(states(tmp_path).items())] == ["Fall", "Calm"]
    (hub / "model.safetensors").unlink()  # as before the end of training
    assert "other folders" in start("server", out=hub, classes=classes).ends(1).output


def test_what_another_rule_kept_is_gated_again(hub, tmp_path):
    with model_server() as http, serving(hub, vlm=http.url, threshold=1.0) as service:
        for rule in ("fixed", "fixed", "conformal"):
            screen.run([tmp_path / "cams/bright.mp4"], service.options(out=tmp_path, rule=rule))
    assert [line["status"] for line in lines(tmp_path) if line["status"] != "pending"] == [
        "kept",
        "classified",
    ]


def test_flagged_videos_outlive_the_server_a_late_vlm_and_a_torn_or_rotated_log(hub, tmp_path):
    cams, address, model_address = tmp_path / "cams", free_address(), free_address()
    log = tmp_path / "decisions.jsonl"
    with (
        serving(hub, address, vlm=f"http://{model_address}") as service,
        pytest.raises(Refusal, match="1 pending"),
    ):
        screen.run([cams], options := service.options(out=tmp_path))
    assert states(tmp_path)["bright.mp4"]["bytes_sent"] == 0 and not service.received
    log.write_text(log.read_text() + '{"video": "cut short by a cr')
    lamp(cams / "later.mp4", [(0, 1)])
    with pytest.raises(Refusal, match="2 pending"):  # the server is down too
        screen.run([cams], options)
    assert json.loads(log.read_text().splitlines()[-1])["video"].endswith("later.mp4")
    (cams / "later.mp4").unlink()  # the recorder makes room
    log.rename(tmp_path / "rotated")
    with serving(hub, address, vlm=f"http://{model_address}"):
        with pytest.raises(Refusal, match="2 pending"):
            screen.run([cams], options)
        with model_server(int(model_address.split(":")[1])):
            screen.run([cams], options)
    assert verdicts(tmp_path) == [
        ("bright.mp4", "classified"),
        ("dark.mp4", "kept"),
        ("later.mp4", "classified"),
    ]
    assert stat.S_IMODE(log.stat().st_mode) == 0o600 and not list((tmp_path / "outbox").iterdir())


def test_too_few_anomalies_stop_the_default_rule_but_not_the_papers(hub, tmp_path, capsys):
    with serving(hub, max_miss=0.1) as service:
        options = service.options(out=tmp_path)
        with pytest.raises(Refusal, match="needs at least 9 validation anomalies"):
            screen.run([tmp_path / "cams"], options)
        for rule in ("fixed", "sensitive"):
            with pytest.raises(Refusal, match="1 kept, 0 classified, 1 pending"):
                screen.run([tmp_path / "cams"], replace(options, rule=rule, out=tmp_path / rule))
    assert "no threshold is set from 3 validation anomalies" in capsys.readouterr().out


def test_a_threshold_that_can_no_longer_be_met_stops_the_keeping(hub, tmp_path, start, eager):
    address, cams = free_address(), tmp_path / "cams"
    with serving(hub, address) as service:
        key = hub / "keys/site-0.pem"
        node = start("screen", cams, root=eager, server=address, key=key, watch=True, settle=0)
        node.says("dark.mp4: kept")
        with pytest.raises(Refusal, match="1 kept"):
            screen.run([cams], options := service.options(out=tmp_path))
    with serving(hub, address, max_miss=0.1):
        with pytest.raises(Refusal, match="needs at least 9 validation anomalies"):
            screen.run([cams], options)
        node.says("are not being checked: --max-miss 0.1 needs at least 9")
        lamp(cams / "later.mp4")
    with serving(hub, address, max_miss=0.4):
        after = node.says("later.mp4: kept").output.partition("are not being checked")[2]
    assert after.index("conformal rule") < after.index("kept")


def test_a_watcher_that_is_killed_while_sending_sends_again(service, hub, tmp_path, start):
    out = tmp_path / "site"
    cams = tmp_path / "cams"
    key = hub / "keys/site-0.pem"
    settings = {"server": service.address, "key": key, "out": out, "watch": True, "settle": 0}
    service.http.open.clear()
    node = start("screen", cams, **settings)
    eventually(lambda: service.http.requests, lambda: node.output)
    with pytest.raises(Refusal, match="another process is working"):
        screen.run([cams], service.options(out=out))
    node.says("dark.mp4: kept").kill()  # gating went on, with frames in flight
    service.http.open.set()
    node = start("screen", cams, **settings).says("bright.mp4: 0.0-2.0 s possible")
    eventually(lambda: not list((out / "outbox").iterdir()))
    node.process.terminate()
    node.ends(0)
    assert verdicts(out) == [("bright.mp4", "classified"), ("dark.mp4", "kept")]
    sent = [line["bytes_sent"] for line in lines(out) if "sha256" in line]
    assert sent == [sent[0], 2 * sent[0]]  # both attempts are on record


@pytest.fixture
def watch(service, tmp_path, monkeypatch):
    """Watches cams/ on the test's own clock, with --settle 3, until the generator `steps` ends.

    At each `yield`, a second passes and the watcher scans once.
    """

    def run_watcher(steps):
        def sleep(_):
            clock.now += 1
            try:
                next(steps)
            except StopIteration:
                eventually(lambda: not list(tmp_path.glob("site/outbox/*")))
                raise KeyboardInterrupt from None

        clock = SimpleNamespace(now=0, sleep=sleep, thread_time=lambda: 0)
        clock.monotonic, clock.strftime, clock.gmtime = lambda: clock.now, strftime, gmtime
        monkeypatch.setattr("fedgate.screening.scanner.time", clock)
        monkeypatch.setattr(screen, "time", clock)
        options = service.options(out=tmp_path / "site", watch=True, settle=3)
        screen.run([tmp_path / "cams"], options)

    return run_watcher


def wait_seconds(count):
    yield from range(count)


def test_a_watcher_waits_until_a_file_stops_growing(watch, tmp_path, capsys):
    recording = lamp(tmp_path / "whole.ts", [(18, 20)], 20).read_bytes()

    def steps():
        with open(tmp_path / "cams/growing.ts", "wb", buffering=0) as file:
            for part in np.array_split(np.frombuffer(recording, np.uint8), 25):
                file.write(part.tobytes())
                yield
        yield from wait_seconds(4)

    watch(steps())
    assert verdicts(tmp_path / "site") == [
        ("bright.mp4", "classified"),
        ("dark.mp4", "kept"),
        ("growing.ts", "classified"),
    ]
    assert "growing.ts: 1" in capsys.readouterr().out  # its event begins after 10 s


def test_a_watcher_reports_a_file_that_is_deleted_before_it_is_read(watch, tmp_path, capsys):
    def steps():
        path = lamp(tmp_path / "cams/gone.ts")
        yield
        path.unlink()
        yield

    watch(steps())
    assert verdicts(tmp_path / "site") == [("gone.ts", "error")]
    assert "gone.ts: error (it was deleted" in capsys.readouterr().out


def test_a_file_whose_read_fails_slowly_holds_up_no_other(watch, tmp_path, monkeypatch):
    def fail_slowly(file, size):
        if "bad" not in file.name:
            return read(file, size)
        screen.time.now += 0 if file.error else 60
        file.error = OSError("Input/output error")
        return b""

    read = video.VideoFile.read
    monkeypatch.setattr(video.VideoFile, "read", fail_slowly)
    lamp(tmp_path / "cams/bad.mp4")
    watch(wait_seconds(8))
    expected = [("bad.mp4", "error"), ("bright.mp4", "classified"), ("dark.mp4", "kept")]
    assert verdicts(tmp_path / "site") == expected


def full_disk(*_):
    raise OSError("the disk is full")


def test_a_watcher_reports_each_pause_once(watch, tmp_path, monkeypatch, capsys):
    def steps():
        for name in ("monday.mp4", "friday.mp4"):
            lamp(tmp_path / "cams" / name)
            with monkeypatch.context() as patch:
                patch.setattr(Log, "add", full_disk)
                yield from wait_seconds(30)  # long enough for several tries
            yield from wait_seconds(15)

    (tmp_path / "cams/bright.mp4").unlink()
    watch(steps())
    assert capsys.readouterr().out.count("screening is paused") == 2


def test_a_watcher_sends_an_incident_that_it_flagged_while_the_log_was_full(
    watch, tmp_path, monkeypatch, capsys
):
    def steps():
        yield from wait_seconds(4)
        path = lamp(tmp_path / "cams/incident.mp4", [(0, 1)], seed=1)
        with monkeypatch.context() as patch:
            patch.setattr(Log, "add", full_disk)
            yield from wait_seconds(5)
        assert "screening is paused" in capsys.readouterr().out
        path.unlink()  # so that the next try cannot read it again
        yield

    (tmp_path / "cams/bright.mp4").unlink()
    watch(steps())
    assert verdicts(tmp_path / "site") == [("dark.mp4", "kept"), ("incident.mp4", "classified")]


def test_a_watcher_screens_a_name_that_is_used_again(watch, tmp_path, capsys):
    def steps():
        yield from wait_seconds(4)
        shutil.copyfile(tmp_path / "cams/bright.mp4", tmp_path / "cams/dark.mp4")
        yield from wait_seconds(5)

    watch(steps())
    assert verdicts(tmp_path / "site") == [
        ("bright.mp4", "classified"),
        ("dark.mp4", "classified"),
        ("dark.mp4", "kept"),
    ]
    assert "dark.mp4: 0.0-2.0 s possible" in capsys.readouterr().out


def test_a_watcher_takes_new_keys_and_a_new_threshold_and_retries_a_bad_answer(
    hub, tmp_path, start, eager
):
    address, key = free_address(), tmp_path / "site-0.pem"
    with model_server() as http:
        with serving(hub, address, vlm=http.url, threshold=1.0):
            shutil.copy(hub / "keys/site-0.pem", key)
            flags = {"server": address, "rule": "fixed", "watch": True, "settle": 0}
            node = start("screen", tmp_path / "cams", root=eager, **flags)
            node.says("bright.mp4: kept")
        shutil.rmtree(hub / "keys")
        http.intervene = lambda request: len(http.requests) == 1 and (400, {})
        with serving(hub, address, vlm=http.url, threshold=0.5):
            node.says("another federation")
            lamp(tmp_path / "cams/meanwhile.mp4", seconds=3)
            node.says("meanwhile.mp4: kept")
            shutil.copy(hub / "keys/site-0.pem", key)
            node.says("HTTP 400").says("bright.mp4: 0.0-2.0 s possible")


def test_a_server_that_awaits_its_vlm_stops_at_once(hub, tmp_path, start):
    with model_server() as http:
        http.open.clear()
        server = start("server", out=hub, listen=(address := free_address()), vlm=http.url).says(
            "serving until"
        )
        start("screen", tmp_path / "cams", server=address, key=hub / "keys/site-0.pem")
        eventually(lambda: http.requests)
        server.process.terminate()
        assert server.process.wait(60) == 0  # the VLM answers only after 120 seconds


def test_a_refused_event_hides_no_later_one(hub, tmp_path, capsys):
    path = lamp(tmp_path / "two.mp4", [(0, 3), (20, 23)], 30)
    with (
        model_server() as http,
        serving(hub, vlm=http.url) as service,
        pytest.raises(Refusal, match="1 errors"),
    ):
        http.intervene = lambda request: len(http.requests) == 1 and (400, {})
        screen.run([path], service.options(out=tmp_path))
    assert [line["segment"] for line in lines(tmp_path) if "answer" in line] == [1]


def test_a_file_that_is_replaced_unread_is_lost_and_one_that_grows_or_is_renamed_is_not(tmp_path):
    for name in ("ring.ts", "growing.ts", "upload.ts"):
        (tmp_path / name).write_text("old")
    scanner = Scanner([tmp_path], 10)
    scanner.scan()
    (tmp_path / "growing.ts").write_text("older")
    (tmp_path / ".next").write_text("newer")
    (tmp_path / ".next").replace(tmp_path / "ring.ts")
    (tmp_path / "upload.ts").rename(tmp_path / "done.ts")
    scanner.scan()
    assert [recording.source.name for recording in scanner.lost] == ["ring"]


def take_due(scanner):
    """Scans, marks what is due as screened, and returns its names."""
    scanner.scan()
    due = scanner.due("gate")
    for recording in due:
        recording.screened_by = "gate"
    return [recording.source.name for recording in due]


def test_a_watcher_follows_a_link_that_is_pointed_elsewhere(tmp_path):
    for day in ("1", "2"):
        (tmp_path / day).mkdir()
        (tmp_path / day / f"{day}.ts").write_text("old")
    today = tmp_path / "today"
    today.symlink_to("1")
    scanner = Scanner([today], 0)
    assert take_due(scanner) == ["1"]
    assert take_due(scanner) == []
    today.unlink()
    today.symlink_to("2")
    assert take_due(scanner) == ["2"]


def test_a_watcher_sees_a_new_file_of_equal_size_and_time(tmp_path):
    file = tmp_path / "a.ts"
    file.write_text("old")
    scanner = Scanner([tmp_path], 0)
    assert take_due(scanner) == ["a"]
    before = file.stat()

    def written_over():
        file.write_text("new")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        return file.stat().st_ctime_ns != before.st_ctime_ns

    eventually(written_over)
    assert take_due(scanner) == ["a"]


def test_the_padding_of_a_short_video_is_not_unseen(hub, tmp_path):
    gate = load_gate(hub)
    assert gate.judge(lamp(tmp_path / "a.mp4", covered=[(1.5, 2)])).unseen == [(1.667, 2.0)]


def test_a_background_thread_that_is_last_to_hold_tensors_does_not_abort_the_exit():
    program = """
import threading, time, torch, fedgate
from fedgate.screening.run import repeat_in_background
stop = threading.Event()
repeat_in_background([torch.zeros(1) for _ in range(200_000)].copy, 1, stop)
stop.set()
time.sleep(0.01)
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0
