"""--role all, from footage to report."""

import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    TINY,
    arguments,
    assert_refused_in_one_line,
    copy_of_the_code,
    eventually,
    in_one_process,
    jpegs_in,
    model_server,
    node_starter,
    run_command,
    run_experiment,
    same_weights,
    serving,
    table,
    tiny,
)
from lamps import states
from pytest import approx

import fedgate
from fedgate import clips, partition, train
from fedgate.beyond import fusion
from fedgate.beyond.precision import CPU
from fedgate.config import SYSTEMS, Refusal
from fedgate.experiment import assign_videos, compare, inputs, predictions, trainings
from fedgate.model import BACKBONE
from fedgate.runtime import checkpoints, weights_file
from fedgate.screening import preprocess
from fedgate.screening import run as screen


def rows(out, system):
    return table(out / f"predictions/{system}.csv")


def trained(out, name="f-binary"):
    (file,) = out.glob(f"models/{name}-*/model.safetensors")
    return file


@pytest.fixture
def experiment(scenes, tmp_path, no_plots):
    """Runs --role all in this process, and returns its --out."""

    def run_all(**changes):
        places = {"data": scenes.data, "cache": scenes.cache, "out": tmp_path / "out"}
        machine = {"device": "cpu", "threads": 1, "precision": "float32"}
        settings = places | machine | changes
        run_experiment(**settings)
        return settings["out"]

    return run_all


@pytest.fixture(scope="module")
def full_run(scenes, tmp_path_factory):
    """One real process that has run all systems. Its model server stays up. Tests only read `out`."""
    folder = tmp_path_factory.mktemp("full-run")
    out = folder / "out"
    with model_server() as http, node_starter(folder) as start:
        settings = {"vlm": http.url, "platt": True}
        node = start("all", **TINY | settings, data=scenes.data, cache=scenes.cache, out=out)
        yield SimpleNamespace(out=out, output=node.ends(0).output, http=http, settings=settings)


@pytest.fixture
def copied_run(full_run, tmp_path):
    """A copy of the full run, in the folder where `experiment` runs."""
    return shutil.copytree(full_run.out, tmp_path / "out")


@pytest.fixture
def server_folder(full_run, tmp_path):
    """The full run's federated gate, laid out as --trained expects it."""
    shutil.copytree(trained(full_run.out).parent, tmp_path / "hub/binary")
    return tmp_path / "hub"


class TrainedAgain(Exception):
    pass


@pytest.fixture
def no_training(monkeypatch):
    def fit(_):
        raise TrainedAgain

    monkeypatch.setattr(trainings.Training, "fit", fit)


def test_a_run_estimates_its_time(full_run):
    assert "about 0:0" in full_run.output


def test_all_systems_come_from_four_trainings(full_run):
    results = json.loads((full_run.out / "results.json").read_text())
    assert list(results["systems"]) == list(SYSTEMS)
    assert len(list((full_run.out / "models").iterdir())) == 4


def test_the_report_has_every_table_system_and_plot(full_run):
    report = (full_run.out / "report.md").read_text()
    for number in ("I", "II", "III", "IV", "V"):
        assert f"## Table {number}. " in report
    for system in SYSTEMS:
        assert f"\n| {system} | " in report
    assert report.count("](figures/") == 5
    assert len(list((full_run.out / "figures").iterdir())) == 5


def test_the_hybrid_asks_the_vlm_about_what_its_gate_sends(full_run):
    gate_rows = rows(full_run.out, "f-binary")
    hybrid_rows = rows(full_run.out, "f-hybrid")
    assert {row["sent"] for row in gate_rows} == {"0", "1"}
    for gate, hybrid in zip(gate_rows, hybrid_rows, strict=True):
        is_sent = gate["sent"] == "1"
        assert hybrid["predicted"] == ("Violence" if is_sent else "NormalVideos")
        assert hybrid["score_NormalVideos"] == gate["score_NormalVideos"]
        assert (hybrid["bytes_sent"] != "0") == is_sent
        assert len(hybrid["shown_at"].split()) == (2 if is_sent else 0)


