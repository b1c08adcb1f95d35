"""A request to stop, which a run answers by saving first.

Ctrl-C sends SIGINT, a scheduler or a container SIGTERM, and a terminal that closes SIGHUP. The
signal may reach the command, one rank, or all of them. Whichever process gets it notes it by making
a file, and after each step the ranks agree on whether any of them has seen one.
"""

import contextlib
import os
import signal
import tempfile
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

from ref3d.comm.communicator import Communicator

ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class StopRequest:
    def __init__(self) -> None:
        stem = os.path.join(tempfile.gettempdir(), f"ref3d-stop-{uuid.uuid4().hex}")
        self._files = {int(n): Path(f"{stem}-{n}") for n in (signal.SIGINT, *ENDING_SIGNALS)}
        self._interrupted = False

    @contextlib.contextmanager
    def listening(self, *, in_rank: bool) -> Iterator[None]:
        """The command hears Ctrl-C for its ranks, and cleans up after them."""
        # A signal that is ignored, as under nohup, or that has a handler, stays as it is.
        signals = [each for each in ENDING_SIGNALS if signal.getsignal(each) == signal.SIG_DFL]
        with contextlib.ExitStack() as undo:
            if not in_rank:
                signals.append(signal.SIGINT)
                for file in self._files.values():
                    undo.callback(file.unlink, missing_ok=True)
            if threading.current_thread() is threading.main_thread():
                for each in signals:
                    before = signal.signal(each, self._note if in_rank else self._note_and_answer)
                    undo.callback(signal.signal, each, before)
            yield

    def _note(self, number: int, frame: object) -> None:
        with contextlib.suppress(OSError):
            self._files[number].touch()

    def _note_and_answer(self, number: int, frame: object) -> None:
        # Schedulers repeat their signal, so only a person's second Ctrl-C gives up the save.
        if number == signal.SIGINT and self._interrupted:
            raise KeyboardInterrupt
        self._note(number, frame)
        answer = b"\nSaving after this step.\n"
        if number == signal.SIGINT:
            self._interrupted = True
            answer = b"\nSaving after this step. Ctrl-C again stops at once.\n"
        with contextlib.suppress(OSError):  # the signal may have ended our reader too
            os.write(2, answer)

    def signal_number(self) -> int:
        """The signal that this machine has had, or 0."""
        return max((number for number, file in self._files.items() if file.exists()), default=0)

    def agreed(self, comm: Communicator) -> int:
        """The same, over all ranks."""
        return int(comm.all_reduce(self.signal_number(), "max"))
