"""--role all, from footage to report."""

import json
import os
import re
import shutil
import signal
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    TINY,
    eventually,
    in_one_process,
    model_server,
    same_weights,
    serving,
    table,
    tiny,
)
from pytest import approx
from test_screen import lines

import fedgate
from fedgate import clips, partition, train
from fedgate.beyond import fusion
from fedgate.beyond.precision import CPU
from fedgate.config import SYSTEMS, Refusal
from fedgate.experiment import compare, deal, run, trainings
from fedgate.model import BACKBONE
from fedgate.runtime import models
from fedgate.screening import run as screen
from fedgate.screening import sight


def rows(out, system):
    return table(out / f"predictions/{system}.csv")


def trained(out, name="f-binary"):
    (file,) = out.glob(f"models/{name}-*/model.safetensors")
    return file


@pytest.fixture
def experiment(scenes, tmp_path):
    """Runs --role all in this process."""

    def run_all(**changes):
        own = {"data": scenes.data, "cache": scenes.cache, "out": tmp_path / "out", "device": "cpu"}
        given = TINY | own | {"threads": 1, "precision": "float32"} | changes
        run.run(
            given.pop("preset"), {name: value for name, value in given.items() if value is not None}
        )
        return given["out"]

    return run_all


def test_all_systems_then_reruns_then_screening(
    start, experiment, scenes, tmp_path, monkeypatch, capsys
):
    out = tmp_path / "out"
    with model_server() as http:
        own = {"vlm": http.url, "platt": True}
        node = start("all", **TINY | own, data=scenes.data, cache=scenes.cache, out=out)
        assert "about 0:0" in node.ends(0).output
        results, report = (out / "results.json").read_text(), (out / "report.md").read_text()
        assert list(json.loads(results)["systems"]) == list(SYSTEMS)
        assert len(list((out / "models").iterdir())) == 4
        assert all(f"## Table {n}. " in report for n in ("I", "II", "III", "IV", "V"))
        assert "Not run" not in report
        assert report.count("](figures/") == len(list((out / "figures").iterdir())) == 5
        gate, hybrid = rows(out, "f-binary"), rows(out, "f-hybrid")
        assert {row["sent"] for row in gate} == {"0", "1"}
        for first, both in zip(gate, hybrid, strict=True):
            assert both["predicted"] == {"0": "NormalVideos", "1": "Violence"}[first["sent"]]
            assert both["score_NormalVideos"] == first["score_NormalVideos"]
            assert (both["bytes_sent"] == "0") == (first["sent"] == "0")
            assert len(both["shown_at"].split()) == 2 * int(first["sent"])
            assert first["path"].startswith(str(scenes.data)) and first["path"].endswith(
                first["video"]
            )
        windows = table(out / "windows/f-binary.csv")
        for row in gate:
            its = [window for window in windows if window["video"] == row["video"]]
            assert row["highest_at"] == max(its, key=lambda one: float(one["score"]))["start"]
        assert [(row["start"], row["end"]) for row in windows[:3]] == [
            ("0.0", "2.333"),
            ("2.667", "5.0"),
            ("4.333", "6.667"),
        ]
        assert (
            len(windows) == 3 * len(gate)
            and "score_Violence" in table(out / "windows/f-multi.csv")[0]
        )

        # Screening the same videos with the same gate decides the same, where it need not help.
        monkeypatch.setattr(sight, "DIM", 0)
        with serving(shutil.copytree(trained(out).parent, tmp_path / "hub/binary"), **own) as hub:
            screen.run(
                [scenes.data / "Test"],
                hub.options(device="cpu", precision="float32", out=tmp_path / "site"),
            )
        screened = {x["video"].rsplit("/", 1)[1]: x["status"] for x in lines(tmp_path / "site")}
        assert screened == {
            row["video"]: {"0": "kept", "1": "classified"}[row["sent_conformal"]] for row in gate
        }

        monkeypatch.setattr(trainings.Training, "fit", lambda *_: pytest.fail("trained again"))
        asked = len(http.requests)
        experiment(**own)
        assert (out / "results.json").read_text() == results and not (out / "earlier").exists()
        assert len(http.requests) == asked
        other = experiment(
            **own, systems="f-hybrid", out=tmp_path / "other", trained=tmp_path / "hub"
        )
        assert rows(other, "f-hybrid") == hybrid
        # Kept videos are not shown.
        assert len(http.requests) - asked == sum(row["sent"] == "1" for row in hybrid)
        with pytest.raises(Refusal, match="had other videos"):
            experiment(**own, systems="f-hybrid", trained=tmp_path / "hub", alpha=100)

        # The saved gate alone, with no training videos and no training flags.
        unset = dict.fromkeys(["rounds", "frames", "max_miss", "vlm_size", "vlm_frames"]) | {
            "preset": "paper",
            "vlm": http.url,
        }
        saved = experiment(
            **unset, model=trained(out), data=scenes.data / "Test", out=tmp_path / "saved"
        )
        assert (rows(saved, "f-binary"), rows(saved, "f-hybrid")) == (gate, hybrid)
        with pytest.raises(Refusal, match="--max-miss 0.3, not 0.5"):
            experiment(model=trained(out), max_miss=0.5)

    # Another run's results move aside, whole.
    experiment(systems="f-binary", threshold=0.0)
    assert [file.name for file in (out / "predictions").iterdir()] == ["f-binary.csv"]
    assert {row["sent"] for row in rows(out, "f-binary")} == {"1"}
    assert (out / "earlier/1/results.json").read_text() == results and rows(
        out / "earlier/1", "f-hybrid"
    ) == hybrid
    data = shutil.copytree(scenes.data, tmp_path / "data")
    shutil.copy(
        data / "Test/Violence/ViolenceTest000_0.png", data / "Train/Violence/ViolenceTrain000_0.png"
    )
    for changes in [{"data": data}, {"lr": 0.001}]:
        with pytest.raises(pytest.fail.Exception, match="trained again"):
            experiment(systems="f-binary", **changes)


