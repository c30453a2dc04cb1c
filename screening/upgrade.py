"""Migrates the outbox of releases 0.1 and 0.2, which kept pictures in outbox/<record>-<n>.frames."""

from contextlib import suppress

from google.protobuf.message import DecodeError

from ..proto import fedgate_pb2 as pb
from ..runtime import storage
from .events import EventStore, answer_in
from .log import read_lines, record_name
from .outbox import read_records, write_record


def migrate_outbox(store: EventStore) -> None:
    """Move pending pictures into events/. The old files are deleted last, so a crash loses nothing."""
    outbox = store.out / "outbox"
    legacy_files = list(outbox.glob(f"{storage.FINGERPRINT_PATTERN}-[0-9]*.frames"))
    if not legacy_files:
        return
    # Release 0.1 wrote no outbox records, and release 0.2 wrote the VLM's answers only to the log. So
    # the records are rebuilt by replaying the log.
    pending = read_records(store.out)
    for line in read_lines(store.out / "decisions.jsonl"):
        name = record_name(line)
        if line.get("segments") and line["status"] == "pending":
            pending[name] = line
        elif line["status"] == "classified":
            pending.pop(name, None)
        elif name in pending and "segment" in line:
            pending[name]["bytes_sent"] = line["bytes_sent"]
            if "answer" in line:
                answer = answer_in(line | {"predicted": line["answer"]})
                pending[name]["segments"][line["segment"]].update(answer)
    for name in pending.keys() & {file.name.partition("-")[0] for file in legacy_files}:
        for number, event in enumerate(pending[name]["segments"]):
            with suppress(FileNotFoundError, DecodeError):
                frames = pb.Frames.FromString((outbox / f"{name}-{number}.frames").read_bytes())
                event["pictures"] = store.save_pictures(list(frames.jpegs))
        write_record(store.out, pending[name])
    for file in legacy_files:
        file.unlink()
