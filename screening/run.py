"""--role screen: gate new footage here, and put a few pictures of what is flagged in the outbox."""

import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from ..config import VERSION, Refusal
from ..footage.account import total
from ..footage.reader import Reading
from ..proto import fedgate_pb2 as pb
from ..proto import wire
from ..runtime import models, storage
from ..runtime.settings import Options
from ..runtime.terminal import say
from .budget import Candidates
from .events import Events, event_line
from .judge import Gate, Verdict
from .log import Line, Log
from .outbox import Outbox, pending_events, slip_name
from .upgrade import unpack_parcels
from .watch import Arrival, Arrivals

GATE_CHECK = 15  # seconds between a watcher's questions for a new gate
RETRY = 10  # until it tries a file again, after a disk or a share has failed


class Screener:
    def __init__(self, options: Options, link: wire.Link | None, own_fps: float | None) -> None:
        self.options, self.own_fps = options, own_fps
        self.log, self.events = Log(options.out / "decisions.jsonl"), Events(options.out)
        self.gate_file = options.model or options.out / "gate.safetensors"
        self.outbox = None
        if link:
            unpack_parcels(self.events)
            self.outbox = Outbox(self.events, self.log, link)
            # With no saved gate, there is nothing to do but wait for the server's.
            (link.attempt if self.gate_file.exists() else link.retry)(lambda: self.fetch_gate(link))
        self.open_gate()

    def fetch_gate(self, link: wire.Link) -> None:
        known = models.gate_id(self.gate_file.read_bytes()) if self.gate_file.exists() else ""
        packed = link.call("GetGate", pb.GateRequest(known=known)).model
        if packed:
            storage.write(self.gate_file, packed)

    def open_gate(self) -> None:
        """Raises a Refusal if the newest gate lacks the rule's threshold. No older one stands in."""
        modified = self.gate_file.stat().st_mtime_ns
        self.gate = Gate(self.gate_file, self.options)
        self.modified = modified
        self.normal = self.gate.recipe.classes.names[-1]
        say(f"gate {self.gate.id}, {self.options.rule} rule, on {self.gate.hardware}")

    # One recording.

    def heading(self, arrival: Arrival) -> Line:
        """A verdict holds while these stay the same."""
        video = {"video": str(arrival.source.path), "stamp": storage.fingerprint(arrival.stats)}
        gate = {"rule": self.gate.rule, "gate": self.gate.id, "threshold": self.gate.threshold}
        return video | gate | {"fps": self.own_fps, "release": VERSION}

    def standing(self, arrival: Arrival) -> str:
        """The status of an earlier verdict that still holds."""
        line = self.heading(arrival)
        before_0_3 = {"stamp": storage.fingerprint([stat[:3] for stat in arrival.stats])}
        for one in (line, line | before_0_3):
            pending = self.outbox and self.outbox.pending.get(slip_name(one))
            if pending or self.log.has(one | {"status": "classified"}):
                return pending["status"] if pending else "classified" if self.outbox else "flagged"
        statuses = ["kept"] if self.outbox else ["kept", "flagged"]
        return next((status for status in statuses if self.log.has(line | {"status": status})), "")

    def consider(self, arrival: Arrival) -> None:
        arrival.due = time.monotonic() + RETRY  # if a disk fails, others get their turn first
        reading = self.gate.reading(arrival.source, self.own_fps, arrival.stats)
        if not self.standing(arrival):
            self.judge(arrival, reading)
        if not reading.account.may_pass:
            arrival.gate, arrival.due = self.gate.id, 0.0

    def screen(self, reading: Reading, budget: int) -> Verdict:
        """Run the gate, and store the pictures of the events that it finds."""
        # This file has no name, so not even a kill leaves its pictures behind.
        with tempfile.TemporaryFile(dir=self.options.out) as scratch:
            candidates = Candidates(scratch, self.gate.policy)
            verdict = self.gate.screen(reading, candidates.add)
            for event, pictures in zip(verdict.events, candidates.within(budget), strict=True):
                event.frames = [picture.time for picture in pictures]
                event.pictures = self.events.write(list(map(candidates.jpeg, pictures)))
        return verdict

    def judge(self, arrival: Arrival, reading: Reading) -> None:
        verdict = self.screen(reading, arrival.size)
        segments = [asdict(event) for event in verdict.events]
        if verdict.doubt and not verdict.send:
            return self.fail(arrival, verdict.doubt)
        status = "kept" if not segments else "pending" if self.outbox else "flagged"
        line = self.heading(arrival) | {"status": status, "score": verdict.highest, "bytes_sent": 0}
        line |= {"segments": segments} if segments else {"predicted": self.normal}
        line |= {"unseen": verdict.unseen, "doubt": verdict.doubt}
        if reading.account.may_pass:  # this verdict must not stand for the whole file
            line["stamp"] = storage.fingerprint(arrival.stats, len(verdict.windows))
        (self.outbox.post if self.outbox and segments else self.log.add)(line)
        unseen = f"{total(verdict.unseen):.1f} s unseen" if verdict.unseen else ""
        remarks = filter(None, [f"score {verdict.highest:.3f}", unseen, verdict.doubt])
        say(f"{line['video']}: {status} ({'; '.join(remarks)})")
        for segment in [] if self.outbox else segments:
            say(event_line(str(arrival.source.path), segment))

    def fail(self, arrival: Arrival, error: str) -> None:
        line = self.heading(arrival) | {"status": "error", "error": error, "bytes_sent": 0}
        if not self.log.has(line) or not self.options.watch:  # a watcher may try again and again
            self.log.add(line)
            say(f"{line['video']}: error ({error})")

    # Many recordings.

    def once(self, arrivals: Arrivals) -> Counter[str]:
        """How many videos end in each state, those that were pending from before included."""
        earlier = dict(self.outbox.pending) if self.outbox else {}
        arrivals.scan()
        for arrival in arrivals.present.values():
            arrival.stats = arrival.source.stats()  # its turn may come hours after the scan
            self.consider(arrival)
        if self.outbox:
            self.outbox.link.attempt(self.outbox.deliver, self.normal)
        states = {line["video"]: line["status"] for line in earlier.values()}
        for path, arrival in arrivals.present.items():
            states[str(path)] = self.standing(arrival) or "error"
        return Counter(states.values())

    def watch(self, arrivals: Arrivals) -> None:
        next_sweep, trouble = 0.0, ""
        while True:
            started = time.thread_time()
            arrivals.scan()
            pause = max(1.0, 30 * (time.thread_time() - started))  # scans take 3% of a core at most
            next_scan = time.monotonic() + pause
            try:
                if time.monotonic() > next_sweep:
                    # Pictures outlive --keep-days by a hundredth of it at most, and by an hour.
                    next_sweep = time.monotonic() + min(self.options.keep_days * 864, 3600)
                    sweep(self.options)
                self.catch_up(arrivals, next_scan)
            except (OSError, Refusal) as error:
                if str(error) != trouble:
                    say(f"screening waits, and calls nothing normal: {error}")
                trouble = str(error)
            time.sleep(max(0.0, next_scan - time.monotonic()))

    def catch_up(self, arrivals: Arrivals, until: float) -> None:
        while arrivals.lost:
            if not self.standing(arrivals.lost[0]):
                self.fail(
                    arrivals.lost[0], "it was deleted or written over before it could be read"
                )
            arrivals.lost.pop(0)
        if self.gate_file.stat().st_mtime_ns != self.modified:
            self.open_gate()
        for arrival in arrivals.due(self.gate.id):
            if arrival.source.stats() == arrival.stats:  # else the next scan takes it up
                self.consider(arrival)
            if time.monotonic() > until:
                break