def test_a_narrower_run_does_not_report_the_systems_of_an_earlier_one(experiment):
    with model_server() as http:
        experiment(systems="f-binary,f-hybrid", vlm=http.url, in_process=True, rounds=1)
        out = experiment(systems="f-binary", vlm=http.url, in_process=True, rounds=1)
    assert list(json.loads((out / "results.json").read_text())["systems"]) == ["f-binary"]
    assert (out / "earlier/1/predictions/f-hybrid.csv").exists()


def test_fusing_adds_two_distributions_over_the_anomalies():
    model = np.array([[0.3, 0.2, 0.5], [0.3, 0.2, 0.5], [0, 0, 1]])
    vlm = np.array([[0.2, 0.8, 0], [0, 0, 0], [0, 0, 0]])
    assert fusion.fuse(model, vlm) == approx(np.array([[0.2, 0.3, 0.5], model[1], model[2]]))


@pytest.mark.parametrize("reply", ["C", "Hm"])
def test_f_fused_sends_what_its_model_does_not_call_normal(experiment, reply):
    with model_server() as http:
        http.choice = {"message": {"content": reply}}
        systems = "vlm,f-multi,f-hybrid,f-fused"
        out = experiment(
            systems=systems, vlm=http.url, refit=True, in_process=True, rounds=8, alpha=100
        )
    pairs = list(zip(rows(out, "f-multi"), rows(out, "f-fused"), strict=True))
    for model, fused in pairs:
        is_sent = model["predicted"] != "NormalVideos"
        assert fused["sent"] == str(int(is_sent))
        assert fused["predicted"] == (
            "Violence" if is_sent and reply == "C" else model["predicted"]
        )
    sent = sum(fused["sent"] == "1" for _, fused in pairs)
    results = json.loads((out / "results.json").read_text())
    assert 0 < sent < len(pairs)
    assert results["systems"]["f-fused"]["no_answer"] == (0 if reply == "C" else sent)
    assert ("own class stands" in (out / "report.md").read_text()) == (reply == "Hm")
    others = {name.split(" - ")[1] for name in results["differences"] if name.startswith("f-fused")}
    assert others == {"vlm", "f-multi", "f-hybrid"}


