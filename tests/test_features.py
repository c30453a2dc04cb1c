"""examples/features.py, on a small made-up copy of its public folder, and on the real one."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import answers
import numpy as np
import pytest
import ucf
from helpers import ROOT, SHARED, assert_refused_in_one_line, needs_shared, run_command, table
from pytest import approx
from sklearn.metrics import roc_auc_score

from fedgate.config import Classes
from fedgate.metrics import NO_LABEL
from fedgate.systems import Predictions


def features(root, out, *flags):
    return run_command(sys.executable, ROOT / "examples/features.py", root, "--out", out, *flags)


@pytest.fixture
def clone(tmp_path):
    """In an anomaly, segments 8 to 15 differ from the rest."""
    rng = np.random.default_rng(0)
    for number, category in enumerate(["Arson", "Robbery", "Normal_Videos_event"]):
        (folder := tmp_path / "all_rgbs" / category).mkdir(parents=True)
        for n in range(12):
            rows = rng.random((32, 1024), np.float32)
            rows[8:16, 50 * number : 50 * number + 50] += number < 2
            np.save(folder / f"{category}{n:03}_x264.mp4.npy", rows)
    anomalies = "Arson/Arson000_x264.mp4|320|[81, 160]\r\n"
    anomalies += "Robbery/Robbery000_x264.mp4|640|[161, 200, 241, 320]\n\n"
    (tmp_path / "test_anomalyv2.txt").write_text(anomalies)
    (tmp_path / "test_normalv2.txt").write_text(
        "Normal_Videos_event/Normal_Videos_event000_x264.mp4 96 -1"
    )
    return tmp_path


def test_frame_auc_agrees_with_sklearn(clone):
    done = features(
        clone, clone / "out", "--refit", "--draws", "2", "--clients", "2", "--rounds", "5"
    )
    assert "Destruction has 11 training videos, not UCF-Crime's 70" in done.stdout, done.stderr
    results = json.loads((clone / "out/results.json").read_text())
    assert list(results["systems"]) == ["c-binary", "f-binary", "c-multi", "f-multi"]
    events = {"Arson": [(80, 160)], "Robbery": [(160, 200), (240, 320)], "Normal_Videos_event": []}
    labels, scores = [], []
    for row in table(clone / "out/windows/f-binary.csv"):
        for frame in range(round(30 * float(row["start"])), round(30 * float(row["end"]))):
            labels.append(any(a <= frame < b for a, b in events[row["video"][:-8]]))
            scores.append(float(row["score"]))
    assert results["systems"]["f-binary"]["frame_auc"] == approx(
        roc_auc_score(labels, scores), abs=1e-3
    )
    assert len(results["draws"]["c-binary"]["frame_auc"]["each"]) == 2
    assert len(done.stdout.splitlines()) < 20  # for eight trainings


@pytest.mark.parametrize(
    "file, spoil",
    [
        ("all_rgbs/Arson/Arson003_x264.mp4.npy", lambda path: np.save(path, np.ones((16, 1024)))),
        (
            "all_rgbs/Arson/Arson003_x264.mp4.npy",
            lambda path: path.write_text("version https://git-lfs"),
        ),
        ("all_rgbs/Arson/Arson000_x264.mp4.npy", Path.unlink),
        ("test_normalv2.txt", Path.unlink),
    ],
)
def test_a_bad_or_missing_file_is_named(clone, file, spoil):
    spoil(clone / file)
    assert_refused_in_one_line(features(clone, clone / "out"), Path(file).name)


@needs_shared
def test_on_ucf_crime_local_class_weights_collapse_and_the_refit_does_not(tmp_path):
    def f1(*flags):
        features(
            SHARED / "data/ucf-i3d", tmp_path, "--systems", "f-multi", *flags
        ).check_returncode()
        return json.loads((tmp_path / "results.json").read_text())["systems"]["f-multi"]["f1"]

    assert f1("--class-weights", "local") < 0.2
    assert f1("--refit") > 0.4
    assert "| f-multi | F1 | 0.048 | 0." in (tmp_path / "report.md").read_text()


@needs_shared
def test_the_recipe_for_comparing_finds_the_effect_of_alpha(tmp_path):
    (tmp_path / "crime_detection").mkdir()
    (tmp_path / "crime_detection/UCF-Crime").symlink_to(SHARED / "data/ucf-i3d")
    (recipe,) = re.findall(
        r"```sh\n(trial\(\).*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL
    )
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"PATH": path}
    recipe = recipe.replace("python ", f"python {ROOT}/")
    subprocess.run(["bash", "-ec", recipe], cwd=tmp_path, env=env, check=True)
    results = json.loads((tmp_path / "runs/comparison/results.json").read_text())
    assert results["differences"]["alpha-1 - alpha-0.1"]["f1"]["ci"][0] > 0


ANSWERS = """\
video,prob_NormalVideos,prob_Destruction,prob_PropertyCrime,prob_Violence,prob_RoadAccidents
Robbery000_x264,.6,.1,.3,0,0
Normal_Videos_event000_x264,1,0,0,0,0
Arson000_x264.mp4,0,.7,.3,0,0"""


def features_with_answers(clone, text):
    (clone / "answers.csv").write_text(text)
    return features(clone, clone / "out", "--answers", clone / "answers.csv")


def test_recorded_answers_are_the_second_stage(clone):
    features_with_answers(clone, ANSWERS).check_returncode()
    alone = table(clone / "out/predictions/vlm.csv")
    hybrid = table(clone / "out/predictions/c-hybrid.csv")
    assert [row["predicted"] for row in alone] == ["Destruction", "NormalVideos", "NormalVideos"]
    for row, if_sent in zip(hybrid, ["Destruction", "", "PropertyCrime"], strict=True):
        assert row["predicted"] == (if_sent if row["sent"] == "1" else "NormalVideos")
    assert "## Table V." in (clone / "out/report.md").read_text()


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("Robbery000", "Robbery001", "the video Robbery000_x264"),
        ("prob_Violence", "prob_Fights", "prob_Violence"),
        (".7", "nan", "prob_Destruction of Arson000_x264"),
        (".7", "-.7", "prob_Destruction of Arson000_x264"),
        (".7", ".9", "Arson000_x264 sum to 1.2"),
    ],
)
def test_a_fault_in_recorded_answers_is_named(clone, old, new, message):
    assert_refused_in_one_line(features_with_answers(clone, ANSWERS.replace(old, new)), message)


@needs_shared
def test_the_published_answers_cover_the_test_split(tmp_path):
    clones = SHARED / "data/recorded-answers"
    answers.main(clones / "VLLM_AnomalyRecognition", clones / "VADTree", tmp_path)
    names = [{row["video"] for row in table(file)} for file in tmp_path.iterdir()]
    assert len(names) == 5 and all(one == names[0] and len(one) == 290 for one in names)


def test_the_study_guesses_the_commonest_anomaly_only_where_an_answer_is_missing():
    classes = Classes(["Destruction", "PropertyCrime", "Violence", "RoadAccidents", "NormalVideos"])
    predicted = np.array([2, NO_LABEL, 4])
    hybrid = Predictions(classes, np.array([2, 0, 4]), predicted, predicted != 4, np.zeros((3, 5)))
    assert ucf.with_guesses(hybrid).predicted.tolist() == [2, 1, 4]