def test_a_prediction_gives_its_videos_path_and_highest_window(full_run, scenes):
    windows = table(full_run.out / "windows/f-binary.csv")
    for row in rows(full_run.out, "f-binary"):
        assert row["path"].startswith(str(scenes.data))
        assert row["path"].endswith(row["video"])
        its_windows = [window for window in windows if window["video"] == row["video"]]
        highest = max(its_windows, key=lambda window: float(window["score"]))
        assert row["highest_at"] == highest["start"]


def test_every_window_is_listed_with_its_times_and_scores(full_run):
    windows = table(full_run.out / "windows/f-binary.csv")
    times = [(window["start"], window["end"]) for window in windows[:3]]
    assert times == [("0.0", "2.333"), ("2.667", "5.0"), ("4.333", "6.667")]
    assert len(windows) == 3 * len(rows(full_run.out, "f-binary"))
    assert "score_Violence" in table(full_run.out / "windows/f-multi.csv")[0]


def test_screening_decides_as_the_experiment_did(
    full_run, server_folder, scenes, tmp_path, monkeypatch
):
    # The experiment does not brighten dim footage.
    monkeypatch.setattr(preprocess, "LOW_CONTRAST", 0)
    with serving(server_folder / "binary", **full_run.settings) as hub:
        options = hub.options(device="cpu", precision="float32", out=tmp_path / "site")
        screen.run([scenes.data / "Test"], options)
    screened = {video: line["status"] for video, line in states(tmp_path / "site").items()}
    status = {"0": "kept", "1": "classified"}
    gate_rows = rows(full_run.out, "f-binary")
    assert screened == {row["video"]: status[row["sent_conformal"]] for row in gate_rows}


@pytest.mark.parametrize(
    "rule, system", [("paper", "f-hybrid"), ("paper-sensitive", "f-hybrid-sensitive")]
)
def test_the_papers_rules_send_what_the_experiments_hybrids_sent(
    full_run, server_folder, experiment, no_training, scenes, tmp_path, rule, system
):
    def pictures(http):
        return sorted(jpegs_in(request) for request in http.requests)

    with model_server() as http:
        out = experiment(vlm=http.url, platt=True, systems=system, trained=server_folder)
        in_the_experiment = pictures(http)
        http.requests.clear()
        with serving(server_folder / "binary", vlm=http.url, platt=True) as hub:
            options = hub.options(
                rule=rule, device="cpu", precision="float32", out=tmp_path / "site"
            )
            screen.run([scenes.data / "Test"], options)
        assert pictures(http) == in_the_experiment != []
    screened = {video: line["predicted"] for video, line in states(tmp_path / "site").items()}
    assert screened == {row["video"]: row["predicted"] for row in rows(out, system)}


def test_the_whole_paper_on_one_page_predicts_as_the_run_over_grpc(full_run, scenes, tmp_path):
    whole_paper = runpy.run_path(str(ROOT / "examples/whole_paper.py"))
    places = {"data": scenes.data, "cache": scenes.cache, "out": tmp_path}
    settings = tiny(**full_run.settings | places, device="cpu", precision="float32", threads=1)
    said = dict(whole_paper["run"](settings))
    assert list(said) == list(SYSTEMS)
    for system, ours in said.items():
        stored = predictions.read(full_run.out / f"predictions/{system}.csv")
        for name in ("label", "predicted", "sent", "scores"):
            assert np.array_equal(getattr(ours, name), getattr(stored, name)), (system, name)


def test_the_whole_paper_prints_a_line_a_system_or_refuses_a_flag(scenes, tmp_path):
    command = [sys.executable, ROOT / "examples/whole_paper.py"]
    flags = arguments(TINY | {"data": scenes.data, "cache": scenes.cache, "rounds": 1})
    lines = run_command(*command, *flags, cwd=tmp_path).stdout.splitlines()
    assert [line.split()[0] for line in lines] == list(SYSTEMS)[:4]
    assert re.fullmatch(r"f-multi +F1 \d\.\d{3}  AUC \d\.\d{3}  sent 0%", lines[-1])
    refused = run_command(*command, *flags, "--draws", 3, cwd=tmp_path)
    assert_refused_in_one_line(refused, "cannot honour --draws")
    assert len(command[1].read_text().splitlines()) <= 120


def test_the_same_command_again_repeats_no_work(full_run, copied_run, experiment, no_training):
    requests_before = len(full_run.http.requests)
    experiment(**full_run.settings)
    assert (copied_run / "results.json").read_text() == (full_run.out / "results.json").read_text()
    assert not (copied_run / "earlier").exists()
    assert len(full_run.http.requests) == requests_before