def test_in_process_equals_grpc_and_python_gets_the_same_verdicts(experiment, scenes, tmp_path):
    over_grpc = experiment(systems="f-binary", out=tmp_path / "grpc")
    in_process = experiment(systems="f-binary", in_process=True)
    assert trained(over_grpc).read_bytes() == trained(in_process).read_bytes()
    assert rows(over_grpc, "f-binary") == rows(in_process, "f-binary")
    assert list(trained(over_grpc).parent.glob("keys")) and not list(
        trained(in_process).parent.glob("keys")
    )
    (row,) = [row for row in rows(in_process, "f-binary") if row["video"] == "ViolenceTest000"]
    verdict = fedgate.load(trained(in_process), device="cpu", precision="float32").judge(
        scenes.data / "Test/Violence"
    )
    assert (verdict.score, verdict.send) == (
        float(row["score_Anomaly"]),
        row["sent_conformal"] == "1",
    )
    listed = [
        row
        for row in table(in_process / "windows/f-binary.csv")
        if row["video"] == "ViolenceTest000"
    ]
    for window, row in zip(verdict.windows, listed, strict=True):
        assert window == approx([float(row[name]) for name in ("start", "end", "score")], abs=1e-3)


def test_an_interrupted_centralized_training_resumes_to_the_same_bytes(
    experiment, tmp_path, monkeypatch
):
    whole = experiment(systems="c-binary", out=tmp_path / "whole")
    rounds, real = [], train.Trainer.local_epochs

    def interrupted_once(trainer, round_, *rest):
        if len(trainer.videos) > trainer.recipe.batch:  # not the estimate's step
            rounds.append(round_)
            if len(rounds) == 3:
                raise KeyboardInterrupt
        return real(trainer, round_, *rest)

    monkeypatch.setattr(train.Trainer, "local_epochs", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        experiment(systems="c-binary")
    resumed = experiment(systems="c-binary")
    assert rounds == [0, 1, 2, 2]
    assert same_weights(
        *(models.read_model(trained(out, "c-binary")).weights for out in (whole, resumed))
    )


def test_a_partition_of_ones_own(experiment, scenes, tmp_path):
    names = [video.name for video in scenes.pool]
    (tmp_path / "site-0.txt").write_text("\n".join(names[::2]))
    (tmp_path / "site-1.txt").write_text("\n".join(names[1::2]))
    out = experiment(systems="f-binary", sites=tmp_path, in_process=True, rounds=1)
    assert json.loads((out / "run.json").read_text())["sites"] == [[3, 3, 3, 3, 8]] * 2
    assert (trained(out).parent / "site-1.txt").read_text().split() == names[1::2]
    (tmp_path / "site-2.txt").write_text(names[0])
    with pytest.raises(Refusal, match="site-0.txt and in .*site-2.txt"):
        experiment(systems="f-binary", sites=tmp_path)


def test_a_site_alone_trains_on_its_own_videos_only(experiment, scenes, monkeypatch):
    seen, real = [], train.centralized
    monkeypatch.setattr(
        train,
        "centralized",
        lambda pooled, *rest: seen.append(pooled.videos) or real(pooled, *rest),
    )
    out = experiment(systems="alone,f-binary", in_process=True, rounds=1)
    for videos, site in zip(seen, scenes.sites, strict=True):
        assert {video.name for video in videos} <= {video.name for video in site}
    assert len({rows(out, f"site-{n}-binary")[0]["score_Anomaly"] for n in range(3)}) == 3
    assert "| site-2-binary - f-binary |" in (out / "report.md").read_text()


@pytest.fixture
def clone(start, scenes, tmp_path):
    """A copy of the code to edit, with the diffs of docs/recipes.md."""
    unwanted = shutil.ignore_patterns(".*", "runs", "fedgate-cache", "data")
    root = shutil.copytree(ROOT, tmp_path / "copy", ignore=unwanted)
    diffs = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)
    usual = TINY | {"data": scenes.data, "cache": scenes.cache, "systems": "f-binary"}

    def apply(patch):
        command = ["git", "apply", "--recount", "--unidiff-zero"]
        subprocess.run(command, input=patch, cwd=root, text=True, check=True)

    return SimpleNamespace(
        root=root,
        apply=apply,
        run=lambda **more: start("all", root=root, **usual | {"in_process": True} | more),
        **dict(zip(["backbone", "fedprox", "fedavgm", "fedbn", "cuda_graphs"], diffs, strict=True)),
    )


