"""An event is its pictures: when they are sent, what they weigh, when they go, and their report."""

import os
import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import (
    ROOT,
    SHARED,
    eventually,
    model_server,
    needs_shared,
    serving,
    table,
    write_video,
)
from lamps import brightness, lamp, lines, offline, scene, write_lamp_gate

from fedgate.config import Refusal
from fedgate.runtime import storage
from fedgate.screening import outbox, report
from fedgate.screening import run as screen


def screen_while_the_vlm_is_away(service, path, out):
    service.http.listing = {"data": []}
    with pytest.raises(Refusal, match="1 pending"):
        screen.run([path], service.options(out=out))
    service.http.listing = None


def recording(path, reds):
    """Lossless, at 3 fps, with a new scene in each frame and this much red."""

    def draw(second):
        n = round(3 * second)
        return scene(n) + np.uint8([reds[n], 0, 0])

    return write_video(path, [n / 3 for n in range(len(reds))], "libx264", 3, draw, quality="0")


def jpegs_of(out):
    segments = lines(out)[-1]["segments"]
    return [[(out / picture).read_bytes() for picture in one["pictures"]] for one in segments]


def pictures_left(out):
    return [
        path for path in out.rglob("*") if path.is_file() and path.read_bytes()[:2] == b"\xff\xd8"
    ]


@pytest.mark.parametrize("change", ["touch", "move", "append"])
def test_the_same_pictures_are_sent_once(service, tmp_path, change):
    reds = [80] * 8 + [230] * 7 + [80] * 15
    path = recording(tmp_path / "yard/a.ts", reds)
    screen.run([path.parent], service.options(out=tmp_path))
    if change == "touch":
        os.utime(path)
    elif change == "move":
        path.rename(path.with_name("b.ts"))
    else:
        recording(path, reds + [80] * 30)
    screen.run([path.parent], service.options(out=tmp_path))
    report.build(tmp_path)
    assert [line["status"] for line in lines(tmp_path)].count("classified") == 2
    assert len(service.received) == 1 and len(table(tmp_path / "events.csv")) == 1


def test_a_growing_recording_ends_with_the_pictures_of_an_undisturbed_run(service, tmp_path):
    faint_alarm_then_incident = [80] * 40 + [125] * 8 + [230] * 8 + [80] * 24 + [220] * 8
    for frames in (20, 43, 47, 52, 70, 84, 88):
        path = recording(tmp_path / "yard.ts", faint_alarm_then_incident[:frames])
        screen.run([path], service.options(out=tmp_path / "grown"))
    sent = [list(request.jpegs) for request in service.received]
    assert len(sent) == len({tuple(jpegs) for jpegs in sent})
    screen.run([path], service.options(out=tmp_path / "undisturbed"))
    final = jpegs_of(tmp_path / "grown")
    assert final == jpegs_of(tmp_path / "undisturbed") and len(final) == 2
    assert all(jpegs in sent for jpegs in final)
    assert min(brightness(service.received[-2])) > 200


def test_two_incidents_that_end_in_the_same_blue_screen_are_two_events(service, tmp_path):
    for seed in (1, 2):
        frames = [scene(seed) + np.uint8([230, 0, 0])] * 5 + [0 * scene()]
        frames += [0 * scene() + np.uint8([0, 0, 255])] + [scene(seed)] * 20
        write_video(
            tmp_path / f"yard/{seed}.mp4",
            [n / 3 for n in range(len(frames))],
            rate=3,
            draw=lambda second, frames=frames: frames[round(3 * second)],
            quality="0",
        )
    screen.run([tmp_path / "yard"], service.options(out=tmp_path))
    first, second = service.received
    assert first.jpegs != second.jpegs


@pytest.mark.parametrize("events", [1, 2, 4, 30])
def test_all_of_a_videos_events_together_weigh_no_more_than_the_video(tmp_path, events):
    backdrop = scene().repeat(2, 0).repeat(2, 1)
    path = write_video(
        tmp_path / "a.mp4",
        [n / 3 for n in range(24 * events)],
        rate=3,
        draw=lambda second: backdrop + np.uint8([230 if second % 8 < 2.5 else 80, 0, 0]),
        quality="5",
    )
    offline(write_lamp_gate(tmp_path / "hub", vlm_frames=7, vlm_size=128), tmp_path, path)
    jpegs = jpegs_of(tmp_path)
    assert len(jpegs) == events and all(jpegs)
    weight = sum(len(jpeg) for event in jpegs for jpeg in event)
    assert weight <= path.stat().st_size or {len(event) for event in jpegs} == {1}
    assert events > 2 or weight <= path.stat().st_size


