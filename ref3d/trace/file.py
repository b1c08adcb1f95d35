"""Write and read trace files."""

import contextlib
import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from ref3d.errors import FileError, UsageError
from ref3d.trace.recorder import Event

FORMAT, VERSION = "ref3d-trace", 1

Path: TypeAlias = str | os.PathLike[str]


class RankTrace(NamedTuple):
    events: list[Event]
    sources: dict[str, dict[int, str]]
    cut: bool


def check_writable(path: Path) -> None:
    """Before a run, so that its trace is not lost after it."""
    folder = os.path.dirname(os.path.abspath(path))
    if os.path.isdir(path) or not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        raise FileError(f"cannot write {path}; name a file in a folder that exists and is yours")


def write_text(path: Path, text: str) -> None:
    """Whole or not at all: an earlier file at `path` survives a full disk."""
    check_writable(path)
    plain = os.path.isfile(path) or not os.path.exists(path)  # and not, say, /dev/stdout
    draft = f"{os.path.realpath(path)}.{os.getpid()}.tmp" if plain else path
    try:
        with open(draft, "w", encoding="utf-8", errors="replace") as file:
            file.write(text)
        if plain:
            os.replace(draft, os.path.realpath(path))
    except OSError as error:
        if plain:
            with contextlib.suppress(OSError):
                os.remove(draft)
        raise FileError(f"cannot write {path}: {error.strerror}; choose another path") from None


def write(path: Path, ranks: Sequence[RankTrace]) -> None:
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
    write_text(path, f'{{"otherData":{json.dumps(about)},"traceEvents":[\n{lines_}\n]}}\n')


def read(path: Path) -> dict[str, Any]:
    again = "record one with --trace FILE, or launch(..., trace=FILE)"
    try:
        with open(path, "rb") as file:
            trace = json.load(file)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}; check the path") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged, or is no trace ({error}); {again}") from None
    about = trace.get("otherData") if isinstance(trace, dict) else None
    if not isinstance(about, dict) or about.get("format") != FORMAT:
        raise UsageError(f"{path} was not written by ref3d; {again}")
    if about.get("version") != VERSION:
        raise UsageError(
            f"{path} has trace format version {about.get('version')!r}, and this ref3d reads "
            f"version {VERSION}; upgrade ref3d"
        )
    return trace
