"""The real service over real TLS, against sites that the test plays by hand."""

import os
import shutil
import signal
import socket
import stat
import subprocess
import threading
import time
import weakref
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import grpc
import helpers
import pytest
import torch
from helpers import eventually, free_address, model_server, serving
from test_vlm import footage

from fedgate.config import Refusal
from fedgate.nodes import client, server
from fedgate.nodes.hub import Hub
from fedgate.nodes.site import Site
from fedgate.proto import fedgate_pb2 as pb
from fedgate.proto import fedgate_pb2_grpc, keys, wire
from fedgate.runtime import models
from fedgate.runtime.settings import Options


def history(service):
    return models.read_checkpoint(service.file).history if service.file.exists() else []


class Puppet:
    def __init__(self, node, number=0, process="first", **join):
        self.link = wire.Link(node.options(number))
        self.link.process = process
        weakref.finalize(self, self.link.close)
        usual = {"recipe": node.service.recipe, "data": "d", "counts": [2, 3]}
        self.join = pb.Join(process=process, **usual | join)
        self.send()

    def send(self, **reply):
        return self.link.retry(lambda: self.link.call("Next", pb.Reply(join=self.join, **reply)))

    def task(self):
        tasks = []
        eventually(lambda: tasks.append(self.send()) or tasks[-1].job != pb.Task.WAIT)
        return tasks[-1]

    def answer(self, task, value=0.0, spoil=dict, **changes):
        weights = wire.unpack(task.weights) | {"head.3.bias": torch.full((2,), value)}
        self.send(**{"task": task.id, "tensors": wire.pack(spoil(weights))} | changes)


def with_tensor(name, tensor):
    return {"spoil": lambda weights: weights | {name: tensor}}


BAD_UPDATES = {
    "NaN or infinity in head.3.bias": {"value": float("nan")},
    "NaN or infinity": {"value": float("inf")},
    "wrong names": with_tensor("extra", torch.zeros(1)),
    "the wrong shape or type for head": with_tensor("head.3.bias", torch.zeros(1)),
    "the wrong shape or type": with_tensor("blocks.0.norm.num_batches_tracked", torch.tensor(1.0)),
    "NaN or infinity in .*_var": with_tensor("blocks.0.norm.running_var", -torch.ones(32)),
    "tensors that cannot be read": {"tensors": b"\x80\x04 a pickle"},
    "NaN .* or its loss": {"loss": float("nan")},
}


def test_a_bad_update_never_enters_the_model_and_its_site_is_named(tmp_path, capsys):
    with serving(tmp_path, clients=1) as service:
        site = Puppet(service)
        for problem, changes in BAD_UPDATES.items():
            with pytest.raises(Refusal, match=f"round 1/3: the answer of site-0 has {problem}"):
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


def test_limits_and_changes_on_joining(tmp_path):
    with serving(tmp_path, clients=1) as service:
        for join, message in [
            ({"counts": [10**9, 1]}, "the limit is 1 to 1000000"),
            ({"counts": [0, 0]}, "declares 0"),
            ({"recipe": "{}"}, "settings have changed"),
        ]:
            with pytest.raises(Refusal, match=message):
                Puppet(service, **join)
        site = Puppet(service)
        site.task()
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            site.link.call("Next", pb.Reply(join=site.join, tensors=bytes(2 * wire.MAX_MESSAGE)))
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
    monkeypatch.setattr("fedgate.nodes.hub.time", clock)
    hub = Hub(helpers.tiny().recipe, Options(), {})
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


def test_a_stored_run_of_ten_sites_takes_min_clients(tmp_path):
    models.Checkpoint({}, *helpers.tiny(clients=10)[:2]).write(tmp_path / models.CHECKPOINT)
    given = {"out": tmp_path, "round_timeout": 60.0, "min_clients": 8}
    assert server.own_settings("paper", given).recipe.clients == 10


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
        assert wire.Link(service.options()).retry(Mock(side_effect=[error, "answer"])) == "answer"


def test_round_timeout_goes_on_records_it_and_leaves_out_the_stale_answer(tmp_path, capsys):
    with serving(tmp_path, clients=2, round_timeout=0.1, min_clients=1) as service:
        quick, slow = Puppet(service, 0), Puppet(service, 1)
        old = slow.task()
        service.hub.options = replace(service.hub.options, round_timeout=None)  # from round 2 on
        quick.answer(quick.task(), 1.0)
        current = quick.task()
        slow.answer(old, 100.0)
        assert slow.task().round == 1
        slow.answer(current, 4.0), quick.answer(current, 2.0)
        assert wire.unpack(quick.task().weights)["head.3.bias"].tolist() == [3, 3]
    assert [record.sites for record in history(service)] == [[0], [0, 1]]
    said = capsys.readouterr().out
    assert "round 1/3: going on without site-1" in said and "site-1's answer is stale" in said


