"""The keeper: the process above the host, which sees to it that nothing outlives a launch.

It runs none of the user's code, so nothing can keep it busy. It waits for the host to end, in
whatever way, and then ends what is left: a rank in a long native call, or a program that a rank has
started. On Linux those come to it as orphans. Other systems offer no way to adopt them.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

GRACE_SECONDS = 1  # that a process gets to end by itself, before it is killed
POLL_SECONDS = 0.005
PR_SET_CHILD_SUBREAPER = 36  # from <linux/prctl.h>


def fork_host(channel: int, callers_lifeline: int) -> None:
    """Return in a new process, the host. This one stays behind as its keeper."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, `wait` names no child
    if host := os.fork():
        os.close(channel)  # so that the caller sees it end with the host
        _keep(host, callers_lifeline)
    os.close(callers_lifeline)


def _keep(host: int, callers_lifeline: int) -> NoReturn:
    host_has_ended = threading.Event()

    def end_host_after_caller() -> None:
        """The host sees the caller go too, unless it is busy elsewhere, as in a slow import."""
        os.read(callers_lifeline, 1)  # nothing is ever written, so this returns when it closes
        if not host_has_ended.wait(GRACE_SECONDS):
            os.kill(host, signal.SIGKILL)

    threading.Thread(target=end_host_after_caller, daemon=True).start()
    while os.wait()[0] != host:
        pass  # that was an orphan
    host_has_ended.set()
    _end_orphans()
    os._exit(0)


def _end_orphans() -> None:
    """Ask first: some, like multiprocessing's resource tracker, have cleaning up to do."""
    asked = set()
    deadline = time.monotonic() + GRACE_SECONDS
    while orphans := _orphans():  # each that ends may leave orphans of its own
        for process in orphans:
            if time.monotonic() > deadline:
                os.kill(process, signal.SIGKILL)
            elif process not in asked:
                os.kill(process, signal.SIGTERM)
                asked.add(process)
        time.sleep(POLL_SECONDS)


def _orphans() -> list[int]:
    """Our children, but for any that has begun a session of its own, as a daemon does."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return []  # the usual case, which needs no search
    found = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # it has ended, or is not ours to signal
            _, parent, _, session, *_ = file.read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid() and int(session) == os.getsid(0):
                process = int(file.parent.name)
                os.kill(process, 0)
                found.append(process)
    return found
