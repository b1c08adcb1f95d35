"""One rank's events. With tracing off there is no recorder, and each op pays for one check."""

import contextlib
import json
import linecache
import os
import sys
import time
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, TypeAlias

from ref3d.arrays import Array
from ref3d.sharding.drawing import small_values
from ref3d.sharding.geometry import Sharding
from ref3d.sharding.placements import Placement, Shard

Event: TypeAlias = dict[str, Any]
Site: TypeAlias = tuple[str, int]

MAX_BYTES = 16 * 2**20  # of events, over all ranks
CONTEXT_LINES = 2

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MACHINERY = (
    *(PACKAGE + name + os.sep for name in ("comm", "backends", "tensor", "ops", "trace")),
    os.path.join(PACKAGE, "nn", "module.py"),
    contextlib.__file__,
)
RANK_ENTRY = os.path.join(PACKAGE, "backends", "rank.py")  # where a walk up a rank's stack ends


class Recorder:
    def __init__(self, rank: int, size: int) -> None:
        self.events: list[Event] = []
        self.sources: dict[str, dict[int, str]] = {}
        self.cut = False
        self.why = ""  # the reason for the messages that are being sent, if an op has given one
        self._rank, self._room = rank, MAX_BYTES // size
        self._scopes: list[int] = []
        self._memory: dict[str, int] = {}
        self._alive: dict[int, int] = {}  # the bytes of each buffer that a tensor has had
        self._sites: dict[Site, Site] = {}

    def __bool__(self) -> bool:
        """A full recorder counts as none, so that the rest of the run goes at full speed."""
        return not self.cut

    def add(self, category: str, name: str, began: float | None = None, **args: Any) -> Event:
        """Record something that has just ended; or that starts now, and will be given to `end`."""
        now = time.time()
        event = {"name": name, "cat": category, "ph": "X", "pid": self._rank, "tid": 0}
        args = {
            "id": len(self.events),
            "parent": self._scopes[-1] if self._scopes else None,
            **args,
        }
        event |= {"ts": began or now, "dur": now - (began or now), "args": args}
        if self._pay(event):
            self.events.append(event)
        return event

    def end(self, event: Event, **args: Any) -> None:
        event["dur"] = time.time() - event["ts"]
        if self._pay(args):
            event["args"] |= args

    def _pay(self, value: Any) -> bool:
        self._room -= len(json.dumps(value)) + 1
        self.cut = self.cut or self._room < 0
        return not self.cut

    @contextlib.contextmanager
    def scope(self, category: str, name: str, **args: Any) -> Iterator[Event]:
        """An event that contains those recorded inside it."""
        event = self.add(category, name, **args)
        self._scopes.append(event["args"]["id"])
        try:
            yield event
        finally:
            self._scopes.pop()
            self.end(event)

    def memory(self, **bytes_by_kind: int) -> None:
        if (now := self._memory | bytes_by_kind) != self._memory:
            self._memory = now
            self.add("memory", "memory", bytes=now)

    def tensor(self, name: str, local: Array, sharding: Sharding, at: int) -> dict[str, Any]:
        """Describe the part that the mesh's rank `at` holds. Outside a trainer, also count it."""
        buffer = local.base if hasattr(local.base, "nbytes") else local
        if "weights" not in self._memory:
            if id(buffer) not in self._alive:
                self._alive[id(buffer)] = buffer.nbytes
                with contextlib.suppress(TypeError):  # a NumPy scalar
                    weakref.finalize(buffer, self._alive.pop, id(buffer), None)
            self.memory(tensors=sum(self._alive.values()))
        placements = [_spelled(placement) for placement in sharding.placements]
        where = {"shape": sharding.shape, "mesh": sharding.axes, "placements": placements}
        values = small_values(local, sharding.numel())
        return {
            "name": name,
            "dtype": str(local.dtype),
            **where,
            "at": at,
            "local_shape": local.shape,
            "values": values,
        }

    def array(self, x: Array) -> dict[str, Any]:
        return {"dtype": str(x.dtype), "shape": x.shape, "values": small_values(x, x.size)}

    def lines(self) -> list[Site]:
        """The running line above ref3d's machinery, its caller in another file, and the user's."""
        frame: FrameType | None = sys._getframe(1)
        found: dict[str, Site] = {}
        while frame is not None and (file := frame.f_code.co_filename) != RANK_ENTRY:
            ours = file.startswith(PACKAGE)
            skipped = file.startswith(_MACHINERY) or file in found or (ours and len(found) > 1)
            if not skipped:
                found[file] = self._remember(file, frame.f_lineno)
                if not ours:
                    break
            frame = frame.f_back
        return list(found.values())

    def _remember(self, file: str, line: int) -> Site:
        """Keep the source around a line. A trace gets passed around, so it names no folders."""
        if (file, line) not in self._sites:
            name = os.path.basename(file)
            if file.startswith(PACKAGE):
                name = "ref3d/" + file.removeprefix(PACKAGE).replace(os.sep, "/")
            numbers = range(max(1, line - CONTEXT_LINES), line + CONTEXT_LINES + 1)
            near = {n: text.rstrip()[:300] for n in numbers if (text := linecache.getline(file, n))}
            if self._pay(near):
                self.sources.setdefault(name, {}).update(near)
            self._sites[file, line] = name, line
        return self._sites[file, line]


def _spelled(placement: Placement) -> Any:
    if not isinstance(placement, Shard):
        return type(placement).__name__
    cut = [placement.dim, placement.sizes]
    return [*cut, placement.level] if placement.level else cut


def scope(
    recorder: Recorder | None, category: str, name: str, **args: Any
) -> contextlib.AbstractContextManager[Any]:
    if recorder:
        return recorder.scope(category, name, lines=recorder.lines(), **args)
    return contextlib.nullcontext()
