"""The sites as the server sees them over gRPC. The main thread posts a task, and the sites fetch it.

Every call says who the site is, so there is no connection to keep track of. The checks here guard
against accidents: a dishonest site can still poison the model.
"""

import math
import threading
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from safetensors import SafetensorError

from ..config import Recipe, Refusal
from ..model import Weights
from ..proto import fedgate_pb2 as pb
from ..proto import wire
from ..runtime.settings import Options
from ..runtime.site_records import Declaration, total_counts
from ..runtime.terminal import say


class CheckedReply(NamedTuple):
    message: pb.Reply
    tensors: Weights  # the message's tensors, unpacked


def check_reply(site: int, task: pb.Task, reply: pb.Reply, expected: Weights) -> CheckedReply:
    """Unpack a reply. Its tensors must be finite, and match `expected` in name, shape and type."""

    def refusal(problem: str) -> Refusal:
        return Refusal(f"{task.title}: the reply of site-{site} has {problem}")

    try:
        tensors = wire.unpack(reply.tensors) if expected else {}  # validation returns no tensors
    except (SafetensorError, KeyError):  # KeyError: a type that torch does not have
        raise refusal("tensors that cannot be read") from None
    if tensors.keys() != expected.keys():
        raise refusal(f"wrong names, such as {min(tensors.keys() ^ expected.keys())[:80]!r}")
    for name, tensor in tensors.items():
        if (tensor.shape, tensor.dtype) != (expected[name].shape, expected[name].dtype):
            raise refusal(f"the wrong shape or type for {name}")
        if not torch.isfinite(tensor.sum()):  # the sum is finite only if every value is
            raise refusal(f"NaN or infinity in {name}, perhaps from too high an --lr")
        if "running_var" in name and tensor.min() < 0:
            raise refusal(f"a negative variance in {name}")
    scores = [score for video in reply.validation for score in (video.mean, video.highest)]
    if not all(map(math.isfinite, [reply.loss, *scores])):
        raise refusal("NaN or infinity in its loss or its scores, perhaps from too high an --lr")
    return CheckedReply(reply, tensors)