@needs_shared
def test_real_videos_send_no_more_than_their_size(tmp_path):
    hub = write_lamp_gate(tmp_path / "hub", vlm_frames=8, vlm_size=512, motion=True, threshold=0.99)
    offline(hub, tmp_path, SHARED / "data/ucf-sample/videos", rule="fixed")
    flagged = [line for line in lines(tmp_path) if line["status"] == "flagged"]
    assert max(len(line["segments"]) for line in flagged) > 1
    for line in flagged:
        files = [tmp_path / picture for one in line["segments"] for picture in one["pictures"]]
        assert sum(map(os.path.getsize, files)) <= os.path.getsize(line["video"])


def test_a_deleted_event_does_not_drop_the_videos_others(service, tmp_path):
    path = lamp(tmp_path / "yard/a.mp4", [(0, 2), (20, 22)], 30)
    screen_while_the_vlm_is_away(service, path, tmp_path)
    shutil.rmtree((tmp_path / lines(tmp_path)[-1]["segments"][0]["pictures"][0]).parent)
    path.unlink()
    with pytest.raises(Refusal, match="1 errors"):
        screen.run([path.parent], service.options(out=tmp_path))
    last = lines(tmp_path)[-1]
    assert [one.get("predicted") for one in last["segments"]] == [None, "Violence"]
    assert "pictures are gone" in last["error"] and not list(tmp_path.glob("outbox/*"))


@pytest.mark.parametrize("first_picture_becomes", [f"{storage.PARTIAL}x", "../../../evidence"])
def test_pictures_go_after_a_kill_or_a_move(hub, tmp_path, first_picture_becomes):
    out = tmp_path / "out"
    offline(hub, out, tmp_path / "cams")
    (first,) = out.glob("events/*/00.jpg")
    first.rename(first.parent / first_picture_becomes)
    assert pictures_left(out)
    offline(hub, out, tmp_path / "cams", keep_days=0)
    assert not pictures_left(out)


@pytest.mark.parametrize("place", [".", "outbox", "events", f"events/{storage.fingerprint()}"])
def test_a_file_that_a_kill_left_half_written_goes_at_the_next_start(hub, tmp_path, place):
    out = tmp_path / "out"
    script = (
        "import os, sys, fedgate; from pathlib import Path; from fedgate.runtime import storage\n"
        "os.fsync = lambda _: os._exit(0)\n"
        "storage.write(Path(sys.argv[1]), 'half')"
    )
    subprocess.run([sys.executable, "-c", script, out / place / "file"], cwd=ROOT, check=True)
    (leftover,) = (out / place).iterdir()
    offline(hub, out, tmp_path / "cams")
    assert not leftover.exists()


def test_an_answered_events_pictures_go_while_another_of_its_video_waits(service, tmp_path):
    path = lamp(tmp_path / "a.mp4", [(0, 2), (20, 22)], 30)
    service.http.intervene = lambda request: len(service.http.requests) == 1 and (500, {})
    with pytest.raises(Refusal, match="1 pending"):
        screen.run([path], service.options(out=tmp_path / "out", keep_days=0))
    assert len(list(tmp_path.glob("out/events/*/"))) == 1


def test_old_pictures_go_on_a_full_disk(hub, tmp_path, monkeypatch):
    def full(*_):
        assert not pictures_left(tmp_path / "out")  # they went before the first write
        raise OSError("the disk is full")

    offline(hub, tmp_path / "out", tmp_path / "cams")
    for picture in pictures_left(tmp_path / "out"):
        os.utime(picture, (0, 0))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError):
        offline(hub, tmp_path / "out", lamp(tmp_path / "new.mp4"))


def test_a_watcher_that_keeps_no_pictures_deletes_them_as_it_goes(hub, tmp_path, start):
    out = tmp_path / "out"
    model = hub / "model.safetensors"
    node = start("screen", "cams", model=model, out=out, keep_days=0, watch=True, settle=0)
    node.says("possible incident")
    eventually(lambda: not list(out.glob("events/*/")))
    assert node.process.poll() is None


def test_the_report_counts_an_event_once_if_the_log_was_rotated_while_it_waited(service, tmp_path):
    screen_while_the_vlm_is_away(service, tmp_path / "cams", tmp_path)
    (tmp_path / "decisions.jsonl").unlink()
    screen.run([tmp_path / "cams"], service.options(out=tmp_path))
    report.build(tmp_path)
    (row,) = table(tmp_path / "events.csv")
    assert (row["class"], row["frames_sent"]) == ("Violence", "2")


def test_the_report_tells_waiting_events_from_those_of_another_gate(service, hub, tmp_path):
    path = recording(tmp_path / "a.mp4", [230] * 8 + [80] * 40 + [125] * 8)
    screen_while_the_vlm_is_away(service, path, tmp_path)
    offline(write_lamp_gate(tmp_path / "strict", threshold=0.99), tmp_path, path, rule="fixed")
    assert len(lines(tmp_path)[-1]["segments"]) == 1
    screen.run([path], service.options(out=tmp_path))
    report.build(tmp_path)
    assert [row["frames_sent"] for row in table(tmp_path / "events.csv")] == ["2", "2"]


