"""How log records get from the ranks to the caller's own handlers.

    rank --queue of multiprocessing-logging--> host --channel--> caller

multiprocessing-logging must be installed in the parent of the forked processes, which is the host.
"""

import contextlib
import logging
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import multiprocessing_logging

from ref3d.backends.shm.prints import SharedPipe

STANDARD_FIELDS = frozenset(vars(logging.makeLogRecord({})))


class LogRelay(logging.Handler):
    """The host's end. It takes the ranks' records from the queue, and sends them to the caller."""

    def __init__(self, to_caller: Callable[..., None]) -> None:
        super().__init__()
        self._to_caller = to_caller
        self._drained = threading.Event()
        logging.root.handlers[:] = [self]
        with _threads_held_back() as self._threads:
            multiprocessing_logging.install_mp_handler()  # which puts a queue in front of us
        self._queue_handler = logging.root.handlers[0]
        # `logging.shutdown` in a rank would have it wait for a thread that only the host runs.
        vars(self._queue_handler)["close"] = lambda: None

    def start(self) -> None:
        """Begin to read the queue, once the ranks have been forked."""
        for thread in self._threads:
            thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == __name__:  # the marker from `drain`
            self._drained.set()
        else:
            self._to_caller("log", vars(record))

    def drain(self, patience: float) -> None:
        """Wait for a marker to come through the queue. The handler's `close` fails on macOS."""
        self._queue_handler.emit(logging.makeLogRecord({"name": __name__}))
        self._drained.wait(patience)


class RankLog:
    """A rank's end. It adapts the queue's handler, which the rank has inherited from the host."""

    def __init__(self, pipe: SharedPipe) -> None:
        self._pipe = pipe
        self._handler: Any = logging.root.handlers[0]
        self._handler.addFilter(_make_picklable)
        os.register_at_fork(after_in_child=self._bypass_queue)

        basic_config = logging.basicConfig

        def configure(**settings: Any) -> None:
            """`basicConfig` does nothing once there is a handler, and the user knows of none."""
            logging.root.removeHandler(self._handler)
            basic_config(**settings)

        vars(logging)["basicConfig"] = configure

    def flush(self) -> None:
        self._handler.queue.close()
        self._handler.queue.join_thread()

    def _bypass_queue(self) -> None:
        """A Pool kills its workers. One that held the queue's lock would block every rank's log."""

        def send(record: logging.LogRecord) -> None:
            self._pipe.send("log", vars(record))

        self._handler.queue = SimpleNamespace(put_nowait=send)


@contextlib.contextmanager
def _threads_held_back() -> Iterator[list[threading.Thread]]:
    """A thread that is started in this block only joins the list, to be started later."""
    held: list[threading.Thread] = []
    start = threading.Thread.start
    threading.Thread.start = lambda self: held.append(self)  # type: ignore[method-assign]
    try:
        yield held
    finally:
        threading.Thread.start = start  # type: ignore[method-assign]


def _make_picklable(record: logging.LogRecord) -> bool:
    """The queue drops a record that it cannot pickle, so such an extra goes as its repr."""
    for name in vars(record).keys() - STANDARD_FIELDS:
        value = getattr(record, name)
        try:
            pickle.dumps(value)
        except Exception:
            setattr(record, name, repr(value))
    return True
