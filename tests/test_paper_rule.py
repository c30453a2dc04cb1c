"""--rule paper and --rule paper-sensitive: a site judges the whole video, as the paper's hybrid does."""

import gc
import os
import shutil
import tracemalloc

import numpy as np
import pytest
from helpers import run_experiment, table, write_video
from lamps import lamp, lines, offline, scene, states, write_lamp_gate
from PIL import Image

import fedgate
from fedgate.config import Refusal
from fedgate.footage.listing import Source
from fedgate.footage.reader import Reader


def load(hub, rule="paper"):
    return fedgate.load(hub / "model.safetensors", rule, device="cpu")


def test_a_short_event_is_averaged_away_and_a_long_one_sends_even_frames(hub, tmp_path):
    short = lamp(tmp_path / "short.mkv", [(10, 13)], 60)
    assert not load(hub).judge(short).send
    assert load(hub, "fixed").judge(short).send
    (event,) = load(hub).judge(lamp(tmp_path / "long.mkv", [(0, 40)], 60)).events
    assert (event.start, event.end, event.frames) == (0, 60, [14.667, 44.667])


def test_only_the_sensitive_rule_sends_a_borderline_video(tmp_path):
    hub = write_lamp_gate(tmp_path, temperature=1.2, p_low=0.2, h_low=0.69)
    path = lamp(tmp_path / "calm.mp4")
    assert 0.2 < load(hub).judge(path).score < 0.5
    assert [load(hub, rule).judge(path).send for rule in ("paper", "paper-sensitive")] == [0, 1]


@pytest.mark.parametrize("more", [{}, {"motion": True}, {"vlm_focus": True}])
def test_dark_slow_and_small_videos_get_the_experiments_scores_and_pictures(
    tmp_path, service, more
):
    hub = write_lamp_gate(tmp_path / "gate", threshold=0.0, vlm_frames=8, **more)
    data = tmp_path / "data/Fighting"
    dark_red = np.uint8(0.1 * scene()) + np.uint8([[[25, 0, 0]] * 32 + [[0, 0, 0]] * 32])
    write_video(data / "dark.mp4", draw=lambda _: dark_red)
    lamp(data / "slow.mp4", [(3, 5)], seconds=20, rate=1)
    write_video(data / "small.mp4", rate=3, draw=lambda _: scene(), quality="40")
    given = dict.fromkeys(["rounds", "frames", "max_miss", "vlm_size", "vlm_frames"])
    places = {"data": data.parent, "cache": tmp_path / "cache", "out": tmp_path / "all"}
    run_experiment(**given, **places, model=hub / "model.safetensors", vlm=service.http.url)
    offline(hub, tmp_path, data, rule="paper")
    for row in table(tmp_path / "all/predictions/f-hybrid.csv"):
        line = states(tmp_path)[f"{row['video']}.mp4"]
        (event,) = line["segments"]
        assert line["score"] == pytest.approx(1 - float(row["score_NormalVideos"]), abs=1e-9)
        assert event["frames"] == list(map(float, row["shown_at"].split()))
        size = sum((tmp_path / picture).stat().st_size for picture in event["pictures"])
        assert size == int(row["bytes_sent"])
    assert size > (data / "small.mp4").stat().st_size  # there is no budget


@pytest.mark.parametrize("damage", ["covered", "cut", "empty"])
def test_what_cannot_be_seen_is_not_called_normal(hub, tmp_path, damage):
    path = lamp(tmp_path / "a.mkv", seconds=60, covered=[(1, 60)] if damage == "covered" else [])
    if damage != "covered":
        os.truncate(path, path.stat().st_size // 3 if damage == "cut" else 0)
    with pytest.raises(Refusal, match="cannot confirm"):
        load(hub).judge(path)


def test_a_video_that_is_replaced_between_the_two_passes_sends_nothing(hub, tmp_path, monkeypatch):
    path, calm = lamp(tmp_path / "ring.ts", [(0, 20)], 20), lamp(tmp_path / "calm.ts", seconds=20)
    real = Reader.frames_at
    monkeypatch.setattr(Reader, "frames_at", lambda *a: shutil.copyfile(calm, path) and real(*a))
    with pytest.raises(Refusal, match="1 errors"):
        offline(hub, tmp_path, path, rule="paper")
    assert "changed while it was read" in lines(tmp_path)[-1]["error"]
    assert not list(tmp_path.rglob("*.jpg"))


def test_memory_does_not_follow_the_videos_length(hub, tmp_path):
    gate, alive = load(hub), []
    reader = Reader(Source(lamp(tmp_path / "long.mkv", [(0, 600)], 600)), 3)
    tracemalloc.start()
    gate.screen(
        reader, lambda _: alive.append(sum(type(x) is Image.Image for x in gc.get_objects()))
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert alive[0] < 1800 / 10
    assert peak < 1800 * 64 * 64 * 3 / 2
