"""The process of one rank, from its fork to its exit.

It reports up a pipe of its own, so that one that dies in mid-message spoils nobody else's:

    ("returned",)               it will make no more calls, though its GPU may still be busy
    ("result", rank, pickled)   or, at any point, ("error", packed)
"""

import contextlib
import faulthandler
import os
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from ref3d.backends import output, streams
from ref3d.backends.job import Job, pack_error
from ref3d.backends.rank import RankRun
from ref3d.backends.shm import lifetime
from ref3d.backends.shm.logs import RankLog
from ref3d.backends.shm.prints import SharedPipe, piped_streams
from ref3d.backends.shm.transport import ShmTransport
from ref3d.backends.shm.watch import Upstream
from ref3d.errors import Ref3dError, UsageError


@dataclass(frozen=True)
class Inheritance:
    """What every rank takes over from the host."""

    job: Job
    print_pipe: SharedPipe
    lifeline: tuple[int, int]  # a pipe's two ends; only the host keeps the writing one
    crashes: int  # where a rank that crashes writes its stack
    fatal_signals: list[signal.Signals]


def main(
    inheritance: Inheritance, transport: ShmTransport, host: Upstream, foreign: list[Connection]
) -> None:
    """Run the job as one rank. `foreign` are the host's connections, which the fork has copied."""
    _set_up_process(inheritance, foreign)

    job = inheritance.job
    rank = transport.rank
    run = RankRun(job, rank, local_rank=rank)
    report: tuple[Any, ...]
    try:
        with contextlib.nullcontext() if job.as_programs else _relaying(inheritance, rank):
            result = run.call(transport)
            host.send("returned")
            run.wait_for_device()
            report = "result", rank, job.pickle_result(rank, result)
    except Ref3dError as error:
        report = "error", pack_error(error)

    # The host may kill us as soon as it has the report, so all output goes first.
    streams.flush()
    host.send(*report)
    try:
        run.release_device(failed=report[0] == "error")
    finally:
        os._exit(0)  # an ordinary exit would wait for any thread that the function has left


@contextlib.contextmanager
def _relaying(inheritance: Inheritance, rank: int) -> Iterator[None]:
    """In this block, prints and logs go to the caller, with the rank's label."""
    pipe = inheritance.print_pipe
    log = RankLog(pipe)
    try:
        with output.labelling(), output.as_process_of_rank(piped_streams(pipe, rank)):
            yield
    finally:
        log.flush()


def _set_up_process(inheritance: Inheritance, foreign: list[Connection]) -> None:
    lifetime.restore_signals(inheritance.fatal_signals)
    # A pipe ends only when every copy of it is closed, and its end is how a death is noticed.
    for connection in foreign:
        connection.close()
    lifeline, hosts_end = inheritance.lifeline
    os.close(hosts_end)

    lifetime.die_with(lifeline)
    # A fork copies no threads, so each worker of a rank's own Pool needs this anew.
    os.register_at_fork(after_in_child=lambda: lifetime.die_with(lifeline))
    faulthandler.enable(inheritance.crashes, all_threads=False)
    sys.breakpointhook = _no_debugger


def _no_debugger(*args: Any, **kwargs: Any) -> None:
    raise UsageError("a rank's process has no keyboard; for breakpoint(), use backend='threads'")
