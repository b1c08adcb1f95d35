"""Write and read trace files, which are JSON in Chrome's trace-event format.

Perfetto shows each rank as a process, whose threads are its tracks. A track's events may only
nest, but non-blocking calls overlap, so those get as many tracks as they need:

    rank 0   work    [ forward ][ backward          ]
             calls                [ all_reduce ]
             calls                       [ all_reduce ]
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from ref3d import limits
from ref3d.errors import UsageError
from ref3d.files.reading import PathLike, read_json
from ref3d.files.writing import Kind, write_whole
from ref3d.trace.recorder import Event

FORMAT = "ref3d-trace"
VERSION = 1
TRACE = Kind("a trace", rb'\s*\{\s*"otherData":\s*\{\s*"format":\s*"ref3d-trace"')

TRACKS_PER_RANK = 10_000  # Perfetto takes a thread number to be unique across ranks


class RankTrace(NamedTuple):
    """What one rank's recorder holds at the end of a run."""

    events: list[Event]
    sources: dict[str, dict[int, str]]  # the lines of code near each event, by file and number
    cut: bool  # whether the recorder ran out of room


def write(path: PathLike, ranks: Sequence[RankTrace]) -> None:
    origin = min((event["ts"] for trace in ranks for event in trace.events), default=0)
    events: list[Event] = []
    sources: dict[str, dict[int, str]] = {}
    for rank, trace in enumerate(ranks):
        events += _events_on_tracks(rank, trace, origin)
        for name, lines in trace.sources.items():
            sources.setdefault(name, {}).update(lines)

    about = {
        "format": FORMAT,
        "version": VERSION,
        "ranks": len(ranks),
        "cut": any(trace.cut for trace in ranks),
        "sources": sources,
    }
    # One event to a line, for grep. The format's name comes first, where TRACE looks for it.
    event_lines = ",\n".join(json.dumps(event, separators=(",", ":")) for event in events)
    text = f'{{"otherData":{json.dumps(about)},"traceEvents":[\n{event_lines}\n]}}\n'
    write_whole(path, text, TRACE)


def _events_on_tracks(rank: int, trace: RankTrace, origin: float) -> list[Event]:
    """A rank's events in microseconds since `origin`, with the "M" events that name its tracks."""
    title = f"rank {rank} (cut short)" if trace.cut else f"rank {rank}"
    events: list[Event] = [
        {"name": "process_name", "ph": "M", "pid": rank, "args": {"name": title}}
    ]
    work_track = (rank + 1) * TRACKS_PER_RANK
    busy_until: list[int] = []  # for each track of calls
    for recorded in trace.events:
        start = round((recorded["ts"] - origin) * 1e6)
        end = round((recorded["ts"] + recorded["dur"] - origin) * 1e6)
        if recorded["cat"] == "memory":
            events.append(_as_counter(recorded, start))
            continue
        track = work_track
        if recorded["cat"] == "message":
            track += 1 + _take_free_track(busy_until, start, end)
        events.append(recorded | {"ts": start, "dur": end - start, "tid": track})

    names = ["work"] + ["calls"] * len(busy_until)
    for track, name in enumerate(names, start=work_track):
        events.append(
            {"name": "thread_name", "ph": "M", "pid": rank, "tid": track, "args": {"name": name}}
        )
    return events


def _take_free_track(busy_until: list[int], start: int, end: int) -> int:
    """The first track that is free at `start`, or else a new one. It is then busy until `end`."""
    for index, time in enumerate(busy_until):
        if time <= start:
            busy_until[index] = end
            return index
    busy_until.append(end)
    return len(busy_until) - 1


def _as_counter(event: Event, time: int) -> Event:
    """A "C" event, which a viewer draws as a graph over time."""
    return {
        "name": event["name"],
        "cat": event["cat"],
        "pid": event["pid"],
        "ts": time,
        "ph": "C",
        "args": event["args"]["bytes"],
    }


def read(path: PathLike) -> dict[str, Any]:
    again = "record one with --trace FILE, or launch(..., trace=FILE)"
    trace = read_json(path, limits.TRACE_FILE, again)
    about = trace.get("otherData")
    if not isinstance(about, dict) or about.get("format") != FORMAT:
        raise UsageError(f"{path} was not written by ref3d; {again}")
    if about.get("version") != VERSION:
        raise UsageError(
            f"{path} has trace format version {about.get('version')!r}, and this ref3d reads "
            f"version {VERSION}; upgrade ref3d"
        )
    return trace
