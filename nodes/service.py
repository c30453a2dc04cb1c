"""The server's gRPC methods. Each one identifies the calling site by its key."""

import json
import threading
from dataclasses import asdict
from typing import Any

from grpc import StatusCode

from .. import vlm
from ..backends.backend import Backend, check_stills
from ..backends.failure import Failure, Kind
from ..config import Policy, Refusal
from ..proto import fedgate_pb2 as pb
from ..proto import fedgate_pb2_grpc as rpc
from ..proto import wire
from ..runtime.terminal import say
from ..runtime.weights_file import gate_id
from .remote_sites import RemoteSites

STATUS = {  # the gRPC status that a site receives for each kind of VLM failure
    Kind.TRANSIENT: StatusCode.ABORTED,
    Kind.REQUEST: StatusCode.INVALID_ARGUMENT,
    Kind.SETUP: StatusCode.UNAVAILABLE,
}


class Service(rpc.FedGateServicer):
    def __init__(self, sites: RemoteSites, policy: Policy, backend: Backend | None) -> None:
        self.sites, self.policy, self.backend = sites, policy, backend
        self.recipe = json.dumps(asdict(sites.recipe))
        self.gate = b""  # the bytes of the model's file; `Server.serve` sets them after training
        self.last_failure = ""
        self.queue = threading.Semaphore(wire.MAX_QUEUED)
        if backend:
            offered = ", ".join(vlm.hybrid_offer(policy))
            say(f"the VLM is {backend.model}. It chooses among {offered}; --classes names others")
            # Stop now if the VLM is set up wrongly. Other failures may be temporary, so only print them.
            self.vlm_problem(fatal=Kind.SETUP)

    def identify(self, context: Any) -> int:
        header, server_version = wire.VERSION
        site_version = dict(context.invocation_metadata()).get(header)
        if site_version != server_version:
            context.abort(
                StatusCode.FAILED_PRECONDITION,
                f"it uses protocol version {server_version} and this site {site_version}:"
                " upgrade the older FedGate",
            )
        name = context.auth_context()["x509_common_name"][0].decode()
        names = [f"site-{n}" for n in range(self.sites.recipe.clients)]
        if name not in names:
            context.abort(
                StatusCode.PERMISSION_DENIED, f"{name} is not a site of this run: use another key"
            )
        return names.index(name)

    def vlm_problem(self, fatal: Kind | None = None) -> str:
        """Why the VLM cannot take frames now, or "" if it can. A failure of the kind `fatal` is raised."""
        if not self.backend:
            return "the server runs without a VLM (--vlm none)"
        try:
            self.backend.check()
        except Failure as failure:
            if failure.kind is fatal:
                raise
            self.print_once(failure)
            return failure.cause
        return ""

    def print_once(self, failure: Failure) -> None:
        if str(failure) != self.last_failure:
            say(str(failure))
        self.last_failure = str(failure)

    def Describe(self, request: pb.Empty, context: Any) -> pb.Description:
        site = self.identify(context)
        problem = self.vlm_problem() if self.gate else "training is not over"
        return pb.Description(recipe=self.recipe, site=site, vlm_problem=problem)

    def Next(self, reply: pb.Reply, context: Any) -> pb.Task:
        site = self.identify(context)
        try:
            if reply.join.recipe != self.recipe:
                raise Refusal("the server's settings have changed since this site started")
            return self.sites.next_task(site, reply)
        except Refusal as refusal:
            say(f"refused site-{site}: {refusal}")
            return context.abort(StatusCode.INVALID_ARGUMENT, f"site-{site}: {refusal}")

    def GetGate(self, request: pb.GateRequest, context: Any) -> pb.Gate:
        self.identify(context)
        if self.sites.recipe.task != "binary":
            context.abort(
                StatusCode.FAILED_PRECONDITION, "it has no gate: start it with --task binary"
            )
        if not self.gate:
            context.abort(StatusCode.UNAVAILABLE, "the gate is still being trained")
        return pb.Gate() if request.known == gate_id(self.gate) else pb.Gate(model=self.gate)

    def Heartbeat(self, request: pb.Process, context: Any) -> pb.Empty:
        self.sites.heartbeat(self.identify(context), request.process)
        return pb.Empty()

    def Classify(self, request: pb.Frames, context: Any) -> pb.Verdict:
        site = self.identify(context)
        stills = vlm.Stills(list(request.jpegs), list(request.seconds))
        if not self.backend:
            return context.abort(StatusCode.UNAVAILABLE, self.vlm_problem())
        if not self.queue.acquire(blocking=False):
            context.abort(
                StatusCode.RESOURCE_EXHAUSTED,
                f"{wire.MAX_QUEUED} requests are already waiting for the VLM",
            )
        try:
            check_stills(stills)
            probabilities = self.backend.second_stage(stills)
        except Failure as failure:
            self.print_once(failure)
            return context.abort(STATUS[failure.kind], failure.cause)
        finally:
            self.queue.release()
        predicted = self.policy.classes.names[probabilities.argmax()] if probabilities.any() else ""
        say(f"site-{site} sent {stills.size} bytes: {predicted or 'no class'}")
        return pb.Verdict(predicted=predicted, probability=probabilities.max())