def test_a_videos_last_line_is_its_state_when_a_rule_comes_back(tmp_path):
    hub = write_lamp_gate(tmp_path / "hub", threshold=1.0)
    path = lamp(tmp_path / "a.mp4", [(0, 2)])
    for rule in ("conformal", "fixed", "conformal"):
        offline(hub, tmp_path, path, rule=rule)
    assert [line["status"] for line in lines(tmp_path)] == ["flagged", "kept", "flagged"]


def test_what_was_unseen_is_not_on_the_line_of_every_step(service, tmp_path):
    path = lamp(tmp_path / "a.mp4", [(0, 2), (20, 22)], 30, covered=[(10, 12)])
    screen.run([path], service.options(out=tmp_path))
    assert ["unseen" in line for line in lines(tmp_path)] == [True, *[False] * 4, True]


@pytest.mark.parametrize(
    "rule, threshold", [("fixed", 0.8), ("conformal", 0.6225), ("sensitive", 0.4525)]
)
def test_the_report_gives_the_threshold_and_the_seconds_that_the_pictures_show(
    tmp_path, rule, threshold
):
    hub = write_lamp_gate(tmp_path / "hub", threshold=0.8, temperature=1.2, p_low=0.5, h_low=0.69)
    path = recording(tmp_path / "a.mp4", [170] * 24 + [230] * 8 + [170] * 24)
    offline(hub, tmp_path, path, rule=rule)
    report.build(tmp_path)
    (row,) = table(tmp_path / "events.csv")
    assert float(row["threshold"]) == pytest.approx(threshold, abs=1e-4)
    text = (tmp_path / "report.md").read_text()
    assert "from 0.0 to 18.7 s" in text and "The pictures show 8.3 to 9.7 s" in text
    assert f"the threshold is {threshold:.2f}" in text


def test_what_an_earlier_release_judged_is_gated_again(hub, tmp_path, monkeypatch):
    offline(hub, tmp_path, tmp_path / "cams")
    monkeypatch.setattr(screen, "VERSION", "later")
    offline(hub, tmp_path, tmp_path / "cams")
    assert [line["status"] for line in lines(tmp_path)] == ["flagged", "kept"] * 2


def test_events_that_wait_are_not_sent_once_a_later_verdict_keeps_the_video(hub, tmp_path):
    path = tmp_path / "cams/bright.mp4"
    with model_server() as http, serving(hub, vlm=http.url, threshold=1.0) as service:
        http.listing = {"data": []}
        with pytest.raises(Refusal, match="1 pending"):
            screen.run([path], service.options(out=tmp_path))
        screen.run([path], service.options(out=tmp_path, rule="fixed"))
        http.listing = None
        screen.run([path], service.options(out=tmp_path, rule="fixed"))
    assert [line["status"] for line in lines(tmp_path)] == ["pending", "kept"]
    assert not service.received


def test_a_late_answer_for_overwritten_footage_does_not_replace_the_new_verdict(service, tmp_path):
    path = tmp_path / "cams/bright.mp4"
    screen_while_the_vlm_is_away(service, path, tmp_path)
    shutil.copyfile(tmp_path / "cams/dark.mp4", path)
    screen_while_the_vlm_is_away(service, path, tmp_path)  # the old footage's event still counts
    for _ in range(2):
        screen.run([path], service.options(out=tmp_path))
    statuses = [line["status"] for line in lines(tmp_path) if line["status"] != "pending"]
    assert statuses == ["kept", "classified"]
    report.build(tmp_path)
    assert "Videos: 1 kept." in (tmp_path / "report.md").read_text()


def test_the_report_is_grouped_by_when_the_recordings_were_made(service, tmp_path):
    for name, seconds in (("a", 1_798_800_000), ("b", 1_798_450_000)):
        os.utime(lamp(tmp_path / f"yard/{name}.mp4", [(0, 2)]), (seconds, seconds))
    screen.run([tmp_path / "yard"], service.options(out=tmp_path))
    report.build(tmp_path)
    modified = [row["modified"] for row in table(tmp_path / "events.csv")]
    assert modified == ["2027-01-01T10:40:00+00:00", "2026-12-28T09:26:40+00:00"]
    text = (tmp_path / "report.md").read_text()
    assert "| 2027-01-01 | 1 |" in text and "| 2026-12-28 | 1 |" in text


def test_a_videos_record_is_written_once_however_many_events_it_has(service, tmp_path, monkeypatch):
    monkeypatch.setattr(outbox, "write_record", write := Mock(wraps=outbox.write_record))
    path = lamp(tmp_path / "a.mp4", [(8 * n, 8 * n + 2) for n in range(5)], 40)
    screen.run([path], service.options(out=tmp_path))
    assert (len(service.received), write.call_count) == (5, 1)
