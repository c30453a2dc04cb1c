"""The only way by which pictures leave a site.

A flagged video has a slip here, which is its "pending" line, until each of its events has an answer.
So it outlives a rotated log, and a recorder that deletes old files.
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
from ..proto import fedgate_pb2 as pb
from ..proto import wire
from ..runtime import storage
from ..runtime.terminal import say
from .events import NAME, Events, Segment, event_line, name_of
from .log import Line, Log

REFUSED, FAILED = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.ABORTED  # of one request alone
MOST_REFUSALS = 4  # until the next start, since each try sends the pictures again
CARRIED = ("video", "stamp", "score", "bytes_sent", "doubt")  # by each line
GONE = "its pictures are gone: screen it again"


def slip_name(line: Line) -> str:
    return storage.fingerprint((line["video"], line["stamp"]))


def write_slip(out: Path, line: Line) -> None:
    storage.write(out / "outbox" / f"{slip_name(line)}.json", json.dumps(line), private=True)


def read_slips(out: Path) -> dict[str, Line]:
    slips = {}
    for file in sorted(out.glob(f"outbox/{NAME}.json")):
        with suppress(FileNotFoundError, ValueError):  # it has just been delivered, or is damaged
            slips[file.stem] = json.loads(file.read_bytes())
    return slips


def pending_events(out: Path) -> set[str]:
    return {name_of(segment) for line in read_slips(out).values() for segment in line["segments"]}


class Outbox:
    def __init__(self, events: Events, log: Log, link: wire.Link) -> None:
        self.folder, self.events, self.log, self.link = events.out / "outbox", events, log, link
        self.pending = read_slips(events.out)
        self.next_try: dict[str, float] = {}  # of each event that has failed, by time.monotonic()
        self.tries: Counter[str] = Counter()
        self.lock = threading.Lock()  # one delivery at a time

    def post(self, line: Line) -> None:
        write_slip(self.events.out, line)
        self.log.add(line)
        self.pending[slip_name(line)] = line

    def record(self, line: Line, status: str, **facts: object) -> None:
        self.log.add({name: line.get(name) for name in CARRIED} | {"status": status} | facts)
        if "error" in facts:
            line["status"] = status
            say(f"{line['video']}: {status} ({facts['error']})")

    def deliver(self, normal: str) -> None:
        with self.lock:
            for slip, line in list(self.pending.items()):
                for number, segment in enumerate(line["segments"]):
                    segment |= answer_in(segment) or self.answer(line, number)
                unanswered = [segment for segment in line["segments"] if not answer_in(segment)]
                if not any(map(self.events.has_pictures, unanswered)):
                    self.close(line, normal)
                    (self.folder / f"{slip}.json").unlink(missing_ok=True)
                    del self.pending[slip]

    def close(self, line: Line, normal: str) -> None:
        """Write a video's last line, once nothing of it is left to send."""
        segments = line["segments"]
        facts = {name: line.get(name) for name in ("segments", "unseen", "threshold")}
        if not all(map(answer_in, segments)):
            return self.record(line, "error", error=GONE, **facts)
        # With --vlm-clears, the VLM may clear one event and not another.
        worst = max(segments, key=lambda one: (one["predicted"] != normal, one["score"]))
        self.record(line, "classified", **facts, **answer_in(worst))
        line["status"] = "classified"

    def answer(self, line: Line, number: int) -> Segment:
        """Empty if there is none yet. Pictures that have an answer are never sent again."""
        segment = line["segments"][number]
        name = name_of(segment)
        answer = answer_in(self.events.note(name))
        is_due = self.next_try.get(name, 0) <= time.monotonic()
        if not answer and is_due and self.events.has_pictures(segment):
            answer = self.send(line, number, name)
        if answer:
            facts = {"answer": answer["predicted"], "probability": answer.get("probability")}
            self.record(line, "pending", segment=number, event=name, **facts)
            say(event_line(line["video"], segment | answer))
        return answer

    def send(self, line: Line, number: int, name: str) -> Segment:
        """An event's failure makes only that event wait."""
        problem = self.link.call("Describe", pb.Empty()).vlm_problem
        if problem:
            raise Refusal(problem)
        self.link.said = ""
        stills = self.events.stills(line["segments"][number])
        sent = {"bytes_sent": line["bytes_sent"] + stills.size}
        hashes = [hashlib.sha256(jpeg).hexdigest() for jpeg in stills.jpegs]
        write_slip(self.events.out, line | sent)
        self.record(line, "pending", segment=number, event=name, sha256=hashes, **sent)
        line |= sent
        try:
            reply = self.link.call(
                "Classify", pb.Frames(jpegs=stills.jpegs, seconds=stills.seconds)
            )
        except grpc.RpcError as failure:
            self.tries[name] += 1
            is_hopeless = failure.code() == REFUSED and self.tries[name] >= MOST_REFUSALS
            wait = math.inf if is_hopeless else min(5 * 2 ** (self.tries[name] - 1), 3600)
            self.next_try[name] = time.monotonic() + wait
            if failure.code() not in (REFUSED, FAILED):
                raise
            self.record(
                line, "error" if failure.code() == REFUSED else "pending", error=failure.details()
            )
            return {}
        answer = {"predicted": reply.predicted, "probability": reply.probability}
        self.events.update(name, answer)
        return answer


def answer_in(facts: Segment) -> Segment:
    return {name: facts[name] for name in ("predicted", "probability") if name in facts}
