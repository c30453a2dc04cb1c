"""--role screen: apply the gate to new footage, and put a few pictures of each event in the outbox."""

import math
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
from ..footage.coverage import Spans, describe_unseen, is_fully_seen, total_seconds
from ..footage.listing import DAY
from ..footage.reader import Reader
from ..proto import fedgate_pb2 as pb
from ..proto import wire
from ..runtime import storage, weights_file
from ..runtime.settings import Options
from ..runtime.terminal import say
from .budget import PictureBudget
from .events import EventStore, describe_event, name_of
from .judge import Gate, Verdict
from .log import Line, Log, State
from .outbox import Outbox, read_records
from .scanner import Recording, Scanner
from .upgrade import migrate_outbox

GATE_CHECK_SECONDS = 15  # between requests for a new gate
RETRY_SECONDS = 10  # before a file is tried again, after a disk or a network share has failed


class Screener:
    def __init__(
        self, options: Options, connection: wire.Connection | None, source_fps: float | None
    ) -> None:
        """Without a connection, events are stored, but not sent."""
        self.options, self.source_fps = options, source_fps
        self.log = Log(options.out / "decisions.jsonl")
        self.store = EventStore(options.out)
        self.gate_file = options.model or options.out / "gate.safetensors"
        self.last_problem = ""  # why --watch paused, so that the same cause is printed only once
        self.outbox = None
        if connection:
            migrate_outbox(self.store)
            self.outbox = Outbox(self.store, self.log, connection)
            if self.gate_file.exists():
                connection.try_once(self.fetch_gate, connection)
            else:  # there is nothing to do but wait for the server
                connection.retry(lambda: self.fetch_gate(connection))
        self.load_gate()

    def fetch_gate(self, connection: wire.Connection) -> None:
        known = weights_file.gate_id(self.gate_file.read_bytes()) if self.gate_file.exists() else ""
        packed = connection.call("GetGate", pb.GateRequest(known=known)).model
        if packed:
            storage.write(self.gate_file, packed)

    def load_gate(self) -> None:
        """Load the gate file. Raises a Refusal if the gate has no threshold for the chosen --rule."""
        modified = self.gate_file.stat().st_mtime_ns
        self.gate = Gate(self.gate_file, self.options)
        self.gate_modified = modified
        self.normal_class = self.gate.policy.classes.names[-1]
        say(f"gate {self.gate.id}, {self.options.rule} rule, on {self.gate.hardware}")

    def deliver(self) -> None:
        if self.outbox:
            self.outbox.connection.try_once(self.outbox.deliver, self.normal_class)

    # One recording.

    def log_key(self, recording: Recording) -> Line:
        """The log fields that a verdict depends on. The verdict is reused while they stay the same."""
        key = {
            "video": str(recording.source.path),
            "stamp": storage.fingerprint(recording.stats),  # of the files' names, sizes and times
            "rule": self.gate.rule,
            "gate": self.gate.id,
            "threshold": self.gate.threshold,
            "fps": self.source_fps,
            "release": VERSION,  # another release may read footage differently
        }
        return key | {"verdict": storage.fingerprint(key), "modified": recording.modified}

    def cached_status(self, recording: Recording) -> str:
        """The status of an earlier verdict that can be reused, or "" if there is none."""
        key = self.log_key(recording)
        record = self.outbox and self.outbox.pending.get(key["verdict"])
        if record:
            return record["status"]
        status = self.log.state(key).status
        if not self.outbox and status in ("flagged", "classified"):
            return "flagged"
        # "flagged" means that events were found in a run without a server (--model). If there is a
        # server now, the video must be screened again, so that its events are sent.
        return status if status in ("kept", "classified") else ""

    def screen_if_needed(self, recording: Recording) -> None:
        reader = self.gate.reader(recording.source, self.source_fps, recording.stats)
        key = self.log_key(recording)
        try:
            waiting = self.outbox and self.outbox.pending.get(key["verdict"])
            if waiting and not self.log.state(key).status:  # another verdict was logged meanwhile
                self.log.add(waiting | {"status": "pending"})
            if not self.cached_status(recording):
                max_bytes = math.inf if self.gate.is_papers_rule else recording.size
                self.log_verdict(recording, self.screen(reader, max_bytes), reader)
                self.last_problem = ""
        finally:  # a failed attempt, however slow, goes to the back of the queue
            recording.due_at = time.monotonic() + RETRY_SECONDS
        if not reader.coverage.is_machine_fault:
            recording.screened_by, recording.due_at = self.gate.id, 0.0

    def screen(self, reader: Reader, max_bytes: float) -> Verdict:
        """Run the gate, and store the pictures of the events that it finds."""
        # The scratch file is unnamed, so the system deletes it even if this process is killed.
        with tempfile.TemporaryFile(dir=self.options.out) as scratch:
            budget = PictureBudget(scratch, self.gate.policy)
            verdict = self.gate.screen(reader, save_frames=budget.add_event)
            for event, pictures in zip(verdict.events, budget.within(max_bytes), strict=True):
                event.frames = [picture.time for picture in pictures]
                event.pictures = self.store.save_pictures(list(map(budget.jpeg, pictures)))
        return verdict

    def log_verdict(self, recording: Recording, verdict: Verdict, reader: Reader) -> None:
        if verdict.doubt and not verdict.send:
            return self.log_error(recording, verdict.doubt, verdict.unseen)
        events = [asdict(event) for event in verdict.events]
        line: Line = self.log_key(recording) | {"score": verdict.highest, "bytes_sent": 0}
        line |= {"segments": events, "unseen": verdict.unseen, "doubt": verdict.doubt}
        if reader.coverage.is_machine_fault:
            # Only a part of the recording was read, so this must not pass for the verdict on all of it.
            line["verdict"] = storage.fingerprint(line["verdict"], len(verdict.windows))
        earlier = self.log.states.get(line["video"], State()).verdict
        if not events:
            line["status"] = "kept"
            line["predicted"] = self.normal_class if is_fully_seen(verdict.unseen) else None
        elif self.outbox:  # which logs any doubt as an error, once the events are sent
            line["status"] = "pending"
        else:
            line |= {"status": "error" if verdict.doubt else "flagged", "error": verdict.doubt}
        if events and self.outbox:
            self.outbox.add(dict(line))  # a copy, since the outbox's thread changes it
        else:
            self.log.add(line)
        if self.outbox and earlier != line["verdict"] and not verdict.doubt:
            self.outbox.withdraw(earlier, line["stamp"])
        remarks = [f"score {verdict.highest:.3f}", describe_unseen(verdict.unseen), verdict.doubt]
        say(f"{line['video']}: {line['status']} ({'; '.join(filter(None, remarks))})")
        if not self.outbox:  # the outbox prints each event when it has the answer
            for event in events:
                say(describe_event(str(recording.source.path), event))

    def log_error(self, recording: Recording, error: str, unseen: Spans) -> None:
        line = self.log_key(recording) | {"status": "error", "error": error, "bytes_sent": 0}
        if self.log.state(line).error != error or not self.options.watch:  # which retries for ever
            self.log.add(line | {"unseen": unseen})
            remarks = filter(None, [error, describe_unseen(unseen)])
            say(f"{line['video']}: error ({'; '.join(remarks)})")

    # Many recordings.

    def screen_once(self, scanner: Scanner) -> Counter[str]:
        """Screen each recording, and count the videos by status, including any pending from earlier runs."""
        earlier = dict(self.outbox.pending) if self.outbox else {}
        scanner.scan()
        for recording in scanner.recordings.values():
            recording.stats = recording.source.stats()  # its turn may come hours after the scan
            self.screen_if_needed(recording)
        self.deliver()
        statuses = {record["video"]: record["status"] for record in earlier.values()}
        for path, recording in scanner.recordings.items():
            statuses[str(path)] = self.cached_status(recording) or "error"
        # What an earlier version of a recording left in the outbox counts too.
        waiting = self.outbox.pending.copy() if self.outbox else {}
        statuses |= {record["video"]: record["status"] for record in waiting.values()}
        return Counter(statuses.values())

    def unseen_summary(self, scanner: Scanner) -> str:
        """The end of the closing count, if any recording has too much unseen time to be normal."""
        states = (self.log.state(self.log_key(one)) for one in scanner.recordings.values())
        seconds = [total_seconds(state.unseen) for state in states if state.unseen]
        if not seconds:
            return ""
        return f"; {len(seconds)} not fully seen, with {sum(seconds):.1f} s unseen"

    def watch(self, scanner: Scanner) -> None:
        next_cleanup = 0.0
        while True:
            started = time.thread_time()
            scanner.scan()
            pause = max(1.0, 30 * (time.thread_time() - started))  # scans take 3% of a core at most
            next_scan = time.monotonic() + pause
            try:
                if time.monotonic() > next_cleanup:
                    # The interval between clean-ups is 1% of --keep-days, and at most an hour.
                    interval = min(self.options.keep_days * DAY / 100, 3600)
                    next_cleanup = time.monotonic() + interval
                    delete_old_pictures(self.options)
                self.catch_up(scanner, until=next_scan)
            except (OSError, Refusal) as error:
                if str(error) != self.last_problem:
                    say(f"screening is paused, so new recordings are not being checked: {error}")
                self.last_problem = str(error)
            time.sleep(max(0.0, next_scan - time.monotonic()))

    def catch_up(self, scanner: Scanner, until: float) -> None:
        while scanner.lost:
            if not self.cached_status(scanner.lost[0]):
                error = "it was deleted or overwritten before it was read"
                self.log_error(scanner.lost[0], error, unseen=[])
            scanner.lost.pop(0)  # only after logging, which may fail on a full disk
        if self.gate_file.stat().st_mtime_ns != self.gate_modified:
            self.load_gate()
        for recording in scanner.due(self.gate.id):
            if recording.source.stats() == recording.stats:  # if not, the next scan sees the change
                self.screen_if_needed(recording)
            if time.monotonic() > until:
                break