def sweep(options: Options) -> None:
    Events(options.out).sweep(options.keep_days, pending_events(options.out))


def in_background(errand: Callable[[], None], seconds: float, stop: threading.Event) -> None:
    def repeat() -> None:
        while not stop.wait(seconds):
            with suppress(ValueError):  # the channel was closed under it
                errand()

    # No daemon: one that frees the gate's tensors while Python ends would abort the process.
    threading.Thread(target=repeat).start()


def run(names: list[str], options: Options, own_fps: float | None = None) -> None:
    if not names:
        raise Refusal("nothing to screen: name files or folders after the options")
    for name in names:
        if "://" in str(name):  # never shown, since it may hold a password
            raise Refusal(
                "a URL cannot be screened: record the stream into a folder, and --watch that"
            )
        if options.watch and not Path(name).exists():
            raise Refusal(f"there is no {name} to watch: mend the path, or make the folder first")
    arrivals = Arrivals([Path(name) for name in names], options.settle)
    link = None if options.model else wire.Link(options)
    stop = threading.Event()
    with storage.exclusive(options.out):
        sweep(options)  # first of all, since anything after it may fail on a full disk
        try:
            screener = Screener(options, link, own_fps)
            if link and screener.outbox:
                in_background(
                    partial(link.attempt, screener.outbox.deliver, screener.normal), 2, stop
                )
                in_background(partial(link.attempt, screener.fetch_gate, link), GATE_CHECK, stop)
            if options.watch:
                with suppress(KeyboardInterrupt):
                    screener.watch(arrivals)
                return
            states = screener.once(arrivals)
        finally:
            stop.set()
            if link:
                link.close()  # ends a call in flight
            sweep(options)
    if not states:
        raise Refusal(f"there is no footage in {names[0]}: name video files, or folders of them")
    flagged = "{classified} classified, {pending} pending" if link else "{flagged} flagged"
    summary = f"{{kept}} kept, {flagged}, {{error}} errors".format_map(states)
    if states["error"] or states["pending"]:
        raise Refusal(f"{summary}: see {screener.log.path}, and run this again to retry")
    print(summary)