def test_an_answer_outlives_a_restart_of_the_server(tmp_path):
    with serving(tmp_path, clients=1) as service:
        task = Puppet(service).task()
    with serving(tmp_path, clients=1) as service:
        assert Puppet(service).task().id == task.id


def test_a_link_cut_during_training_loses_no_work(tmp_path, scenes, monkeypatch):
    sockets, answered = [], []

    def pump(source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                sink.sendall(data)

    def relay():
        with suppress(OSError):
            while True:
                sockets.extend(
                    pair := [front.accept()[0], socket.create_connection(("127.0.0.1", port))]
                )
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    def answer(site, task, real=Site.answer):
        if not answered:
            sockets[0].shutdown(socket.SHUT_RDWR)  # the site's end only: the server notices nothing
        answered.append((task.job, task.round))
        return real(site, task)

    monkeypatch.setattr(Site, "answer", answer)
    with (
        serving(tmp_path, clients=1, rounds=2) as service,
        socket.create_server(("127.0.0.1", 0)) as front,
    ):
        port = int(service.address.split(":")[1])
        threading.Thread(target=relay, daemon=True).start()
        options = service.options(data=scenes.data, cache=scenes.cache, device="cpu")
        client.run(replace(options, server=f"localhost:{front.getsockname()[1]}"))
    assert answered == [(pb.Task.TRAIN, 0), (pb.Task.TRAIN, 1), (pb.Task.VALIDATE, 0)]


def describe(options):
    link = wire.Link(options)
    return link.retry(lambda: link.call("Describe", pb.Empty()))


def test_keys_are_private_ignored_by_git_and_kept(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    keys.issue(tmp_path / "k", 2)
    before = {file: file.read_bytes() for file in (tmp_path / "k").glob("*.pem")}
    keys.issue(tmp_path / "k", 2)
    assert len(before) == 3 and all(
        file.read_bytes() == content for file, content in before.items()
    )
    assert {stat.S_IMODE(os.stat(file).st_mode) for file in before} == {0o600}
    assert not subprocess.check_output(["git", "status", "--porcelain"], cwd=tmp_path)


def test_each_wrong_key_or_version_gets_its_own_refusal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys.issue(tmp_path / "theirs", 1), keys.issue(tmp_path / "ours/keys", 4)
    with serving(tmp_path / "ours") as service:
        for key, message in [
            (None, "no key"),
            (Path("absent.pem"), "no key file"),
            (Path("theirs/site-0.pem"), "another federation"),
            (Path("ours/keys/server.pem"), "not a key file for this role"),
            (Path("ours/keys/site-3.pem"), "site-3 is no site of this run"),
        ]:
            with pytest.raises(Refusal, match=message):
                describe(Options(server=service.address, key=key))
        Path("site-9.pem").write_bytes(
            Path("ours/keys/site-2.pem").read_bytes().replace(b"\n", b"\r\n")
        )
        # The key says who it is, not its file name.
        assert describe(Options(server=service.address)).site == 2
        shutil.copy("site-9.pem", "site-8.pem")
        with pytest.raises(Refusal, match="choose one with --key"):
            describe(Options(server=service.address))
        link = wire.Link(service.options())
        with pytest.raises(Refusal, match="protocol version 3 and this site 1"):
            link.retry(lambda: link.stub.Describe(pb.Empty(), metadata=[("fedgate-protocol", "1")]))


def test_only_this_federations_keys_get_in_and_no_site_can_pose_as_the_server(tmp_path):
    def call(address, *identity):
        credentials = grpc.ssl_channel_credentials(root, *identity)
        with grpc.secure_channel(
            address, credentials, [("grpc.ssl_target_name_override", "fedgate")]
        ) as channel:
            return fedgate_pb2_grpc.FedGateStub(channel).Describe(
                pb.Empty(), metadata=[wire.VERSION], timeout=30
            )

    keys.issue(tmp_path / "theirs", 1)
    with serving(tmp_path) as service:
        *own, root = keys.read(tmp_path / "keys/site-1.pem", 3)
        assert call(service.address, *own).site == 1
        for identity in ([], keys.read(tmp_path / "theirs/site-0.pem", 3)[:2]):
            with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
                call(service.address, *identity)
    poser = grpc.server(None)
    port = poser.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([tuple(own)]))
    poser.start()
    with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        call(f"127.0.0.1:{port}", *own)
    poser.stop(None)


def test_a_proxy_in_the_environment_is_not_used(tmp_path, monkeypatch):
    monkeypatch.delenv("no_proxy", raising=False), monkeypatch.delenv("NO_PROXY", raising=False)
    for name in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(name, f"http://{free_address()}")
    with model_server() as http, serving(tmp_path, vlm=http.url) as service:
        request = pb.Frames(**vars(footage()))
        assert wire.Link(service.options()).call("Classify", request).predicted == "Violence"


def test_requests_to_the_vlm_have_limits(tmp_path):
    with model_server() as http, serving(tmp_path, vlm=http.url) as service:
        link, good = wire.Link(service.options()), footage()
        for jpegs in ([], good.jpegs[:1] * 33, [b"not a picture"], [good.jpegs[0][:900]]):
            with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
                link.call("Classify", pb.Frames(jpegs=jpegs, seconds=[0] * len(jpegs)))
        http.open.clear()
        calls = [
            link.stub.Classify.future(pb.Frames(**vars(good)), metadata=[wire.VERSION])
            for _ in range(17)
        ]
        eventually(lambda: any(call.done() for call in calls))
        time.sleep(0.2)
        http.open.set()
        assert sorted(call.code().name for call in calls) == ["OK"] * 16 + ["RESOURCE_EXHAUSTED"]


def validates(site, *digests):
    task = site.task()
    assert task.job == pb.Task.VALIDATE
    videos = [pb.Validated(anomalous=True, mean=-1, highest=-1, digest=one) for one in digests]
    site.send(task=task.id, validation=videos)


def test_copies_count_once_and_a_site_that_missed_validation_is_asked_later(tmp_path, capsys):
    with serving(tmp_path, rounds=1, round_timeout=1, min_clients=2, max_miss=0.2) as service:
        twins = [Puppet(service, n, anomalies=["a", "b", "c"]) for n in (0, 1)]
        for site in twins:
            site.answer(site.task())
        for site in twins:
            validates(site, "a", "b", "c")
        assert twins[0].task().job == pb.Task.DONE
        first = service.service.gate
        assert models.unpack_model(first, "").rules.conformal is None
        late = Puppet(service, 2, data="other", anomalies=["c", "d"])
        validates(late, "c", "d")
        assert late.task().job == pb.Task.DONE
        assert models.unpack_model(service.service.gate, "").rules.conformal == -1
    said = capsys.readouterr().out
    assert "waiting for site-2 (not connected)" in said
    assert said.index("3 different validation anomalies, too few") < said.index("round 1/1: loss")
    assert (
        "restart with --max-miss 0.25" in said
        and "from 4 validation anomalies at site-0, site-1, site-2" in said
    )


def test_a_site_with_only_normal_videos_never_makes_a_round_alone(tmp_path):
    with serving(tmp_path, clients=2, round_timeout=0.1, min_clients=1) as service:
        calm, mixed = Puppet(service, 0, counts=[0, 5]), Puppet(service, 1)
        task = mixed.task()
        calm.answer(calm.task())
        time.sleep(2.5)
        assert service.hub.task.round == task.round
        mixed.answer(task)
        assert mixed.task().round == task.round + 1


def test_a_site_notices_a_frozen_server(start, tmp_path, monkeypatch):
    monkeypatch.setattr(wire, "SILENCE_SECONDS", 3)
    hub = start("server", vlm="none", listen=(address := free_address())).says("listening")
    link = wire.Link(Options(server=address, key=tmp_path / "runs/server/keys/site-0.pem"))
    link.call("Describe", pb.Empty())
    hub.process.send_signal(signal.SIGSTOP)
    os.waitpid(hub.process.pid, os.WUNTRACED)  # until it has stopped
    with pytest.raises(grpc.RpcError, match="CANCELLED"):
        link.call("Describe", pb.Empty())
    hub.process.send_signal(signal.SIGCONT)
    assert link.retry(lambda: link.call("Describe", pb.Empty())).site == 0


def test_a_newcomer_can_take_the_place_of_a_site_that_died(tmp_path):
    with serving(tmp_path, round_timeout=0.1, min_clients=2) as service:
        first, dying = Puppet(service, 0), Puppet(service, 1)
        first.answer(first.task())
        dying.task(), dying.link.close()
        newcomer = Puppet(service, 2)
        newcomer.answer(task := newcomer.task())
        assert task.counts == [6, 9] and first.task().round == 1
