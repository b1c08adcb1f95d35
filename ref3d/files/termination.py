"""Let a program clean up before SIGTERM or SIGHUP ends it.

By default these end Python on the spot, and no `finally` runs. In an `unwinding` block they raise
instead, as Ctrl-C does. When the block has been left, the signal ends the program after all.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator

ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Terminated(KeyboardInterrupt):
    """Its message is the signal's name."""


def unclaimed_signals() -> list[int]:
    """A signal that is ignored, as under nohup, or that has a handler, is to stay as it is."""
    return [each for each in ENDING_SIGNALS if signal.getsignal(each) == signal.SIG_DFL]


@contextlib.contextmanager
def handling(signals: Iterable[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Only the main thread can handle signals, so on any other this does nothing."""
    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for each in signals:
                undo.callback(signal.signal, each, signal.signal(each, handler))
        yield


@contextlib.contextmanager
def unwinding() -> Iterator[None]:
    heard: list[int] = []

    def unwind(number: int, frame: object) -> None:
        if not heard:  # `timeout` sends its signal twice, and the second would cut us short
            heard.append(number)
            raise Terminated(signal.Signals(number).name)

    try:
        with handling(unclaimed_signals(), unwind):
            yield
    finally:
        if heard:
            signal.raise_signal(heard[0])
