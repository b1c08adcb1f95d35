"""Write and read trace files."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from ref3d import limits
from ref3d.errors import UsageError
from ref3d.files.reading import PathLike, read_json
from ref3d.files.writing import Kind, write_whole
from ref3d.trace.recorder import Event

FORMAT, VERSION = "ref3d-trace", 1
TRACE = Kind("a trace", rb'\s*\{\s*"otherData":\s*\{\s*"format":\s*"ref3d-trace"')


class RankTrace(NamedTuple):
    events: list[Event]
    sources: dict[str, dict[int, str]]
    cut: bool


def write(path: PathLike, ranks: Sequence[RankTrace]) -> None:
    origin = min((event["ts"] for own in ranks for event in own.events), default=0)
    sources: dict[str, dict[int, str]] = {}
    events: list[Event] = []
    for rank, own in enumerate(ranks):
        for name, lines in own.sources.items():
            sources.setdefault(name, {}).update(lines)
        title = f"rank {rank}" + " (cut short)" * own.cut
        events.append({"name": "process_name", "ph": "M", "pid": rank, "args": {"name": title}})
        track = (rank + 1) * 10_000  # Perfetto takes a thread number to be unique across ranks
        lanes: list[int] = []  # calls overlap, and a track's events may only nest
        for event in own.events:
            start, end = (round((event["ts"] + d - origin) * 1e6) for d in (0, event["dur"]))
            event = event | {"ts": start, "dur": end - start, "tid": track}
            if event["cat"] == "message":
                lane = next((i for i, busy in enumerate(lanes) if busy <= start), len(lanes))
                lanes[lane : lane + 1], event["tid"] = [end], track + 1 + lane
            elif event["cat"] == "memory":
                event = {k: event[k] for k in ("name", "cat", "pid", "ts")} | {
                    "ph": "C",
                    "args": event["args"]["bytes"],
                }
            events.append(event)
        for lane, name in enumerate(["work"] + ["calls"] * len(lanes)):
            where = {"pid": rank, "tid": track + lane}
            events.append({"name": "thread_name", "ph": "M", **where, "args": {"name": name}})
    about = {"format": FORMAT, "version": VERSION, "ranks": len(ranks)}
    about |= {"cut": any(own.cut for own in ranks), "sources": sources}
    lines_ = ",\n".join(json.dumps(event, separators=(",", ":")) for event in events)
    text = f'{{"otherData":{json.dumps(about)},"traceEvents":[\n{lines_}\n]}}\n'
    write_whole(path, text, TRACE)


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
