"""--role report in a screener's folder: what was flagged, and what left the site."""

from collections import Counter, defaultdict
from pathlib import Path
from urllib.parse import quote

from ..runtime import storage
from ..runtime.tables import as_csv, markdown, table
from .events import Segment, name_of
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
    "threshold",
    "frames",
]
SHOWN = 200  # events and errors in report.md, which a person reads


def read_events(log: Path) -> tuple[list[Segment], dict[str, Line]]:
    """Each event once, newest first, however often its video was screened; and each video's last line."""
    events: dict[str, Segment] = {}
    names: dict[str, str] = {}  # by video and number, for older steps that do not name their event
    attempts = []  # to send an event
    bytes_so_far: Counter[tuple] = Counter()
    last = {}
    for line in read_lines(log):
        video = line["video"], line["stamp"]
        for number, segment in enumerate(line.get("segments", [])):
            nameless = str((video, number))  # before 0.3, events had no names
            name = name_of(segment) or nameless
            if line["status"] != "flagged":
                names[nameless] = name
            event = events.setdefault(name, {"time": line["time"]})
            event |= segment | {"video": line["video"], "threshold": line.get("threshold")}
        if "segment" in line:
            size = max(line["bytes_sent"] - bytes_so_far[video], 0)
            attempts.append((line, size))
        bytes_so_far[video] = line.get("bytes_sent", 0)
        last[line["video"]] = line

    for line, size in attempts:
        nameless = str(((line["video"], line["stamp"]), line["segment"]))
        name = line.get("event") or names.get(nameless, nameless)
        # If the log was rotated in between, only this step of the event may be known.
        event = events.setdefault(name, {"time": line["time"], "video": line["video"]})
        if "answer" in line:
            event["predicted"] = line["answer"]
        if "sha256" in line:
            event["frames_sent"] = event.get("frames_sent", 0) + len(line["sha256"])
            event["bytes_sent"] = event.get("bytes_sent", 0) + size

    # An event from before 0.3 may stand in the log a second time, with its pictures.
    with_pictures = {(one["video"], one["start"]) for one in events.values() if "pictures" in one}
    listed = [
        {"frames_sent": 0, "bytes_sent": 0, "class": one.get("predicted", "")} | one
        for one in events.values()
        if "pictures" in one
        or "bytes_sent" in one
        or (one["video"], one.get("start")) not in with_pictures
    ]
    return sorted(listed, key=lambda event: event["time"])[::-1], last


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
    if event.get("threshold") is not None:
        text += f", where the threshold is {event['threshold']:.2f}"
    if event.get("frames"):
        text += f". The pictures show {event['frames'][0]:.1f} to {event['frames'][-1]:.1f} s"
    text += f". Sent for it: {event['frames_sent']} frames, {event['bytes_sent']:,} bytes.\n\n"
    there = [picture for picture in event.get("pictures", []) if (out / picture).exists()]
    shown = " ".join(f"![{number}]({quote(picture)})" for number, picture in enumerate(there))
    return text + (shown or "Its pictures are no longer kept.")


def csv_row(event: Segment) -> list:
    cells = map(event.get, COLUMNS)
    return [" ".join(map(str, cell)) if isinstance(cell, list) else cell for cell in cells]


def build(out: Path) -> None:
    events, last = read_events(out / "decisions.jsonl")
    frames, size = (sum(event[name] for event in events) for name in ("frames_sent", "bytes_sent"))
    states = Counter(line["status"] for line in last.values())
    totals = f"{len(events):,} events. {frames:,} frames and {size:,} bytes left this site"
    problems = [
        [line["time"], markdown(video), markdown(line.get("error") or line["doubt"])]
        for video, line in last.items()
        if line.get("error") or line.get("doubt")
    ]
    sections = [
        "# Screening report",
        f"**{totals}**, by the present log, which counts every attempt.",
        "Videos: " + ", ".join(f"{count:,} {status}" for status, count in states.items()) + ".",
        "An event is footage whose score reached the gate's threshold, and many are false alarms."
        " Its class is the VLM's nearest guess, not a finding that anything happened."
        " Dates are those of screening, in UTC, and seconds count from the start of the video.",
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
    storage.write(out / "events.csv", as_csv([COLUMNS, *map(csv_row, events)]))
    storage.write(out / "report.md", "\n\n".join(filter(None, sections)) + "\n")
    print(f"{totals}: see {out / 'report.md'}")
