"""What ends the host and the ranks of the `shm` backend, and what does not.

A terminal sends SIGINT and SIGHUP, and a scheduler SIGTERM, to every process of a job at once:

    process   SIGINT    SIGTERM and SIGHUP                        also ends with
    caller    its own   its own
    keeper    ignored   ignored                                   the host
    host      ignored   ignored                                   the caller
    rank      ignored   the default, unless the caller ignores    the host

So ranks that handle SIGTERM, to save their work, still have a host to report to.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")  # by name, since Windows has no SIGHUP


def _stop_signals() -> list[signal.Signals]:
    return [signal.Signals[name] for name in STOP_SIGNALS]


@contextlib.contextmanager
def holding_signals() -> Iterator[None]:
    """A process that starts in here is sent no stop signal until it has chosen what to do."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, _stop_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def ignore_signals() -> list[signal.Signals]:
    """Set the host's signals. Return those that should end a rank."""
    # A new program inherits what its parent ignores, as under nohup, but none of its handlers.
    fatal = [
        number
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN
    ]
    for number in _stop_signals():
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _stop_signals())
    return fatal


def restore_signals(fatal: list[signal.Signals]) -> None:
    """Set a rank's signals."""
    for number in fatal:
        signal.signal(number, signal.SIG_DFL)


def die_with(lifeline: int) -> None:
    """End this process with the one that holds the pipe's writing end."""

    def wait_and_die() -> None:
        os.read(lifeline, 1)  # nothing is ever written, so this returns when the pipe closes
        os._exit(1)

    threading.Thread(target=wait_and_die, daemon=True).start()
