"""Sends the pictures of events to the server. No other code lets pictures leave a site.

A flagged video has a record in outbox/ until the VLM has answered for all its events. The record is a
copy of the video's "pending" line in the log. So the events are sent even if the log is rotated, or the
recorder deletes the video.
"""

import hashlib
import json
import math
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import grpc

from ..config import Refusal
from ..footage.coverage import is_fully_seen
from ..proto import fedgate_pb2 as pb
from ..proto import wire
from ..runtime import storage
from ..runtime.terminal import say
from .events import EventStore, answer_in, describe_event, name_of
from .log import Line, Log, record_name

# The two gRPC statuses below mean that only one request went wrong. Any other error status means that
# the server cannot be used at present.
REFUSED, FAILED = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.ABORTED
# A run gives up on an event that the server refuses, once this many attempts have failed. There is a
# limit because each attempt sends the event's pictures again.
MAX_REFUSALS = 4
# These are repeated on each step's line.
COMMON_FIELDS = ("video", "stamp", "verdict", "modified", "score", "bytes_sent", "doubt")


def write_record(out: Path, record: Line) -> None:
    storage.write(out / "outbox" / f"{record_name(record)}.json", json.dumps(record), private=True)


def read_records(out: Path) -> dict[str, Line]:
    records = {}
    for file in sorted(out.glob(f"outbox/{storage.FINGERPRINT_PATTERN}.json")):
        with suppress(FileNotFoundError, ValueError):  # it has just been delivered, or is damaged
            records[file.stem] = json.loads(file.read_bytes())
    return records


class Outbox:
    def __init__(self, store: EventStore, log: Log, connection: wire.Connection) -> None:
        self.store, self.log, self.connection = store, log, connection
        self.pending = read_records(store.out)
        for name, record in self.pending.items():  # only the log counts the bytes of each attempt
            record["bytes_sent"] = log.bytes_sent.get(name, record["bytes_sent"])
        self.failures: Counter[str] = Counter()  # by event
        self.next_try: dict[str, float] = {}  # by event, in time.monotonic()
        self.lock = threading.Lock()  # one delivery at a time

    def add(self, record: Line) -> None:
        write_record(self.store.out, record)
        try:
            self.log.add(record)
        finally:
            # Queue the record even if logging fails on a full disk, since the video may be deleted before
            # it is screened again. No picture leaves unlogged: `send` logs each attempt before making it.
            self.pending[record_name(record)] = record

    def remove(self, name: str) -> None:
        (self.store.out / "outbox" / f"{name}.json").unlink(missing_ok=True)
        self.pending.pop(name, None)

    def withdraw(self, name: str | None, stamp: str) -> None:
        """Send no more of this verdict's events, if a later verdict is about the same footage."""
        if name and self.pending.get(name, {}).get("stamp") == stamp:
            self.remove(name)

    def log_step(self, record: Line, status: str, **fields: object) -> None:
        self.log.add(
            {name: record.get(name) for name in COMMON_FIELDS} | {"status": status} | fields
        )
        if "error" in fields:
            record["status"] = status
            say(f"{record['video']}: {status} ({fields['error']})")

    def deliver(self, normal_class: str) -> None:
        """Try to get an answer for each pending event."""
        with self.lock:
            for name, record in list(self.pending.items()):
                for number, event in enumerate(record["segments"]):
                    if name in self.pending:  # the screening thread may withdraw it at any time
                        event |= answer_in(event) or self.get_answer(record, number)
                unanswered = [event for event in record["segments"] if not answer_in(event)]
                if not any(map(self.store.has_pictures, unanswered)):
                    self.log_result(record, normal_class)
                    self.remove(name)

    def log_result(self, record: Line, normal_class: str) -> None:
        """Write a video's last log line, once the video has no events left to send."""
        events = record["segments"]
        fields = {name: record.get(name) for name in ("segments", "unseen", "threshold")}
        if not all(map(answer_in, events)):
            error = "an event's pictures are gone: screen the video again"
            return self.log_step(record, "error", error=error, **fields)
        # The video gets the answer of its highest event. An anomaly goes before no class, and that
        # goes before "normal", which the VLM may answer under --vlm-clears.
        anomalies = [event for event in events if event["predicted"] not in (normal_class, "")]
        without_class = [event for event in events if not event["predicted"]]
        worst = max(anomalies or without_class or events, key=lambda event: event["score"])
        if worst["predicted"] != normal_class or is_fully_seen(record.get("unseen", [])):
            fields |= answer_in(worst)
        if record.get("doubt"):
            return self.log_step(record, "error", error=record["doubt"], **fields)
        self.log_step(record, "classified", **fields)
        record["status"] = "classified"

    def get_answer(self, record: Line, number: int) -> dict:
        """The VLM's answer for an event, or {}. The event is sent if it has no stored answer and is due."""
        event = record["segments"][number]
        name = name_of(event)
        answer = self.store.answer(name)
        is_due = self.next_try.get(name, 0) <= time.monotonic()
        if not answer and is_due and self.store.has_pictures(event):
            answer = self.send(record, number, name)
        if answer:
            fields = {"answer": answer["predicted"], "probability": answer.get("probability")}
            self.log_step(record, "pending", segment=number, event=name, **fields)
            say(describe_event(record["video"], event | answer))
        return answer

    def send(self, record: Line, number: int, name: str) -> dict:
        """Send one event, and return its answer. If the VLM fails on it, return {} and schedule a retry."""
        problem = self.connection.call("Describe", pb.Empty()).vlm_problem
        if problem:
            raise Refusal(problem)
        # Forget the last problem, so that the next one is printed even if it has the same cause.
        self.connection.last_problem = ""
        stills = self.store.stills_to_send(record["segments"][number])
        new_total = {"bytes_sent": record["bytes_sent"] + stills.size}
        hashes = [hashlib.sha256(jpeg).hexdigest() for jpeg in stills.jpegs]
        self.log_step(record, "pending", segment=number, event=name, sha256=hashes, **new_total)
        record |= new_total
        try:
            request = pb.Frames(jpegs=stills.jpegs, seconds=stills.seconds)
            reply = self.connection.call("Classify", request)
        except grpc.RpcError as failure:
            self.failures[name] += 1
            gives_up = failure.code() == REFUSED and self.failures[name] >= MAX_REFUSALS
            wait = math.inf if gives_up else min(5 * 2 ** (self.failures[name] - 1), 3600)
            self.next_try[name] = time.monotonic() + wait
            if failure.code() not in (REFUSED, FAILED):
                raise
            status = "error" if failure.code() == REFUSED else "pending"
            self.log_step(record, status, error=failure.details())
            return {}
        answer = {"predicted": reply.predicted, "probability": reply.probability}
        self.store.save_answer(name, answer)
        return answer
