"""A call as an event of the run's trace: its input, its result, and the bytes sent to each rank."""

from collections import Counter
from typing import Any

from ref3d.arrays import Array
from ref3d.comm.link import Link
from ref3d.comm.transport import T, Task
from ref3d.trace.recorder import Recorder


def traced(recorder: Recorder, link: Link, task: Task[T], x: Any) -> Task[T]:
    """Record that a call on `x` starts now, and return a `task` that also records its end."""
    call = link.call
    if call.is_collective and link.size == 1:
        return task  # there is no message to show

    details: dict[str, Any] = {
        "input": _describe(recorder, x),
        "about": call.group,
        "options": ", ".join(f"{name}={value}" for name, value in call.options),
        "members": link.members,
    }
    if recorder.why:
        details["why"] = recorder.why
    if not call.is_collective:
        details["pair"] = _pair(link)
    event = recorder.add("message", call.name, lines=recorder.lines(), **details)
    sent: Counter[int] = Counter()
    link.traced_bytes = sent

    def run_and_record() -> Task[T]:
        result = yield from task
        recorder.end(event, sent=dict(sent), output=_describe(recorder, result))
        return result

    return run_and_record()


def _describe(recorder: Recorder, x: Array) -> Any:
    """A trace shows one array. A list of pieces, or a barrier's nothing, appears as None."""
    return recorder.array(x) if hasattr(x, "nbytes") else None


def _pair(link: Link) -> tuple[str, int, int]:
    """What a send and its receive have in common: the tag, the sender and the receiver."""
    options = dict(link.call.options)
    src = options.get("src", link.rank)
    dst = options.get("dst", link.rank)
    return str(link.tag), link.members[src], link.members[dst]