def test_a_servers_model_gives_the_same_hybrid(full_run, server_folder, experiment, no_training):
    requests_before = len(full_run.http.requests)
    out = experiment(**full_run.settings, systems="f-hybrid", trained=server_folder)
    hybrid_rows = rows(full_run.out, "f-hybrid")
    assert rows(out, "f-hybrid") == hybrid_rows
    videos_sent = sum(row["sent"] == "1" for row in hybrid_rows)
    assert len(full_run.http.requests) - requests_before == videos_sent  # and none that was kept


def test_a_servers_model_of_another_partition_is_refused(
    full_run, server_folder, experiment, no_training
):
    with pytest.raises(Refusal, match="trained on other videos"):
        experiment(**full_run.settings, systems="f-hybrid", trained=server_folder, alpha=100)


def test_a_saved_gate_needs_no_training_videos_or_flags(full_run, scenes, experiment, no_training):
    not_given = dict.fromkeys(["rounds", "frames", "max_miss", "vlm_size", "vlm_frames"])
    out = experiment(
        **not_given,
        preset="paper",
        vlm=full_run.http.url,
        model=trained(full_run.out),
        data=scenes.data / "Test",
    )
    assert rows(out, "f-binary") == rows(full_run.out, "f-binary")
    assert rows(out, "f-hybrid") == rows(full_run.out, "f-hybrid")


def test_a_saved_gate_refuses_a_setting_that_it_was_not_validated_with(full_run, experiment):
    with pytest.raises(Refusal, match="--max-miss 0.3, not 0.5"):
        experiment(model=trained(full_run.out), max_miss=0.5)


def test_the_results_of_another_run_move_aside_whole(full_run, copied_run, experiment, no_training):
    experiment(systems="f-binary", threshold=0.0)
    assert [file.name for file in (copied_run / "predictions").iterdir()] == ["f-binary.csv"]
    assert {row["sent"] for row in rows(copied_run, "f-binary")} == {"1"}
    earlier = copied_run / "earlier/1"
    assert (earlier / "results.json").read_text() == (full_run.out / "results.json").read_text()
    assert rows(earlier, "f-hybrid") == rows(full_run.out, "f-hybrid")


def test_a_changed_training_frame_trains_again(
    copied_run, scenes, experiment, no_training, tmp_path
):
    data = shutil.copytree(scenes.data, tmp_path / "data")
    other_frame = data / "Test/Violence/ViolenceTest000_0.png"
    shutil.copy(other_frame, data / "Train/Violence/ViolenceTrain000_0.png")
    with pytest.raises(TrainedAgain):
        experiment(systems="f-binary", data=data)


def test_a_changed_learning_rate_trains_again(copied_run, experiment, no_training):
    with pytest.raises(TrainedAgain):
        experiment(systems="f-binary", lr=0.001)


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
    if reply == "Hm":  # a sent video with no answer has no score for any anomaly
        for row in rows(out, "f-hybrid"):
            scores = float(row["score_Violence"]), float(row["prob_Violence"])
            assert (scores == (0, 0)) == (row["sent"] == "1")
    assert ("model's prediction is used" in (out / "report.md").read_text()) == (reply == "Hm")
    others = {name.split(" - ")[1] for name in results["differences"] if name.startswith("f-fused")}
    assert others == {"vlm", "f-multi", "f-hybrid"}


def test_a_gate_loaded_in_python_gives_the_experiments_verdict(experiment, scenes):
    out = experiment(systems="f-binary", in_process=True)
    gate = fedgate.load(trained(out), device="cpu", precision="float32")
    verdict = gate.judge(scenes.data / "Test/Violence")
    (prediction,) = [row for row in rows(out, "f-binary") if row["video"] == "ViolenceTest000"]
    assert verdict.score == float(prediction["score_Anomaly"])
    assert verdict.send == (prediction["sent_conformal"] == "1")
    windows = table(out / "windows/f-binary.csv")
    listed = [row for row in windows if row["video"] == "ViolenceTest000"]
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
        *(weights_file.read_model(trained(out, "c-binary")).weights for out in (whole, resumed))
    )


