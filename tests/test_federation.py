"""Real processes, each started as a user would."""

import os
import re
import signal
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, TINY, free_address, in_one_process, serving, tiny
from torch.testing import assert_close

import fedgate
from fedgate import partition, train
from fedgate.proto import keys, wire
from fedgate.runtime import checkpoints, weights_file


@pytest.fixture(scope="module")
def checkpoint(scenes, tmp_path_factory):
    """Of the whole training, done in one process."""
    return in_one_process(scenes.sites, tiny(), tmp_path_factory.mktemp("one") / "file")


@pytest.fixture
def weights(checkpoint):
    return checkpoint.weights


@pytest.fixture
def nodes(start, scenes, tmp_path):
    address = free_address()

    def server(**changes):
        return start("server", **TINY | {"listen": address, "out": tmp_path} | changes)

    def site(n, **changes):
        own = {"videos": scenes.folder / f"site-{n}.txt", "key": tmp_path / f"keys/site-{n}.pem"}
        return start(
            "client",
            **{"server": address, "data": scenes.data, "cache": scenes.cache} | own | changes,
        )

    return server, site


def test_grpc_equals_one_process_byte_for_byte(nodes, weights, scenes, tmp_path):
    server, site = nodes
    keys.issue(tmp_path / "keys", 3)
    # Started before the server, and with an empty cache, so that it decodes beside a live channel.
    first = site(2, cache=tmp_path / "own", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    first.says("waiting for the server")
    hub = server().says("waiting for site-0 (not connected)")
    first.says("waiting for site-0 (not connected)")
    for node in [site(1), site(0), first]:
        node.ends(0)
    saved = weights_file.read_model(tmp_path / "model.safetensors")
    assert wire.pack(saved.weights) == wire.pack(weights)
    assert saved.rules.conformal is not None
    counts = re.findall(
        r"(site-.|pooled): AUC .*, missed \d+ of (\d+) .* \d+ of (\d+) normal",
        hub.says("threshold").output,
    )
    assert [name for name, *_ in counts] == ["site-0", "site-1", "site-2", "pooled"]
    assert sum(int(n) for _, *both in counts[:3] for n in both) == sum(map(int, counts[3][1:])) > 0
    assert "transformers" not in first.output and "torch" in first.output
    assert len(list((tmp_path / "own").iterdir())) == len(scenes.sites[2])
    hub.process.terminate()  # it was still serving
    hub.ends(0)


def test_a_port_that_is_in_use_is_refused(nodes, tmp_path):
    server, _ = nodes
    with serving(tmp_path / "first") as first:
        assert "the port is in use" in server(listen=first.address).ends(1).output


def test_a_finished_run_refuses_other_training_settings(nodes, checkpoint, tmp_path):
    server, _ = nodes
    checkpoint.write(tmp_path / checkpoints.CHECKPOINT_FILE)
    assert "--batch 8, not 2; --lr 0.0003, not 0.001" in server(lr=0.001, batch=2).ends(1).output


def test_a_restart_with_no_training_flag_publishes_the_same_gate(nodes, checkpoint, tmp_path):
    server, _ = nodes
    checkpoint.write(tmp_path / checkpoints.CHECKPOINT_FILE)
    published = checkpoint.finished_model().pack()
    no_flags = dict.fromkeys(TINY) | {"vlm": "none"}
    server(**no_flags).says("has its own settings").says("serving until")
    assert (tmp_path / "model.safetensors").read_bytes() == published


def test_killing_a_site_and_then_the_server_changes_nothing(nodes, weights, tmp_path):
    server, site = nodes
    hub = server(freeze_after="round 2/3: loss").says("listening")
    sites = [site(n) for n in (0, 1)]
    hub.says("site-0 joined").says("site-1 joined")
    # so it holds round 1 open, and dies in the middle of it
    sites[0].process.send_signal(signal.SIGSTOP)
    os.waitpid(sites[0].process.pid, os.WUNTRACED)  # until it has stopped
    sites.append(site(2))
    sites[2].says("round 1/3: loss")
    sites[0].kill()
    sites[0] = site(0)
    hub.says("round 2/3: loss").kill()
    server().says("resuming after round")
    for node in sites:
        node.ends(0)
    assert wire.pack(weights_file.read_model(tmp_path / "model.safetensors").weights) == wire.pack(
        weights
    )


def test_a_frozen_site_is_noticed_and_can_come_back(nodes):
    server, site = nodes
    hub = server(clients=1, rounds=10).says("listening")
    frozen = site(0, videos=None, freeze_after="round 1/10: loss")
    hub.says("/10: waiting for site-0 (not connected)")
    frozen.process.send_signal(signal.SIGCONT)
    frozen.ends(0)
    hub.says("round 10/10: loss")


def test_a_federation_with_no_normal_videos_is_refused(nodes, scenes):
    server, site = nodes
    assert not partition.class_counts(scenes.sites[0], 5)[-1]
    hub = server(clients=1).says("listening")
    site(0)
    assert "need both normal and anomalous" in hub.ends(1).output


def test_flower_gives_the_same_weights(scenes, tmp_path):
    recipe, port = tiny()[0], free_address().split(":")[1]
    counts = train.count_targets(
        [v for s in scenes.sites for v in partition.set_aside(s, recipe.validation, 0)[0]], recipe
    )
    # The example, with this test's small recipe as a preset. One round: Adam would amplify the
    # rounding in a second.
    program = (
        "import flower_fleet as f; f.PRESETS['quick']|= {'frames': 4, 'max_miss': 0.3}; f.main()"
    )
    env = os.environ | {"PYTHONPATH": str(ROOT / "examples"), "OMP_NUM_THREADS": "1"}

    def run(role, *more):
        command = [
            sys.executable,
            "-c",
            program,
            role,
            port,
            "--preset",
            "quick",
            "--rounds",
            "1",
            *map(str, more),
        ]
        return subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE)

    processes = [run("server")]
    try:
        assert processes[0].stdout.readline() == b"round 0/1\n"
        for n in range(3):
            own = ["--number", n, "--videos", scenes.folder / f"site-{n}.txt"]
            processes.append(run("site", "--data", scenes.data, "--counts", *counts, *own))
        assert [process.wait(240) for process in processes] == [0] * 4
    finally:
        for process in processes:
            process.kill()
    assert (
        fedgate.load(tmp_path / "flower.safetensors").judge(scenes.data / "Test/Violence").windows
    )
    theirs = weights_file.read_model(tmp_path / "flower.safetensors").weights
    for name, tensor in in_one_process(
        scenes.sites, tiny(rounds=1), tmp_path / "ours"
    ).weights.items():
        if tensor.dtype == torch.float32:  # Flower turns BatchNorm's counter into a float
            assert_close(theirs[name], tensor, rtol=1e-5, atol=1e-7)