class RemoteSites:
    def __init__(self, recipe: Recipe, options: Options, declared: dict[int, Declaration]) -> None:
        self.recipe = recipe
        self.options = options
        self.changed = threading.Condition()  # held while the fields below are changed
        # The sites.
        self.declared = dict(declared)  # what each site said of its data when it joined
        self.has_begun = bool(declared)  # a site's data may change only before training begins
        self.process_ids: dict[int, str] = {}  # for each site, the random id of its client process
        self.last_heartbeat = dict.fromkeys(range(recipe.clients), -math.inf)
        self.first_asked: dict[str, float] = {}  # when each waiting process first asked to join
        # The sites that have nothing left to do. `Server.serve` fills this in, once training is over.
        self.finished_sites: set[int] = set()
        # The current task.
        self.task = pb.Task()
        self.expected: Weights = {}
        self.replies: dict[int, CheckedReply] = {}
        # Waiting for the sites.
        self.status = ""  # the printed line that says which sites the server is waiting for
        self.last_wait = 0.0  # how long the previous wait took, in seconds
        # Called repeatedly during a wait. It may raise an exception to end the wait.
        self.while_waiting: Callable[[], None] = lambda: None

    # The main thread calls the methods below.

    def wait_until_joined(self) -> None:
        with self.changed:
            self.wait_for_sites(self.declared, title="to start")
            if not self.have_normal_and_anomalous(self.declared):
                raise Refusal(
                    "the sites together need both normal and anomalous training videos: add some"
                )
            self.has_begun = True

    def ask(self, task: pb.Task, expected: Weights) -> dict[int, CheckedReply]:
        """Post the task, and return the sites' replies, sorted by site number."""
        with self.changed:
            task.counts[:] = total_counts(self.declared)
            self.task, self.expected, self.replies = task, expected, {}
            self.changed.notify_all()
            self.wait_for_sites(self.replies, task.title)
            self.task = pb.Task()
            return dict(sorted(self.replies.items()))

    def wait_for_sites(self, present: Collection[int], title: str) -> None:
        """Block until every site is in `present`, a collection that gRPC's threads add to meanwhile.

        Once --round-timeout seconds have passed, stop waiting if at least --min-clients sites are
        present. `title` begins each printed line.
        """
        started = time.monotonic()
        timeout = self.options.round_timeout or math.inf
        # After training, when `finished_sites` is no longer empty, the server stays up for sites that
        # missed validation. It updates the gate's threshold as each one replies, so it waits for only one.
        needed = 1 if self.finished_sites else self.recipe.clients
        while len(present) < needed:
            self.while_waiting()
            waited = time.monotonic() - started
            missing = sorted(self.last_heartbeat.keys() - {*present, *self.finished_sites})
            names = ", ".join(
                f"site-{site} ({'working' if self.is_connected(site) else 'not connected'})"
                for site in missing
            )
            has_enough = len(present) >= (self.options.min_clients or 0)
            if waited > timeout and has_enough and self.have_normal_and_anomalous(present):
                say(f"{title}: going on without {names} after --round-timeout")
                break
            # Print who is missing if a site is offline, or this wait is far longer than the last.
            is_worth_printing = (
                not all(map(self.is_connected, missing)) or waited > 10 + 2 * self.last_wait
            )
            if missing and is_worth_printing and self.status != f"{title}: waiting for {names}":
                self.status = f"{title}: waiting for {names}"
                say(self.status)
            self.changed.wait(1)
        self.status = ""
        self.last_wait = time.monotonic() - started

    def have_normal_and_anomalous(self, sites: Collection[int]) -> bool:
        """Whether these sites together have normal and anomalous training videos. A round needs both."""
        counts = total_counts({site: self.declared[site] for site in sites})
        return 0 < counts[-1] < sum(counts)  # the last class is the normal one

    def is_connected(self, site: int) -> bool:
        return time.monotonic() < self.last_heartbeat[site] + wire.HEARTBEAT_TIMEOUT

    # gRPC's threads call the methods below, to handle the sites' requests.

    def next_task(self, site: int, reply: pb.Reply) -> pb.Task:
        """Return the task that the site has not yet done, if there is one.

        Each site polls this method with a `Reply` message, even if it has no result yet. `reply.join`
        always describes the site's process and its data. If the site has just finished a task,
        `reply.task` is that task's id, and the other fields hold the result.
        """
        if self.process_ids.get(site) != reply.join.process and not self.admit(site, reply.join):
            time.sleep(1)  # before the site asks again
            return pb.Task(
                title="another process was using this key: waiting to see if it has stopped"
            )
        with self.changed:
            # A server that has just restarted needs a moment to post the interrupted task again. Wait for
            # that task, or the site's reply to it would be discarded.
            if reply.task:
                self.changed.wait_for(lambda: self.task.id, timeout=1)
            task, expected, replies = self.task, self.expected, self.replies
        if reply.task and reply.task == task.id:
            checked = check_reply(site, task, reply, expected)  # slow, so the lock is not held
            with self.changed:
                replies[site] = checked
                self.changed.notify_all()
        elif reply.task:
            say(f"site-{site}'s reply is for an earlier task, and is left out")
        with self.changed:
            self.changed.wait_for(
                lambda: site in self.finished_sites or self.has_task_for(site), timeout=1
            )
            if site in self.finished_sites:
                return pb.Task(job=pb.Task.DONE, title="training is over")
            return self.task if self.has_task_for(site) else pb.Task(title=self.status)

    def has_task_for(self, site: int) -> bool:
        return bool(self.task.id) and site not in self.replies

    def admit(self, site: int, join: pb.Join) -> bool:
        """Let a new process act as this site. Return False if the process must wait and ask again."""
        videos = sum(join.counts)
        classes = len(self.recipe.outputs)
        if len(join.counts) != classes or not 1 <= videos <= wire.MAX_VIDEOS:
            raise Refusal(
                f"this site reports {videos} training videos in {len(join.counts)} classes,"
                f" and the limit is 1 to {wire.MAX_VIDEOS} videos in {classes} classes"
            )
        # `join.data` is one hash of all the site's videos. `join.anomalies` has a hash of each anomalous
        # validation video, so that copies count once. Truncate them, to limit the checkpoint's size.
        anomalies = [digest[:16] for digest in join.anomalies]
        declaration = Declaration(list(join.counts), join.data[:64], anomalies)
        with self.changed:
            stored = self.declared.get(site, declaration)
            # Skip this check if an earlier version of FedGate wrote the checkpoint, since that version
            # hashed the same videos differently.
            if self.has_begun and stored.is_from_this_release and stored != declaration:
                raise Refusal(
                    "its data has changed since it joined: restore it, or use another --out"
                )
            if self.is_connected(site) and self.process_ids[site] != join.process:
                # Another process acted as this site a moment ago, but it may since have been killed.
                # So wait until its heartbeats either stop, or show that it is still running.
                asked = self.first_asked.setdefault(join.process, time.monotonic())
                has_proved_alive = self.last_heartbeat[site] >= asked + 3 * wire.HEARTBEAT_SECONDS
                if not has_proved_alive:
                    return False
                raise Refusal(
                    "its key is in use by another running process: give each site its own"
                )
            self.first_asked.clear()  # any other waiting process starts its wait again
            self.process_ids[site] = join.process
            self.last_heartbeat[site] = time.monotonic()
            self.declared[site] = declaration
            # The site may be joining in the middle of a round, so update the current task's class counts.
            self.task.counts[:] = total_counts(self.declared)
            say(f"site-{site} joined with {videos} training videos")
            self.changed.notify_all()
            return True

    def heartbeat(self, site: int, process: str) -> None:
        if self.process_ids.get(site) == process:
            self.last_heartbeat[site] = time.monotonic()
