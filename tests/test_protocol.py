"""The real service over real TLS, against sites that the test plays by hand."""

import os
import shutil
import signal
import socket
import stat
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import grpc
import helpers
import pytest
import torch
from helpers import (
    Puppet,
    eventually,
    free_address,
    model_server,
    noise_stills,
    port_of,
    relay,
    serving,
)

from fedgate.config import Refusal
from fedgate.nodes import client, server
from fedgate.nodes.remote_sites import RemoteSites
from fedgate.nodes.site import Site
from fedgate.proto import fedgate_pb2 as pb
from fedgate.proto import fedgate_pb2_grpc, keys, wire
from fedgate.runtime import checkpoints, weights_file
from fedgate.runtime.settings import Options, configure_for_model


def history(service):
    return checkpoints.read_checkpoint(service.file).history if service.file.exists() else []


def with_tensor(name, tensor):
    return {"spoil": lambda weights: weights | {name: tensor}}


BAD_UPDATES = {
    "NaN or infinity in head.3.bias": {"value": float("nan")},
    "NaN or infinity": {"value": float("inf")},
    "wrong names": with_tensor("extra", torch.zeros(1)),
    "the wrong shape or type for head": with_tensor("head.3.bias", torch.zeros(1)),
    "the wrong shape or type": with_tensor("blocks.0.norm.num_batches_tracked", torch.tensor(1.0)),
    "a negative variance in .*_var": with_tensor("blocks.0.norm.running_var", -torch.ones(32)),
    "tensors that cannot be read": {"tensors": b"\x80\x04 a pickle"},
    "NaN or infinity in its loss": {"loss": float("nan")},
}


def test_a_bad_update_never_enters_the_model_and_its_site_is_named(tmp_path, capsys):
    with serving(tmp_path, clients=1) as service:
        site = Puppet(service)
        for problem, changes in BAD_UPDATES.items():
            with pytest.raises(Refusal, match=f"round 1/3: the reply of site-0 has {problem}"):
                site.answer(site.task(), **changes)
            assert not history(service)
        site.answer(site.task(), 7.0)
        task = site.task()
    assert task.round == 1 and wire.unpack(task.weights)["head.3.bias"].tolist() == [7, 7]
    assert len(task.weights) > 11e6  # past gRPC's default limit
    assert capsys.readouterr().out.count("refused site-0") == len(BAD_UPDATES)


def test_the_order_of_replies_does_not_change_the_bytes(tmp_path):
    results = set()
    for order in [(0, 1, 2), (2, 0, 1), (1, 2, 0)]:
        with serving(tmp_path / str(order)) as service:
            sites = [Puppet(service, n) for n in range(3)]
            for n in order:  # each order rounds differently
                sites[n].answer(sites[n].task(), [100.0, 1e-6, -100.0][n])
            results.add((task := sites[0].task()).weights)
    assert len(results) == 1 and task.counts == [6, 9]


@pytest.mark.parametrize(
    "join, message",
    [
        ({"counts": [10**9, 1]}, "the limit is 1 to 1000000"),
        ({"counts": [0, 0]}, "reports 0"),
        ({"recipe": "{}"}, "settings have changed"),
    ],
)
def test_a_site_with_impossible_counts_or_other_settings_cannot_join(tmp_path, join, message):
    with serving(tmp_path, clients=1) as service:
        with pytest.raises(Refusal, match=message):
            Puppet(service, **join)
        assert Puppet(service).task().job == pb.Task.TRAIN  # its key is still free


def test_an_oversized_reply_is_refused(tmp_path):
    with serving(tmp_path, clients=1) as service:
        site = Puppet(service)
        site.task()
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            site.connection.call(
                "Next", pb.Reply(join=site.join, tensors=bytes(2 * wire.MAX_MESSAGE))
            )


def test_a_site_cannot_change_its_data_once_training_has_begun(tmp_path):
    with serving(tmp_path, clients=1) as service:
        Puppet(service).task()
    with serving(tmp_path, clients=1) as service, pytest.raises(Refusal, match="data has changed"):
        Puppet(service, data="other")


def test_a_key_used_twice_is_refused_and_a_slow_site_keeps_it(tmp_path):
    with serving(tmp_path, clients=1) as service:
        site = Puppet(service)
        task = site.task()
        with pytest.raises(Refusal, match="its key is in use"):
            Puppet(service, process="second").task()
        site.answer(task)
        assert site.task().round == 1