def delete_old_pictures(options: Options) -> None:
    store = EventStore(options.out)
    records = read_records(options.out).values()
    in_outbox = {name_of(event) for record in records for event in record["segments"]}
    unanswered = {name for name in in_outbox if not store.answer(name)}
    store.delete_old_pictures(options.keep_days, pending=unanswered)


def repeat_in_background(task: Callable[[], None], seconds: float, stop: threading.Event) -> None:
    def repeat() -> None:
        while not stop.wait(seconds):
            with suppress(ValueError):  # the connection was closed in mid-call
                task()

    # A daemon thread could free the gate's tensors while Python exits, which aborts the process.
    # So this is an ordinary thread.
    threading.Thread(target=repeat).start()


def run(paths: list[str], options: Options, source_fps: float | None = None) -> None:
    if not paths:
        raise Refusal("nothing to screen: name files or folders after the options")
    for path in paths:
        if "://" in str(path):  # the URL is not printed, since it may hold a password
            raise Refusal(
                "a URL cannot be screened: record the stream into a folder, and --watch that"
            )
        if options.watch and not Path(path).exists():
            raise Refusal(f"there is no {path} to watch: fix the path, or make the folder first")
    scanner = Scanner([Path(path) for path in paths], options.settle)
    connection = None if options.model else wire.Connection(options)
    stop = threading.Event()
    with storage.exclusive(options.out, subfolders=["outbox", "events"]):
        delete_old_pictures(options)  # free space first: later steps may fail on a full disk
        try:
            screener = Screener(options, connection, source_fps)
            if connection:
                repeat_in_background(screener.deliver, 2, stop)
                fetch_gate = partial(connection.try_once, screener.fetch_gate, connection)
                repeat_in_background(fetch_gate, GATE_CHECK_SECONDS, stop)
            if options.watch:
                with suppress(KeyboardInterrupt):
                    screener.watch(scanner)
                return
            counts = screener.screen_once(scanner)
        finally:
            stop.set()
            if connection:
                connection.close()  # ends any call that is under way
            delete_old_pictures(options)
    if not counts:
        raise Refusal(f"there is no footage in {paths[0]}: name video files, or folders of them")
    statuses = ["kept", "classified", "pending"] if connection else ["kept", "flagged"]
    summary = (
        "".join(f"{counts[status]} {status}, " for status in statuses) + f"{counts['error']} errors"
    )
    summary += screener.unseen_summary(scanner)
    if counts["error"] or counts["pending"]:
        raise Refusal(f"{summary}: see {screener.log.path}, and run this again to retry")
    print(summary)
