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
from .events import Events, Segment, event_line, name_of
from .log import Line, Log

REFUSED, FAILED = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.ABORTED  # of one request alone
MOST_REFUSALS = 4  # until the next start, since each try sends the pictures again
CARRIED = ("video", "stamp", "score", "bytes_sent", "unseen", "doubt")  # by each line


def slip_name(line: Line) -> str:
    return storage.fingerprint((line["video"], line["stamp"]))


def read_slips(out: Path) -> dict[str, Line]:
    slips = {}
    for file in sorted(out.glob("outbox/*.json")):
        with suppress(OSError, ValueError, LookupError, TypeError):  # a file of the user's
            line = json.loads(file.read_bytes())
            if slip_name(line) == file.stem:
                slips[file.stem] = line
    return slips


class Outbox:
    def __init__(self, events: Events, log: Log, link: wire.Link) -> None:
        self.folder, self.events, self.log, self.link = events.out / "outbox", events, log, link
        self.pending = read_slips(events.out)
        self.next_try: dict[str, float] = {}  # of each event that has failed, by time.monotonic()
        self.tries: Counter[str] = Counter()
        self.lock = threading.Lock()  # one delivery at a time

    def post(self, line: Line) -> None:
        storage.write(self.folder / f"{slip_name(line)}.json", json.dumps(line))
        self.log.add(line)
        self.pending[slip_name(line)] = line

    def record(self, line: Line, status: str, **facts: object) -> None:
        self.log.add({name: line.get(name) for name in CARRIED} | {"status": status} | facts)
        line["status"] = status if "segment" not in facts else line["status"]  # a step leaves it
        if "error" in facts:
            say(f"{line['video']}: {status} ({facts['error']})")

    def deliver(self, normal: str) -> None:
        with self.lock:
            for slip, line in list(self.pending.items()):
                segments = line["segments"]
                try:
                    for number, segment in enumerate(segments):
                        segment |= answer_in(segment) or self.answer(line, number)
                    if not all(map(answer_in, segments)):
                        continue
                    # With --vlm-clears, the VLM may clear one event and not another.
                    worst = max(
                        segments, key=lambda one: (one["predicted"] != normal, one["score"])
                    )
                    self.record(line, "classified", segments=segments, **answer_in(worst))
                except (FileNotFoundError, LookupError):
                    self.record(line, "error", error="its pictures are gone: screen it again")
                (self.folder / f"{slip}.json").unlink(missing_ok=True)
                del self.pending[slip]

    def answer(self, line: Line, number: int) -> Segment:
        """Empty if there is none yet. Pictures that have an answer are never sent again."""
        segment = line["segments"][number]
        name = name_of(segment)
        if self.next_try.get(name, 0) > time.monotonic():
            return {}
        answer = answer_in(self.events.note(name)) or self.send(line, number, name)
        if answer:
            self.record(
                line,
                "pending",
                segment=number,
                answer=answer["predicted"],
                probability=answer.get("probability"),
            )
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
        storage.write(self.folder / f"{slip_name(line)}.json", json.dumps(line | sent))
        self.record(line, "pending", segment=number, sha256=hashes, **sent)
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