def test_a_site_that_restarts_twice_is_admitted(monkeypatch):
    """The second process is killed just as it gets the key. The test sets the hub's clock."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("fedgate.nodes.remote_sites.time", clock)
    hub = RemoteSites(helpers.tiny().recipe, Options(), {})
    for clock.now, process, is_admitted in [
        (0, "first", True),
        (1, "second", False),
        (2, "third", False),
        (19, "second", True),
        (20, "third", False),
        (30, "third", False),
        (38, "third", True),
    ]:
        assert hub.admit(0, pb.Join(process=process, counts=[1, 1])) == is_admitted


@pytest.mark.parametrize(
    "trained_with, given",
    [
        ({"clients": 10}, {"round_timeout": 60.0, "min_clients": 8}),
        ({"lr": 0.01, "lr_min": 0.005}, {"lr_min": 0.005}),
    ],
)
def test_a_restart_takes_flags_that_fit_only_the_stored_settings(tmp_path, trained_with, given):
    recipe, policy, _ = helpers.tiny(**trained_with)
    checkpoints.Checkpoint({}, recipe, policy).write(tmp_path / checkpoints.CHECKPOINT_FILE)
    stored = checkpoints.stored_settings(tmp_path)
    settings = configure_for_model(tmp_path, stored, server.CHANGEABLE, "paper", given)
    assert settings.recipe == recipe


@pytest.mark.parametrize("line_break", ["\n    ", " ", "\r\n\t"])
def test_a_pasted_key_works(tmp_path, line_break):
    with serving(tmp_path) as service:
        key = tmp_path / "keys/site-1.pem"
        key.write_text("  " + key.read_text().replace("\n", line_break))
        assert describe(service.options(1)).site == 1


def test_a_key_that_lost_a_line_is_refused_by_name(tmp_path):
    with serving(tmp_path) as service, pytest.raises(Refusal, match="site-0.pem is damaged"):
        key = tmp_path / "keys/site-0.pem"
        first, _, *rest = key.read_text().splitlines(keepends=True)
        key.write_text("".join([first, *rest]))
        describe(service.options())


@pytest.mark.parametrize("code", [grpc.StatusCode.UNKNOWN, grpc.StatusCode.INTERNAL])
def test_a_damaged_record_is_no_refusal(tmp_path, code):
    error = grpc.RpcError()
    error.code, error.details = lambda: code, lambda: "Stream removed"
    with serving(tmp_path) as service:
        assert (
            wire.Connection(service.options()).retry(Mock(side_effect=[error, "answer"]))
            == "answer"
        )


def test_round_timeout_goes_on_records_it_and_leaves_out_the_stale_answer(tmp_path, capsys):
    with serving(tmp_path, clients=2, round_timeout=0.1, min_clients=1) as service:
        quick, slow = Puppet(service, 0), Puppet(service, 1)
        old = slow.task()
        # From round 2 on.
        service.sites.options = replace(service.sites.options, round_timeout=None)
        quick.answer(quick.task(), 1.0)
        current = quick.task()
        slow.answer(old, 100.0)
        assert slow.task().round == 1
        slow.answer(current, 4.0)
        quick.answer(current, 2.0)
        assert wire.unpack(quick.task().weights)["head.3.bias"].tolist() == [3, 3]
    assert [record.sites for record in history(service)] == [[0], [0, 1]]
    said = capsys.readouterr().out
    assert (
        "round 1/3: going on without site-1" in said
        and "site-1's reply is for an earlier task" in said
    )


def test_an_answer_outlives_a_restart_of_the_server(tmp_path):
    with serving(tmp_path, clients=1) as service:
        task = Puppet(service).task()
    with serving(tmp_path, clients=1) as service:
        assert Puppet(service).task().id == task.id


def test_a_link_cut_during_training_loses_no_work(tmp_path, scenes, monkeypatch):
    answered = []

    def do(site, task, real=Site.do):
        if not answered:
            link.callers[0].shutdown(socket.SHUT_RDWR)
        answered.append((task.job, task.round))
        return real(site, task)

    monkeypatch.setattr(Site, "do", do)
    with serving(tmp_path, clients=1, rounds=2) as service, relay(service.address) as link:
        link.hides_a_closed_end = True  # so the server notices nothing
        options = service.options(data=scenes.data, cache=scenes.cache, device="cpu")
        client.run(replace(options, server=f"localhost:{port_of(link.address)}"))
    assert answered == [(pb.Task.TRAIN, 0), (pb.Task.TRAIN, 1), (pb.Task.VALIDATE, 0)]


def describe(options):
    connection = wire.Connection(options)
    return connection.retry(lambda: connection.call("Describe", pb.Empty()))


def test_keys_are_issued_only_once(tmp_path):
    keys.issue(tmp_path, 2)
    before = {file: file.read_bytes() for file in tmp_path.glob("*.pem")}
    keys.issue(tmp_path, 2)
    assert len(before) == 3
    assert {file: file.read_bytes() for file in tmp_path.glob("*.pem")} == before


def test_only_their_owner_can_read_the_keys(tmp_path):
    keys.issue(tmp_path, 2)
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("*.pem")} == {0o600}


def test_git_ignores_the_keys(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    keys.issue(tmp_path / "keys", 2)
    assert not subprocess.check_output(["git", "status", "--porcelain"], cwd=tmp_path)


def test_each_wrong_key_gets_its_own_refusal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys.issue(tmp_path / "theirs", 1)
    keys.issue(tmp_path / "ours/keys", 4)
    with serving(tmp_path / "ours") as service:
        for key, message in [
            (None, "no key"),
            (Path("absent.pem"), "no key file"),
            (Path("theirs/site-0.pem"), "another federation"),
            (Path("ours/keys/server.pem"), "not a key file for this role"),
            (Path("ours/keys/site-3.pem"), "site-3 is not a site of this run"),
        ]:
            with pytest.raises(Refusal, match=message):
                describe(Options(server=service.address, key=key))


def test_a_key_in_the_working_folder_names_its_site_whatever_the_file_is_called(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path / "hub") as service:
        key = Path("hub/keys/site-2.pem").read_bytes()
        Path("site-9.pem").write_bytes(key.replace(b"\n", b"\r\n"))
        assert describe(Options(server=service.address)).site == 2


def test_two_keys_in_the_working_folder_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path / "hub") as service:
        shutil.copy("hub/keys/site-2.pem", "site-8.pem")
        shutil.copy("hub/keys/site-2.pem", "site-9.pem")
        with pytest.raises(Refusal, match="choose one with --key"):
            describe(Options(server=service.address))


def test_another_protocol_version_is_refused(tmp_path):
    with serving(tmp_path) as service:
        connection = wire.Connection(service.options())
        with pytest.raises(Refusal, match="protocol version 4 and this site 1"):
            connection.retry(
                lambda: connection.stub.Describe(pb.Empty(), metadata=[("fedgate-protocol", "1")])
            )


def describe_over_plain_grpc(address, server_certificate, *identity):
    """`identity` is a private key and its certificate, or nothing."""
    credentials = grpc.ssl_channel_credentials(server_certificate, *identity)
    settings = [("grpc.ssl_target_name_override", "fedgate")]
    with grpc.secure_channel(address, credentials, settings) as channel:
        stub = fedgate_pb2_grpc.FedGateStub(channel)
        return stub.Describe(pb.Empty(), metadata=[wire.VERSION], timeout=30)


def test_only_this_federations_keys_get_in(tmp_path):
    keys.issue(tmp_path / "theirs", 1)
    *stranger, _ = keys.read(tmp_path / "theirs/site-0.pem", 3)
    with serving(tmp_path) as service:
        *member, server_certificate = keys.read(tmp_path / "keys/site-1.pem", 3)
        assert describe_over_plain_grpc(service.address, server_certificate, *member).site == 1
        for identity in ([], stranger):
            with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
                describe_over_plain_grpc(service.address, server_certificate, *identity)


def test_no_site_can_pose_as_the_server(tmp_path):
    keys.issue(tmp_path, 2)
    *member, server_certificate = keys.read(tmp_path / "site-1.pem", 3)
    poser = grpc.server(None)
    port = poser.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([tuple(member)]))
    poser.start()
    with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        describe_over_plain_grpc(f"127.0.0.1:{port}", server_certificate, *member)
    poser.stop(None)


def test_a_proxy_in_the_environment_is_not_used(tmp_path, monkeypatch):
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.delenv("NO_PROXY", raising=False)
    for name in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(name, f"http://{free_address()}")
    with model_server() as http, serving(tmp_path, vlm=http.url) as service:
        request = pb.Frames(**vars(noise_stills()))
        assert wire.Connection(service.options()).call("Classify", request).predicted == "Violence"


def test_a_request_with_no_frames_too_many_or_broken_ones_is_refused(tmp_path):
    jpeg = noise_stills().jpegs[0]
    with model_server() as http, serving(tmp_path, vlm=http.url) as service:
        connection = wire.Connection(service.options())
        for jpegs in ([], [jpeg] * 33, [b"not a picture"], [jpeg[:900]]):
            with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
                connection.call("Classify", pb.Frames(jpegs=jpegs, seconds=[0] * len(jpegs)))


def test_at_most_sixteen_requests_wait_for_the_vlm(tmp_path):
    request = pb.Frames(**vars(noise_stills()))
    with model_server() as http, serving(tmp_path, vlm=http.url) as service:
        connection = wire.Connection(service.options())
        http.open.clear()
        calls = [
            connection.stub.Classify.future(request, metadata=[wire.VERSION]) for _ in range(17)
        ]
        # While the VLM hangs, a call can end only by being refused.
        eventually(lambda: any(call.done() for call in calls))
        http.open.set()
        assert sorted(call.code().name for call in calls) == ["OK"] * 16 + ["RESOURCE_EXHAUSTED"]


def validates(site, *digests):
    task = site.task()
    assert task.job == pb.Task.VALIDATE
    videos = [pb.Validated(anomalous=True, mean=-1, highest=-1, digest=one) for one in digests]
    site.send(task=task.id, validation=videos)


def test_a_late_site_supplies_the_validation_anomaly_that_copies_could_not(tmp_path, capsys):
    with serving(tmp_path, rounds=1, round_timeout=1, min_clients=2, max_miss=0.2) as service:
        twins = [Puppet(service, n, anomalies=["a", "b", "c"]) for n in (0, 1)]
        for site in twins:
            site.answer(site.task())
        for site in twins:
            validates(site, "a", "b", "c")
        assert twins[0].task().job == pb.Task.DONE
        first = service.service.gate
        assert weights_file.unpack_model(first, "").rules.conformal is None
        late = Puppet(service, 2, data="other", anomalies=["c", "d"])
        validates(late, "c", "d")
        assert late.task().job == pb.Task.DONE
        assert weights_file.unpack_model(service.service.gate, "").rules.conformal == -1
    said = capsys.readouterr().out
    assert "waiting for site-2 (not connected)" in said
    assert said.index("3 different validation anomalies, too few") < said.index("round 1/1: loss")
    assert (
        "restart with --max-miss 0.25" in said
        and "From 4 validation anomalies at site-0, site-1, site-2" in said
    )


def wait_for_a_decision_after_the_timeout(hub):
    """`while_waiting` is called before each decision on whether to go on, so two calls enclose one."""
    overdue_at = time.monotonic() + hub.options.round_timeout
    overdue_calls = []
    usual_watch = hub.while_waiting

    def watch():
        usual_watch()
        if time.monotonic() > overdue_at:
            overdue_calls.append(time.monotonic())

    hub.while_waiting = watch
    eventually(lambda: len(overdue_calls) >= 2)


def test_a_site_with_only_normal_videos_never_makes_a_round_alone(tmp_path):
    with serving(tmp_path, clients=2, round_timeout=0.1, min_clients=1) as service:
        only_normal = Puppet(service, 0, counts=[0, 5])
        mixed = Puppet(service, 1)
        task = mixed.task()
        only_normal.answer(only_normal.task())
        wait_for_a_decision_after_the_timeout(service.sites)
        assert service.sites.task.round == task.round
        mixed.answer(task)
        assert mixed.task().round == task.round + 1


def test_a_site_notices_a_frozen_server(start, tmp_path, monkeypatch):
    monkeypatch.setattr(wire, "HEARTBEAT_TIMEOUT", 3)
    hub = start("server", vlm="none", listen=(address := free_address())).says("listening")
    connection = wire.Connection(
        Options(server=address, key=tmp_path / "runs/server/keys/site-0.pem")
    )
    connection.call("Describe", pb.Empty())
    hub.process.send_signal(signal.SIGSTOP)
    os.waitpid(hub.process.pid, os.WUNTRACED)  # until it has stopped
    with pytest.raises(grpc.RpcError, match="CANCELLED"):
        connection.call("Describe", pb.Empty())
    hub.process.send_signal(signal.SIGCONT)
    assert connection.retry(lambda: connection.call("Describe", pb.Empty())).site == 0


def test_a_newcomer_can_take_the_place_of_a_site_that_died(tmp_path):
    with serving(tmp_path, round_timeout=0.1, min_clients=2) as service:
        first, dying = Puppet(service, 0), Puppet(service, 1)
        first.answer(first.task())
        dying.task()
        dying.connection.close()
        newcomer = Puppet(service, 2)
        newcomer.answer(task := newcomer.task())
        assert task.counts == [6, 9] and first.task().round == 1
