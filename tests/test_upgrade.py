"""What earlier releases stored opens and goes on. Each of them writes it, from the git history."""

import hashlib
import json
import shutil
import subprocess
from types import SimpleNamespace

import pytest
from helpers import ROOT, TINY, free_address, jpegs_in, model_server, node_starter, table
from lamps import lamp, lines, write_lamp_gate
from safetensors.torch import save_file

import fedgate
from fedgate.runtime import checkpoints, weights_file


@pytest.fixture(scope="module", params=["b66716e", "60fed35", "ce82364", "7ed869f"])  # 0.1 to 0.4
def release(request, tmp_path_factory):
    archive = subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone whose history has {request.param}")
    folder = tmp_path_factory.mktemp(request.param)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def test_a_checkpoint_in_mid_run_goes_on_with_its_keys_settings_and_cache(
    release, start, scenes, tmp_path
):
    address = free_address()
    settings = TINY | {"rounds": 4, "clients": 1, "listen": address}
    hub = start("server", root=release, freeze_after="round 2/4: loss", **settings)
    hub.says("listening")
    own = {"server": address, "data": scenes.data, "key": "runs/server/keys/site-0.pem"}
    site = start("client", root=release, **own)
    hub.says("round 2/4: loss").kill()
    site.kill()
    before = checkpoints.read_checkpoint(tmp_path / "runs/server/checkpoint.safetensors")
    assert 1 <= len(before.history) < 4

    hub = start("server", preset="plus", vlm="none", listen=address)
    start("client", **own).ends(0)
    hub.says(f"resuming after round {len(before.history)} of 4").says("training is over")
    after = checkpoints.read_checkpoint(tmp_path / "runs/server/checkpoint.safetensors")
    assert after.history[: len(before.history)] == before.history and len(after.history) == 4
    assert after.recipe == before.recipe and after.validation


def run_settings(scenes):
    return TINY | {"clients": 1, "data": scenes.data, "systems": "f-binary"}


@pytest.fixture(scope="module")
def run_of_release(release, scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    with node_starter(folder) as start:
        start("all", root=release, **run_settings(scenes)).ends(0)
    return folder / "runs/all"


@pytest.fixture
def old_run(run_of_release, tmp_path):
    """A copy of an earlier release's run folder, where today's commands look for it."""
    out = shutil.copytree(run_of_release, tmp_path / "runs/all")
    (model_folder,) = out.glob("models/*")
    predictions = table(out / "predictions/f-binary.csv")
    return SimpleNamespace(out=out, model_folder=model_folder, predictions=predictions)


def test_an_old_gate_gives_its_old_score(old_run, scenes):
    (row,) = [row for row in old_run.predictions if row["video"] == "ViolenceTest000"]
    file = old_run.model_folder / "model.safetensors"
    gate = fedgate.load(file, device="cpu", precision="float32")
    score = gate.judge(scenes.data / "Test/Violence").score
    assert score == pytest.approx(float(row["score_Anomaly"]), abs=1e-9)


def test_pending_videos_go_on(release, old_run, start, scenes, tmp_path):
    def videos_that_were(status):
        log = lines(tmp_path / "runs/screen")
        return {line["video"] for line in log if line["status"] == status}

    address = free_address()
    cams = shutil.copytree(scenes.data / "Test", tmp_path / "cams")
    server = {"out": old_run.model_folder, "listen": address}
    site = {"server": address, "key": old_run.model_folder / "keys/site-0.pem"}
    hub = start("server", root=release, **TINY, clients=1, **server).says("training is over")
    start("screen", cams, root=release, **site).ends(1)  # there is no VLM
    hub.kill()
    pending = videos_that_were("pending")
    assert pending

    shutil.rmtree(cams)  # so the labels can only come from the outbox
    cams.mkdir()
    with model_server() as http:
        start("server", **server, vlm=http.url).says("training is over")
        start("screen", cams, **site).ends(0)
    assert videos_that_were("classified") == pending
    assert not list((tmp_path / "runs/screen/outbox").iterdir())


def test_an_old_run_is_reported_with_the_same_scores(old_run, start):
    def scores():
        results = json.loads((old_run.out / "results.json").read_text())["systems"]["f-binary"]
        return [results[name] for name in ("auc", "f1", "ece", "recall")]

    before = scores()
    start("report").ends(0)
    assert scores() == before


def test_training_again_gives_the_old_releases_weights(old_run, start, scenes):
    output = start("all", in_process=True, **run_settings(scenes)).ends(0).output
    assert "round 1/3: loss" in output
    assert old_run.predictions in map(table, old_run.out.rglob("predictions/f-binary.csv"))
    files = old_run.out.glob("models/*/model.safetensors")
    old, new = (weights_file.read_model(file).weights for file in files)
    assert all(old[name].equal(new[name]) for name in old)


def test_half_delivered_videos_go_on_and_nothing_is_sent_twice(release, start, tmp_path):
    cams, out, address = tmp_path / "cams", tmp_path / "runs/screen", free_address()
    lamp(cams / "a.mp4", [(0, 2)])
    lamp(cams / "b.mp4", [(0, 2), (40, 42)], 60)
    hub = write_lamp_gate(tmp_path / "hub")
    if "b66716e" in release.name:
        as_format_1(hub)
    site = {"server": address, "key": hub / "keys/site-0.pem"}
    with model_server() as http:
        server = start(
            "server",
            root=release,
            **TINY | {"vlm": http.url, "segment": 1, "classes": ROOT / "ucf-crime.toml"},
            out=hub,
            listen=address,
        )
        server.says("training is over")
        # From b's second event on.
        http.intervene = lambda request: len(http.requests) >= 3 and (400, {})
        start("screen", cams, root=release, **site).ends(1)
        server.kill()
    *_, refused = (line["sha256"] for line in lines(out) if "sha256" in line)
    # The videos are screened again. Only since 0.4 are the same pictures known for the same event.
    if "7ed869f" not in release.name:
        shutil.rmtree(cams)
        cams.mkdir()
    with model_server() as http:
        start("server", out=hub, listen=address, vlm=http.url).says("training is over")
        start("screen", cams, **site).says(" classified, 0 pending").ends(0)
    assert list(map(hashes, http.requests)) == [refused]
    assert not list((out / "outbox").iterdir())
    start("report", out=out).says("3 events. ").ends(0)
    assert [row["class"] for row in table(out / "events.csv")] == ["Violence"] * 3


def hashes(request):
    return [hashlib.sha256(jpeg).hexdigest() for jpeg in jpegs_in(request)]


def as_format_1(hub):
    weights, notes = weights_file.unpack((hub / "checkpoint.safetensors").read_bytes(), hub)
    del notes["policy"], notes["release"], notes["validation_losses"], notes["recipe"]["jitter"]
    notes |= {"format": 1, "validation": [row[:3] for row in notes["validation"]]}
    save_file(weights, hub / "checkpoint.safetensors", {"fedgate": json.dumps(notes)})