def test_a_partition_of_ones_own(experiment, scenes, tmp_path):
    names = [video.name for video in scenes.pool]
    (tmp_path / "site-0.txt").write_text("\n".join(names[::2]))
    (tmp_path / "site-1.txt").write_text("\n".join(names[1::2]))
    out = experiment(systems="f-binary", sites=tmp_path, in_process=True, rounds=1)
    assert json.loads((out / "run.json").read_text())["sites"] == [[3, 3, 3, 3, 8]] * 2
    assert (trained(out).parent / "site-1.txt").read_text().split() == names[1::2]


def test_a_video_at_two_sites_is_refused(experiment, scenes, tmp_path):
    names = [video.name for video in scenes.pool]
    (tmp_path / "site-0.txt").write_text("\n".join(names[::2]))
    (tmp_path / "site-1.txt").write_text("\n".join(names[1::2]))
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
    root = copy_of_the_code(tmp_path / "copy")
    diffs = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)
    names = ["backbone", "fedprox", "fedavgm", "fedbn", "some_sites", "cuda_graphs"]
    usual = TINY | {"data": scenes.data, "cache": scenes.cache, "systems": "f-binary"}

    def apply(patch):
        command = ["git", "apply", "--recount", "--unidiff-zero"]
        subprocess.run(command, input=patch, cwd=root, text=True, check=True)

    return SimpleNamespace(
        root=root,
        apply=apply,
        run=lambda **more: start("all", root=root, **usual | {"in_process": True} | more),
        **dict(zip(names, diffs, strict=True)),
    )


def test_the_recipe_for_another_network_trains_over_grpc(clone, tmp_path):
    # Over 32 MiB, too, and with buffers of its own.
    wide = "Linear(16, 600_000), nn.utils.spectral_norm(nn.Linear(600_000, classes))"
    clone.apply(clone.backbone.replace("Linear(16, classes)", wide))
    clone.run(rounds=1, in_process=False).ends(0)
    assert "CNN: Tiny" in (tmp_path / "runs/all/report.md").read_text()
    with pytest.raises(Refusal, match="do not fit the network LiteCNN3D"):
        fedgate.load(trained(tmp_path / "runs/all"), "fixed")


def test_only_an_edit_that_can_change_the_weights_trains_again(clone, tmp_path):
    clone.apply(clone.backbone)
    clone.run(rounds=1).ends(0)

    for file in ("experiment/report.py", "screening/judge.py"):
        (clone.root / file).write_text(f"{(clone.root / file).read_text()}EDITED = True\n")
    output = clone.run(rounds=1, segment=3).ends(0).output
    assert "already trained" in output
    assert "round 1/1" not in output
    assert weights_file.read_model(trained(tmp_path / "runs/all")).recipe.segment == 3

    clone.apply(clone.fedprox)
    assert "round 1/1: loss" in clone.run(rounds=1).ends(0).output
    first, second = map(
        weights_file.read_model, tmp_path.glob("runs/all/models/*/model.safetensors")
    )
    assert not same_weights(first.weights, second.weights)


def test_the_recipe_for_some_of_the_sites_averages_two_in_each_round(clone, tmp_path):
    clone.apply(clone.some_sites)
    clone.run(rounds=4).ends(0)
    file = trained(tmp_path / "runs/all").with_name("checkpoint.safetensors")
    took_part = [tuple(record.sites) for record in checkpoints.read_checkpoint(file).history]
    assert set(map(len, took_part)) == {2}
    assert len(set(took_part)) > 1


