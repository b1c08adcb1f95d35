"""A thread that watches a rank's NCCL operations, and aborts them if one fails or never ends.

When a GPU or a link goes down, NCCL's kernel on every other rank spins for ever, and so does a host
that waits for its GPU. Only another thread can free it, by aborting the communicators. PyTorch's
ProcessGroupNCCL has such a watchdog too.
"""

import contextlib
import os
import threading
import time
from collections import deque
from typing import Any, NamedTuple

from ref3d.errors import CrashError, UsageError

WATCH_SECONDS = 0.2
ABORT_SECONDS = 3  # after which a rank raises its error without waiting for the abort


class RunningCall(NamedTuple):
    event: Any  # done once the GPU has run the call
    arrays: Any  # which must not be freed before that


class Watchdog:
    """It holds what the rank and the thread share: the communicators and the running calls."""

    def __init__(self, cuda: Any, nccl: Any) -> None:
        self.communicators: dict[tuple[int, ...], Any] = {}  # by their members
        self._cuda = cuda
        self._nccl = nccl
        self._running: deque[RunningCall] = deque()  # in the order of the stream
        self._error: CrashError | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        gpu = cuda.Device().id
        self._thread = threading.Thread(target=self._watch, args=(gpu, _timeout()), daemon=True)
        self._thread.start()

    # In the rank's thread

    def keep_alive(self, arrays: Any, until: Any) -> None:
        """Watch a call that has been queued, and hold its arrays until its event is done."""
        with self._lock:
            self._running.append(RunningCall(until, arrays))
        self._drop_finished_calls()

    def has_running_calls(self) -> bool:
        with self._lock:  # the stream runs its calls in order, so the last speaks for all
            return bool(self._running) and not self._running[-1].event.done

    def raise_failure(self) -> None:
        if self._error:
            raise self._error

    def close(self, failed: bool) -> None:
        if not failed:  # or else `destroy` would wait for ranks that never come
            for comm in reversed(self._take_communicators()):
                comm.destroy()
        self._closed.set()  # the thread aborts what is left
        self._thread.join(ABORT_SECONDS)

    # In the watchdog's thread

    def _watch(self, gpu: int, timeout: float) -> None:
        self._cuda.Device(gpu).use()  # each thread has a current GPU of its own
        self._error = self._wait_for_failure(timeout)
        self._abort_all()

    def _wait_for_failure(self, timeout: float) -> CrashError:
        watched = None
        watched_since = time.monotonic()
        while not self._closed.wait(WATCH_SECONDS):
            try:
                with self._lock:
                    for comm in list(self.communicators.values()):
                        comm.check_async_error()
                oldest = self._drop_finished_calls()
            except RuntimeError as error:
                return CrashError(f"NCCL failed: {error}; set NCCL_DEBUG=INFO to see why")

            if oldest is None or oldest is not watched:  # the stream is idle, or has moved on
                watched = oldest
                watched_since = time.monotonic()
            elif time.monotonic() - watched_since > timeout:
                return CrashError(
                    f"an NCCL operation has not finished in {timeout:g} s, so a GPU or a link "
                    "is probably down; if it is only slow, raise REF3D_NCCL_TIMEOUT"
                )
        return CrashError("the rank has ended")

    def _abort_all(self) -> None:
        """An abort waits for the GPU, where another communicator's kernel may be the stuck one.

        Inside one group, all of them are told to stop before any is waited for.
        """
        communicators = self._take_communicators()
        self._nccl.groupStart()
        for comm in communicators:
            comm.abort()
        self._nccl.groupEnd()

    # In either

    def _drop_finished_calls(self) -> Any:
        """Let go of the calls that the GPU has run. Return the event of the next, if any."""
        with self._lock:
            while self._running and self._running[0].event.done:
                self._running.popleft()
            return self._running[0].event if self._running else None

    def _take_communicators(self) -> list[Any]:
        """Ending one can block, so that is done outside the lock, by whoever has taken it."""
        with self._lock:
            communicators = list(self.communicators.values())
            self.communicators.clear()
        return communicators


def _timeout() -> float:
    text = os.environ.get("REF3D_NCCL_TIMEOUT", "600")
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise UsageError(f"REF3D_NCCL_TIMEOUT must be a positive number of seconds, not {text!r}")
