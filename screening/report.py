"""--role report in a screener's folder: what was flagged, and what left the site."""

from collections import Counter, defaultdict
from pathlib import Path
from urllib.parse import quote

from ..runtime import storage
from ..runtime.tables import as_csv, markdown, table
from .events import Segment
from .log import Line, read_lines

COLUMNS = [
    "time",
    "video",
    "start",
    "end",
    "score",
    "class",
    "frames_sent",
    "bytes_sent",
    "pictures",
]
SHOWN = 200  # events and errors in report.md, which a person reads


def read_events(log: Path) -> tuple[list[Segment], dict[str, Line]]:
    """Each event once, newest first, however often its video was screened; and each video's last line."""
    events: dict[tuple, Segment] = {}
    latest: dict[tuple[str, str], list[Segment]] = {}  # a video's events, by their numbers
    so_far: dict[tuple[str, str], int] = {}  # its bytes
    last = {}
    for line in read_lines(log):
        video = line["video"], line["stamp"]
        unknown = {"time": line["time"], "video": line["video"], "frames_sent": 0, "bytes_sent": 0}
        if line.get("segments"):
            latest[video] = []
        for segment in line.get("segments", []):
            key = (*segment.get("pictures", [])[:1], line["video"], segment["start"])
            older = (*video, segment["start"])  # lines from before 0.3 name no pictures
            event = events.pop(older, None) or events.get(key) or dict(unknown)
            events[key if segment.get("pictures") else older] = event
            event |= segment
            latest[video].append(event)
        if "segment" in line:
            # If the log was rotated in between, only this step of the event is known.
            known = latest.get(video)
            event = (
                known[line["segment"]]
                if known
                else events.setdefault((video, line["segment"]), unknown)
            )
            event |= {"predicted": line["answer"]} if "answer" in line else {}
            if "sha256" in line:  # an attempt to send
                event["frames_sent"] += len(line["sha256"])
                event["bytes_sent"] += max(line["bytes_sent"] - so_far.get(video, 0), 0)
        so_far[video] = line.get("bytes_sent", 0)
        last[line["video"]] = {
            name: line.get(name) for name in ("time", "status", "error", "doubt")
        }
    for event in events.values():
        event["class"] = event.get("predicted", "")
    return sorted(events.values(), key=lambda event: event["time"])[::-1], last


def days_table(events: list[Segment]) -> str:
    days: dict[str, Counter] = defaultdict(Counter)
    for event in events:
        day = days[event["time"][:10]]
        day.update(
            {"events": 1, "frames sent": event["frames_sent"], "bytes sent": event["bytes_sent"]}
        )
        day[f"most like {event['class']}" if event["class"] else "no class"] += 1
    names = ["events", "frames sent", "bytes sent"]
    names += sorted({name for counts in days.values() for name in counts} - set(names))
    rows = [[day, *(f"{counts[name]:,}" for name in names)] for day, counts in days.items()]
    return table("By day", ["day, UTC", *names], rows)


def section(event: Segment, out: Path) -> str:
    guess = f", most like {markdown(event['class'])}" if event["class"] else ", with no class"
    text = f"### {markdown(event['time'])}: possible incident{guess}\n\n{markdown(event['video'])}"
    if "start" in event:
        text += f", from {event['start']:.1f} to {event['end']:.1f} s. Score {event['score']:.2f}"
    text += f". Sent for it: {event['frames_sent']} frames, {event['bytes_sent']:,} bytes.\n\n"
    there = [picture for picture in event.get("pictures", []) if (out / picture).exists()]
    shown = " ".join(f"![{number}]({quote(picture)})" for number, picture in enumerate(there))
    return text + (shown or "Its pictures are no longer kept.")


def build(out: Path) -> None:
    events, last = read_events(out / "decisions.jsonl")
    frames, size = (sum(event[name] for event in events) for name in ("frames_sent", "bytes_sent"))
    states = Counter(line["status"] for line in last.values())
    totals = f"{len(events):,} events. {frames:,} frames and {size:,} bytes left this site"
    problems = [
        [line["time"], markdown(video), markdown(line["error"] or line["doubt"])]
        for video, line in last.items()
        if line["error"] or line["doubt"]
    ]
    sections = [
        "# Screening report",
        f"**{totals}**, by the present log, which counts every attempt.",
        "Videos: " + ", ".join(f"{count:,} {status}" for status, count in states.items()) + ".",
        "An event is footage that the gate flagged, and many are false alarms. Its class is the VLM's"
        " nearest guess, not a finding that anything happened. Times are those of screening, in UTC.",
        days_table(events),
        table(
            "Not fully seen, or not classified",
            ["time", "video", "why"],
            sorted(problems)[::-1][:SHOWN],
        ),
        "## Events",
        f"The newest {min(SHOWN, len(events))}. [events.csv](events.csv) has all {len(events):,}.",
        *(section(event, out) for event in events[:SHOWN]),
    ]
    flat = (event | {"pictures": " ".join(event.get("pictures", []))} for event in events)
    storage.write(
        out / "events.csv", as_csv([COLUMNS, *([*map(one.get, COLUMNS)] for one in flat)])
    )
    storage.write(out / "report.md", "\n\n".join(filter(None, sections)) + "\n")
    print(f"{totals}: see {out / 'report.md'}")
