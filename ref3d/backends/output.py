"""Ranks' prints and log records, whole and labelled "[rank 3] "."""

import contextlib
import logging
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextvars import Context, ContextVar
from typing import Any, Protocol, TextIO

from ref3d.backends import streams as own_streams


def label_of(rank: int) -> str:
    return f"[rank {rank}] "


class RankStream(Protocol):
    """Where a rank's standard output or error goes."""

    label: str

    def write(self, text: str) -> None:
        """Pass on text whose lines need the label."""

    def emit(self, text: str, /) -> object:
        """Pass on text as it is."""


class LabelledLines:
    """Collects one writer's text, and passes it on in whole lines."""

    def __init__(self, label: str, emit: Callable[[str], object]) -> None:
        self.label = label
        self._emit = emit
        self._unfinished = ""

    def write(self, text: str) -> None:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        if lines:
            self.emit("".join(f"{self.label}{line}\n" for line in lines))

    def emit(self, text: str) -> None:
        self._emit(text)

    def close(self) -> None:
        if self._unfinished:
            self.write("\n")


_rank_streams: ContextVar[Mapping[str, RankStream] | None] = ContextVar("streams", default=None)
_process_streams: dict[str, RankStream] = {}


def _current_streams() -> Mapping[str, RankStream]:
    """Those of this thread's rank, or else this process's. Outside any rank there are none."""
    return _rank_streams.get() or _process_streams


class _Switch:
    """Stands in for `sys.stdout` or `sys.stderr`, and diverts what a rank writes to its lines."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.original: TextIO = getattr(sys, name)

    def write(self, text: str) -> int:
        streams = _current_streams()
        if not streams:
            return self.original.write(text)
        # A debugger's prompt ends no line, and a log record has its label already.
        if sys._getframe(1).f_globals.get("__name__") in ("cmd", "pdb", "logging"):
            streams[self._name].emit(text)
        else:
            streams[self._name].write(text)
        return len(text)

    def writelines(self, lines: list[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


_lock = threading.Lock()
_users = 0
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def labelling() -> Iterator[None]:
    """While any thread is in here, what is written inside `as_rank` gets its label."""
    global _users
    with _lock:
        _users += 1
        if _users == 1:
            _install()
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _undo.close()


def _install() -> None:
    make_record = logging.getLogRecordFactory()

    def make_labelled_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if streams := _current_streams():
            record.msg = streams["stderr"].label + str(record.msg)
        return record

    logging.setLogRecordFactory(make_labelled_record)
    _undo.callback(logging.setLogRecordFactory, make_record)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is not None:
            switch = _Switch(name)
            setattr(sys, name, switch)
            _undo.callback(setattr, sys, name, switch.original)


@contextlib.contextmanager
def as_rank(rank: int, emit: Callable[[str, str], object]) -> Iterator[None]:
    """Pass this thread's lines to `emit(stream name, text)`."""
    streams = {
        "stdout": LabelledLines(label_of(rank), lambda text: emit("stdout", text)),
        "stderr": LabelledLines(label_of(rank), lambda text: emit("stderr", text)),
    }
    token = _rank_streams.set(streams)
    try:
        yield
    finally:
        _rank_streams.reset(token)
        for stream in streams.values():
            stream.close()


@contextlib.contextmanager
def as_process_of_rank(streams: Mapping[str, RankStream]) -> Iterator[None]:
    """Divert what any thread writes, in this process and in those that it forks."""
    _process_streams.update(streams)
    try:
        yield
    finally:
        _process_streams.clear()


def show(name: str, text: str) -> None:
    """Write labelled lines to this process's own stream."""
    token = _rank_streams.set(None)
    try:
        own_streams.write(name, text)
    finally:
        _rank_streams.reset(token)


@contextlib.contextmanager
def following(logger: logging.Logger, field: str, act: Callable[[Any], object]) -> Iterator[None]:
    """Call `act` with this field of each record that ranks log here, and show none of them.

    Logs are the one way from a rank to its caller that every backend has.
    """

    class Follower(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            # On `threads` this runs inside the rank, where any output would get the rank's label.
            Context().run(act, vars(record)[field])

    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(follower := Follower())
    try:
        yield
    finally:
        logger.removeHandler(follower)