def test_the_exported_gate_gives_the_papers_score(full_run, scenes, tmp_path, monkeypatch):
    recipes = (ROOT / "docs/recipes.md").read_text()
    export, use = re.findall(r"```python\n(.*?)```", recipes.split("## Export")[1], re.DOTALL)
    shutil.copy(trained(full_run.out), tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(export, {})
    recipe = tiny().recipe
    for video, row in zip(scenes.test[:2], rows(full_run.out, "f-binary"), strict=False):
        frames = video.frames()
        windows = clips.all_windows(len(frames), recipe)
        pixels = np.stack([frames[clips.positions(len(frames), w.start, recipe)] for w in windows])
        names = {"torch": torch, "pixels": torch.from_numpy(pixels)}
        exec(use, names)
        assert names["p"].item() == approx(float(row["score_Anomaly"]), abs=1e-4)


def test_the_recipe_for_a_gpu_applies_and_trains(clone):
    clone.apply(clone.cuda_graphs)
    # Compiling for a CPU takes minutes, so torch is told to skip that step.
    clone.run(rounds=1, env=os.environ | {"TORCH_COMPILE_DISABLE": "1"}).ends(0)


def test_fedavgm_resumes_with_its_momentum(clone, tmp_path, scenes):
    clone.apply(clone.fedavgm)
    clone.run(rounds=4, out="whole").ends(0)
    third_round = "round 3/4: loss"
    node = clone.run(rounds=4, out="killed", freeze_after=third_round)
    node.says(third_round).kill()
    clone.run(rounds=4, out="killed").says("resuming after round").ends(0)
    whole, resumed = (
        weights_file.read_model(trained(tmp_path / out)).weights for out in ("whole", "killed")
    )
    assert same_weights(whole, resumed)
    assert not same_weights(
        whole, in_one_process(scenes.sites, tiny(rounds=4), tmp_path / "f").weights
    )


def test_the_recipe_for_fedbn_changes_the_weights(clone, tmp_path, scenes):
    clone.apply(clone.fedbn)
    clone.run().ends(0)
    weights = weights_file.read_model(trained(tmp_path / "runs/all")).weights
    assert not same_weights(weights, in_one_process(scenes.sites, tiny(), tmp_path / "f").weights)


def test_the_validation_loss_is_the_global_models_on_the_pooled_videos(experiment, scenes):
    out = experiment(systems="c-binary,f-binary,f-multi", in_process=True, rounds=2)
    losses = json.loads((out / "run.json").read_text())["validation_losses"]
    videos = [one for site in scenes.sites for one in partition.set_aside(site, 0.2, 0)[1]]
    for name, (_, last) in losses.items():
        saved = weights_file.read_model(trained(out, name))
        model = saved.restore(CPU).eval()
        middles = np.stack([video.frames()[6:13:2] for video in videos])
        logits = model(clips.to_input(middles, saved.recipe, CPU.device))
        labels = torch.from_numpy(train.targets(videos, saved.recipe))
        assert last == approx(torch.nn.functional.cross_entropy(logits, labels).item(), abs=1e-5)
    assert list(losses) == ["c-binary", "f-binary", "f-multiclass"]


def test_a_draw_trains_every_system_with_the_next_seed(scenes):
    def plan(settings):
        return compare.plan_trainings(
            compare.choose_systems(settings.options),
            assign_videos.draw_partitions(scenes.pool, settings),
            settings,
            BACKBONE,
        )

    settings = tiny(draws=2, systems="c-binary,f-binary", out=scenes.folder)
    jobs = plan(settings)
    assert list(jobs) == [(0, "c-binary"), (0, "f-binary"), (1, "c-binary"), (1, "f-binary")]
    assert jobs[0, "c-binary"].videos == jobs[0, "f-binary"].videos != jobs[1, "f-binary"].videos
    later = plan(settings._replace(recipe=replace(settings.recipe, seed=1)))
    for system in ("c-binary", "f-binary"):
        assert jobs[1, system].folder == later[0, system].folder != jobs[0, system].folder


@pytest.mark.parametrize("folder, videos", [(".", 7), ("Test", 7), ("Train", 40)])
def test_the_vlm_alone_needs_no_training_videos(experiment, scenes, folder, videos):
    with model_server() as http:
        out = experiment(systems="vlm", vlm=http.url, data=scenes.data / folder)
    assert len(rows(out, "vlm")) == videos


def descendants(pid):
    children = run_command("pgrep", "-P", pid).stdout.split()
    return [one for child in children for one in [child, *descendants(child)]]


@pytest.mark.parametrize("end", ["interrupt", "kill", "a site dies"])
def test_no_process_is_left_behind(start, scenes, tmp_path, end):
    def alive():
        listed = run_command("ps", "-o", "stat=", "-p", ",".join(children))
        return [state for state in listed.stdout.split() if not state.startswith("Z")]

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
        ({"vlm": "/no/such/model"}, "cannot be loaded"),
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
    checkpoints.Checkpoint({}, *stored[:2]).write(tmp_path / "binary/checkpoint.safetensors")
    assert (
        inputs.choose_settings("paper", {"trained": tmp_path, "data": tmp_path})[:2] == stored[:2]
    )
