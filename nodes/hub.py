"""The server's side of the wire. The main thread posts a task, and the sites come to fetch it.

Every call says who the site is and what it holds, so there is no connection to keep track of.
"""

import math
import threading
import time
from collections.abc import Callable, Collection
from typing import Any

from ..config import Recipe, Refusal
from ..proto import fedgate_pb2 as pb
from ..proto import wire
from ..runtime.models import Declaration, total_counts
from ..runtime.settings import Options
from ..runtime.terminal import say
from . import checks

Read = Callable[[int, pb.Reply], Any]  # a site and its reply to its answer, or a Refusal


class Hub:
    def __init__(self, recipe: Recipe, options: Options, declared: dict[int, Declaration]) -> None:
        self.recipe, self.options, self.declared = recipe, options, dict(declared)
        self.changed = threading.Condition()  # guards all that follows
        self.has_begun = bool(declared)  # until then, a site's data may change
        self.holders: dict[int, str] = {}  # the process that holds each site's key
        self.heard = dict.fromkeys(range(recipe.clients), -math.inf)  # the time of its latest pulse
        self.first_asked: dict[str, float] = {}  # by each process that waits for a key
        self.task = pb.Task()
        self.read: Read = lambda site, reply: None
        self.answers: dict[int, Any] = {}
        self.done: set[int] = set()  # the sites for which training is over
        self.waiting = ""  # for whom, in words
        self.usual = 0.0  # the seconds that the last wait took
        self.watch: Callable[[], None] = lambda: None  # may end a wait, by raising

    # The main thread.

    def gather(self) -> None:
        with self.changed:
            self.wait_for(self.declared, "to start")
            if not self.have_both_kinds(self.declared):
                raise Refusal(
                    "the sites together need both normal and anomalous training videos: add some"
                )
            self.has_begun = True

    def ask(self, task: pb.Task, read: Read) -> dict[int, Any]:
        """The sites' answers, in their order."""
        with self.changed:
            task.counts[:] = total_counts(self.declared)
            self.task, self.read, self.answers = task, read, {}
            self.changed.notify_all()
            self.wait_for(self.answers, task.title)
            self.task = pb.Task()
            return dict(sorted(self.answers.items()))

    def wait_for(self, present: Collection[int], title: str) -> None:
        """Until the calls' threads have put all sites into `present`, or --min-clients of them after
        --round-timeout. Once training is over, any one will do.
        """
        started = time.monotonic()
        timeout = self.options.round_timeout or math.inf
        while len(present) < (1 if self.done else self.recipe.clients):
            self.watch()
            waited = time.monotonic() - started
            missing = {n: self.state(n) for n in self.heard if n not in {*present, *self.done}}
            whom = ", ".join(f"site-{n} ({state})" for n, state in missing.items())
            enough = len(present) >= (self.options.min_clients or 0)
            if waited > timeout and enough and self.have_both_kinds(present):
                say(f"{title}: going on without {whom} after --round-timeout")
                break
            is_news = "not connected" in whom or waited > 10 + 2 * self.usual
            if missing and is_news and self.waiting != f"{title}: waiting for {whom}":
                self.waiting = f"{title}: waiting for {whom}"
                say(self.waiting)
            self.changed.wait(1)
        self.waiting = ""
        self.usual = time.monotonic() - started

    def have_both_kinds(self, sites: Collection[int]) -> bool:
        """A round without normal or anomalous videos would teach the model that there are none."""
        counts = total_counts({site: self.declared[site] for site in sites})
        return 0 < counts[-1] < sum(counts)

    def state(self, site: int) -> str:
        is_alive = time.monotonic() < self.heard[site] + wire.SILENCE_SECONDS
        return "at work" if is_alive else "not connected"

    # A call's thread.

    def next_task(self, site: int, reply: pb.Reply) -> pb.Task:
        """Take the site's answer, and give it the task that it has not answered yet, if any."""
        if self.holders.get(site) != reply.join.process and not self.admit(site, reply.join):
            time.sleep(1)  # before the site asks again
            return pb.Task(title="waiting to see whether the last process with this key has ended")
        with self.changed:
            self.changed.wait_for(lambda: self.task.id or not reply.task, 1)  # as after a restart
            task_id, read, answers = self.task.id, self.read, self.answers
        if reply.task and reply.task == task_id:
            answer = read(site, reply)  # the checks take time, so the lock is free meanwhile
            with self.changed:
                answers[site] = answer
                self.changed.notify_all()
        elif reply.task:
            say(f"site-{site}'s answer is stale, and is left out")
        with self.changed:
            self.changed.wait_for(lambda: site in self.done or self.awaits(site), 1)
            if site in self.done:
                return pb.Task(job=pb.Task.DONE, title="training is over")
            return self.task if self.awaits(site) else pb.Task(title=self.waiting)

    def awaits(self, site: int) -> bool:
        return bool(self.task.id) and site not in self.answers

    def admit(self, site: int, join: pb.Join) -> bool:
        """False while it is unclear whether the previous holder of this key is alive."""
        declaration = checks.declaration(join, self.recipe)
        with self.changed:
            known = self.declared.get(site, declaration)
            if self.has_begun and known.binds and known != declaration:
                raise Refusal(
                    "its data has changed since it joined: restore it, or use another --out"
                )
            if self.state(site) == "at work" and self.holders[site] != join.process:
                asked = self.first_asked.setdefault(join.process, time.monotonic())
                if self.heard[site] < asked + 3 * wire.PULSE_SECONDS:
                    return False
                raise Refusal(
                    "its key is in use by another running process: give each site its own"
                )
            self.first_asked.clear()  # whoever still waits, waits for this new holder
            self.holders[site] = join.process
            self.heard[site] = time.monotonic()
            self.declared[site] = declaration
            self.task.counts[:] = total_counts(self.declared)  # a newcomer's classes count too
            say(f"site-{site} joined with {sum(declaration.counts)} training videos")
            self.changed.notify_all()
            return True

    def hear(self, site: int, process: str) -> None:
        if self.holders.get(site) == process:
            self.heard[site] = time.monotonic()
