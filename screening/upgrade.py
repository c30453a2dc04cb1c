"""Releases before 0.3 kept an event's pictures in a parcel, outbox/<slip>-<n>.frames."""

from contextlib import suppress

from google.protobuf.message import DecodeError

from ..proto import fedgate_pb2 as pb
from .events import Events
from .log import read_lines
from .outbox import answer_in, read_slips, slip_name, write_slip


def unpack_parcels(events: Events) -> None:
    """Into events and slips. Until the last step, nothing is lost by a crash."""
    outbox = events.out / "outbox"
    parcels = list(outbox.glob("[0-9a-f]" * 32 + "-[0-9]*.frames"))
    if not parcels:
        return
    pending = read_slips(events.out)  # 0.1 wrote none, and 0.2 noted the answers in the log alone
    for line in read_lines(events.out / "decisions.jsonl"):
        slip = slip_name(line)
        if line.get("segments") and line["status"] == "pending":
            pending[slip] = line
        elif line["status"] == "classified":
            pending.pop(slip, None)
        elif slip in pending and "segment" in line:
            pending[slip]["bytes_sent"] = line["bytes_sent"]
            if "answer" in line:
                answer = answer_in(line | {"predicted": line["answer"]})
                pending[slip]["segments"][line["segment"]].update(answer)
    for slip in pending.keys() & {parcel.name[:32] for parcel in parcels}:
        for number, segment in enumerate(pending[slip]["segments"]):
            segment["pictures"] = []
            with suppress(FileNotFoundError, DecodeError):
                frames = pb.Frames.FromString((outbox / f"{slip}-{number}.frames").read_bytes())
                segment["pictures"] = events.write(list(frames.jpegs))
        write_slip(events.out, pending[slip])
    for parcel in parcels:
        parcel.unlink()