def test_the_recipes_for_a_network_and_a_loss_work_and_train_again(clone, tmp_path):
    # Over 32 MiB, too, and with buffers of its own.
    wide = "Linear(16, 600_000), nn.utils.spectral_norm(nn.Linear(600_000, classes))"
    clone.apply(clone.backbone.replace("Linear(16, classes)", wide))
    clone.run(rounds=1, in_process=False).ends(0)
    assert "CNN: Tiny" in (tmp_path / "runs/all/report.md").read_text()
    for file in ("experiment/report.py", "screening/judge.py"):
        (clone.root / file).write_text(f"{(clone.root / file).read_text()}EDITED = True\n")
    again = clone.run(rounds=1, segment=3).ends(0).output
    assert "already trained" in again and "round 1/1" not in again
    assert models.read_model(trained(tmp_path / "runs/all")).recipe.segment == 3
    clone.apply(clone.fedprox)
    assert "round 1/1: loss" in clone.run(rounds=1).ends(0).output
    first, second = map(models.read_model, tmp_path.glob("runs/all/models/*/model.safetensors"))
    assert not same_weights(first.weights, second.weights)
    with pytest.raises(Refusal, match="another network than LiteCNN3D"):
        fedgate.load(next(tmp_path.glob("runs/all/models/*/model.safetensors")), "fixed")


def test_the_recipe_for_a_gpu_applies_and_trains(clone):
    clone.apply(clone.cuda_graphs)
    # Compiling for a CPU takes minutes, so torch is told to skip that step.
    clone.run(rounds=1, env=os.environ | {"TORCH_COMPILE_DISABLE": "1"}).ends(0)


def test_fedavgm_resumes_with_its_momentum(clone, tmp_path, scenes):
    clone.apply(clone.fedavgm)
    clone.run(rounds=4, out="whole").ends(0)
    clone.run(rounds=4, out="killed", in_process=False).says("round 3/4: loss").kill()
    clone.run(rounds=4, out="killed").says("resuming after round").ends(0)
    whole, resumed = (
        models.read_model(trained(tmp_path / out)).weights for out in ("whole", "killed")
    )
    assert same_weights(whole, resumed)
    assert not same_weights(
        whole, in_one_process(scenes.sites, tiny(rounds=4), tmp_path / "f").weights
    )


def test_fedbn_in_one_process_equals_grpc(clone, tmp_path, scenes):
    clone.apply(clone.fedbn)
    clone.run(out="one").ends(0), clone.run(out="grpc", in_process=False).ends(0)
    one, grpc = (models.read_model(trained(tmp_path / out)).weights for out in ("one", "grpc"))
    assert same_weights(one, grpc)
    assert not same_weights(one, in_one_process(scenes.sites, tiny(), tmp_path / "f").weights)


