"""--role report in a screener's folder: what was flagged, and what left the site."""

from collections import Counter, defaultdict
from pathlib import Path
from urllib.parse import quote

from ..footage.coverage import describe_unseen, is_fully_seen
from ..runtime import storage
from ..runtime.tables import as_csv, markdown, table
from .events import LoggedEvent, name_of
from .log import Line, is_news, read_lines, record_name

CSV_HEADER = (
    "time,video,start,end,score,class,frames_sent,bytes_sent,pictures,threshold,frames,modified"
)
MAX_SHOWN = 200  # the most events, and the most errors, in report.md. events.csv has all events.


def position(line: Line, number: int) -> str:
    """A key for a video's event with this number. Logs of earlier releases may lack the event's name."""
    return f"{line['video']} {line['stamp']} {number}"


def when(entry: Line) -> str:
    """When the video of an event or a line was recorded. Earlier releases logged only its screening."""
    return entry.get("modified") or entry["time"]


def read_events(log: Path) -> tuple[list[LoggedEvent], dict[str, Line]]:
    """Return the log's distinct events, newest first, and the last line of each video."""
    events: dict[str, LoggedEvent] = {}  # by name
    name_at: dict[str, str] = {}  # by position
    steps = []  # (line, bytes sent in that step), for each line about sending one event
    bytes_so_far: Counter[str] = Counter()  # by verdict
    last_lines: dict[str, Line] = {}
    for line in read_lines(log):
        for number, entry in enumerate(line.get("segments", [])):
            name = name_of(entry) or position(line, number)
            if line["status"] != "flagged":  # "flagged" events are not sent, so they have no steps
                name_at[position(line, number)] = name
            event = events.setdefault(name, {"time": line["time"]})
            event |= entry | {"video": line["video"], "threshold": line.get("threshold")}
            event["modified"] = event.get("modified") or line.get("modified")  # a copy's is later
        verdict = record_name(line)
        if "segment" in line:
            steps.append((line, max(line["bytes_sent"] - bytes_so_far[verdict], 0)))
        bytes_so_far[verdict] = line.get("bytes_sent", 0)
        latest = last_lines.get(line["video"], line)
        if is_news(line, record_name(latest)):
            # The outbox's steps do not repeat what was unseen.
            carried = {} if "gate" in line else {"unseen": latest.get("unseen", [])}
            last_lines[line["video"]] = carried | line

    for line, size in steps:
        place = position(line, line["segment"])
        name = line.get("event") or name_at.get(place, place)
        # If the log was rotated, this step may be the only line about the event that remains.
        event = events.setdefault(
            name, {key: line.get(key) for key in ("time", "video", "modified")}
        )
        if "answer" in line:
            event["predicted"] = line["answer"]
        if "sha256" in line:
            event["frames_sent"] = event.get("frames_sent", 0) + len(line["sha256"])
            event["bytes_sent"] = event.get("bytes_sent", 0) + size

    # Releases 0.1 and 0.2 logged unsent events without pictures. Drop such an entry if the same event
    # was logged again with pictures.
    starts = {(event["video"], event["start"]) for event in events.values() if "pictures" in event}
    distinct = [
        {"frames_sent": 0, "bytes_sent": 0, "class": event.get("predicted", "")} | event
        for event in events.values()
        if event.keys() & {"pictures", "bytes_sent"}
        or (event["video"], event.get("start")) not in starts
    ]
    return sorted(distinct, key=when)[::-1], last_lines


def days_table(events: list[LoggedEvent]) -> str:
    days: dict[str, Counter] = defaultdict(Counter)
    for event in events:
        day = days[when(event)[:10]]
        day.update(
            {"events": 1, "frames sent": event["frames_sent"], "bytes sent": event["bytes_sent"]}
        )
        day[f"most like {event['class']}" if event["class"] else "no class"] += 1
    columns = ["events", "frames sent", "bytes sent"]
    columns += sorted({name for counts in days.values() for name in counts} - set(columns))
    rows = [[day, *(f"{counts[name]:,}" for name in columns)] for day, counts in days.items()]
    return table("By day", ["day, UTC", *columns], rows)


def event_section(event: LoggedEvent, out: Path) -> str:
    guess = f", most like {markdown(event['class'])}" if event["class"] else ", with no class"
    text = f"### {markdown(when(event))}: possible incident{guess}\n\n{markdown(event['video'])}"
    if "start" in event:
        text += f", from {event['start']:.1f} to {event['end']:.1f} s. Score {event['score']:.2f}"
    if event.get("threshold") is not None:
        text += f", where the threshold is {event['threshold']:.2f}"
    if event.get("frames"):
        text += f". The pictures show {event['frames'][0]:.1f} to {event['frames'][-1]:.1f} s"
    text += (
        f". Sent to the server: {event['frames_sent']} frames, {event['bytes_sent']:,} bytes.\n\n"
    )
    pictures = [picture for picture in event.get("pictures", []) if (out / picture).exists()]
    links = " ".join(f"![{number}]({quote(picture)})" for number, picture in enumerate(pictures))
    return text + (links or "Its pictures have been deleted.")


def problem_in(line: Line) -> str:
    """What keeps this line from being a full verdict on its video, or ""."""
    unnamed = sum(event.get("predicted") == "" for event in line.get("segments", []))
    no_class = f"the VLM names no class for {unnamed} of its events" if unnamed else ""
    unseen = "" if is_fully_seen(line.get("unseen", [])) else describe_unseen(line["unseen"])
    return "; ".join(filter(None, [line.get("error") or line.get("doubt"), unseen, no_class]))


def csv_row(event: LoggedEvent) -> list:
    cells = map(event.get, CSV_HEADER.split(","))
    return [" ".join(map(str, cell)) if isinstance(cell, list) else cell for cell in cells]


def build(out: Path) -> None:
    events, last_lines = read_events(out / "decisions.jsonl")
    frames, size = (sum(event[name] for event in events) for name in ("frames_sent", "bytes_sent"))
    statuses = Counter(line["status"] for line in last_lines.values())
    totals = f"{len(events):,} events. {frames:,} frames and {size:,} bytes left this site"
    problems = [
        [when(line), markdown(video), markdown(problem_in(line))]
        for video, line in last_lines.items()
        if problem_in(line)
    ]
    unseen = sum(not is_fully_seen(line.get("unseen", [])) for line in last_lines.values())
    sections = [
        "# Screening report",
        f"**{totals}.** That counts every attempt to send, but not what is in rotated logs.",
        "Videos: " + ", ".join(f"{count:,} {status}" for status, count in statuses.items()) + ".",
        f"{unseen:,} of them were not fully seen, and so are not called normal." if unseen else "",
        "An event is footage whose score reached the gate's threshold, and many are false alarms."
        " Its class is the VLM's best guess, not a finding that anything happened."
        " A date is the recording's modification time in UTC, or the time of screening if the log"
        " lacks that. Seconds count from the start of the video.",
        days_table(events),
        table(
            "Not fully seen, or not classified",
            ["time", "video", "why"],
            sorted(problems, reverse=True)[:MAX_SHOWN],
        ),
        "## Events",
        f"These are the newest {min(MAX_SHOWN, len(events))}."
        f" [events.csv](events.csv) has all {len(events):,}.",
        *(event_section(event, out) for event in events[:MAX_SHOWN]),
    ]
    storage.write(out / "events.csv", as_csv([CSV_HEADER.split(","), *map(csv_row, events)]))
    storage.write(out / "report.md", "\n\n".join(filter(None, sections)) + "\n")
    print(f"{totals}: see {out / 'report.md'}")