def test_the_validation_loss_is_the_global_models_on_the_pooled_videos(experiment, scenes):
    out = experiment(systems="c-binary,f-binary,f-multi", in_process=True, rounds=2)
    losses = json.loads((out / "run.json").read_text())["validation_losses"]
    videos = [one for site in scenes.sites for one in partition.set_aside(site, 0.2, 0)[1]]
    for name, (_, last) in losses.items():
        saved = models.read_model(trained(out, name))
        model = models.restore(saved.weights, saved.recipe, CPU).eval()
        middles = np.stack([video.frames()[6:13:2] for video in videos])
        logits = model(clips.to_input(middles, saved.recipe, CPU.device))
        labels = torch.from_numpy(train.targets(videos, saved.recipe))
        assert last == approx(torch.nn.functional.cross_entropy(logits, labels).item(), abs=1e-5)
    assert list(losses) == ["c-binary", "f-binary", "f-multiclass"]


def test_a_draw_is_the_federated_run_with_the_next_seed(scenes):
    def plan(settings):
        return compare.plan(deal.draw_sites(scenes.pool, settings), settings, BACKBONE)

    settings = tiny(draws=2, systems="c-binary,f-binary", out=scenes.folder)
    jobs = plan(settings)
    assert list(jobs) == [(0, "c-binary"), (0, "f-binary"), (1, "f-binary")]
    assert jobs[0, "c-binary"].videos == jobs[0, "f-binary"].videos != jobs[1, "f-binary"].videos
    later = plan(settings._replace(recipe=replace(settings.recipe, seed=1)))
    assert jobs[1, "f-binary"].folder == later[0, "f-binary"].folder


def descendants(pid):
    children = subprocess.run(
        ["pgrep", "-P", str(pid)], capture_output=True, text=True
    ).stdout.split()
    return [one for child in children for one in [child, *descendants(child)]]


@pytest.mark.parametrize("end", ["interrupt", "kill", "a site dies"])
def test_no_process_is_left_behind(start, scenes, tmp_path, end):
    def alive():
        states = subprocess.run(
            ["ps", "-o", "stat=", "-p", ",".join(children)], capture_output=True, text=True
        )
        return [state for state in states.stdout.split() if not state.startswith("Z")]

    settings = TINY | {"data": scenes.data, "cache": scenes.cache, "rounds": 500, "clients": 1}
    node = start("all", systems="f-binary", **settings).says("site-0 joined")
    children = descendants(node.process.pid)
    assert alive()
    if end == "a site dies":
        subprocess.run(["kill", "-9", max(children, key=int)])
        assert "site-0 ended early" in node.ends(1).output
    else:
        node.process.send_signal(signal.SIGINT if end == "interrupt" else signal.SIGKILL)
        node.ends(130 if end == "interrupt" else -9)
    eventually(lambda: not alive())


@pytest.mark.parametrize(
    "changes, message",
    [
        (
            {"validation": 0, "systems": "f-hybrid-sensitive"},
            "needs normal and anomalous validation",
        ),
        ({"vlm": "/no/such/model"}, "cannot be had"),
        ({"vlm": "none", "systems": "f-hybrid"}, "none of these"),
        ({"clients": 50}, "left a site empty"),
        ({"device": "cuda:99"}, "not on this machine"),
    ],
)
def test_refusals_come_before_training(experiment, tmp_path, changes, message):
    with model_server() as http, pytest.raises(Refusal, match=message):
        experiment(**{"vlm": http.url} | changes)
    assert not (tmp_path / "out/models").exists()


def test_trained_models_keep_their_classes_and_their_policy(tmp_path):
    stored = tiny(classes=ROOT / "examples/fights.toml", platt=True)
    models.Checkpoint({}, *stored[:2]).write(tmp_path / "binary/checkpoint.safetensors")
    assert run.own_settings("paper", {"trained": tmp_path})[:2] == stored[:2]
