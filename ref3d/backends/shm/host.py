"""The host process of the `shm` backend: it forks the ranks, watches them and reports on them.

Each rank sends its result up a pipe of its own, so that one that dies in mid-message spoils nobody
else's. Prints share one pipe; see prints.py. Log records travel through multiprocessing-logging,
which needs to be installed in the parent of forked processes: that is this one.
"""

import contextlib
import faulthandler
import logging
import multiprocessing
import os
import pickle
import resource
import signal
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import IO, Any

import multiprocessing_logging

from ref3d.backends import output, streams
from ref3d.backends.job import Job, pack_error
from ref3d.backends.machine import cores
from ref3d.backends.rank import RankRun
from ref3d.backends.shm import lifetime, parcel
from ref3d.backends.shm.prints import PrintRelay, SharedPipe, piped_streams
from ref3d.backends.shm.transport import Inbox, ShmTransport
from ref3d.backends.shm.watch import Upstream, Watch
from ref3d.errors import Ref3dError, UsageError

GRACE_SECONDS = 1  # in which to stop the ranks, once the caller has gone


@dataclass(frozen=True)
class Inheritance:
    """What every rank takes over from the host."""

    job: Job
    print_pipe: SharedPipe
    lifeline: tuple[int, int]  # a pipe's two ends; only the host keeps the writing one
    crashes: IO[str]  # where a rank that crashes writes its stack
    fatal_signals: list[signal.Signals]


class LogRelay(logging.Handler):
    """Receives the ranks' records from multiprocessing-logging, and sends them to the caller."""

    def __init__(self, caller: Upstream) -> None:
        super().__init__()
        self._caller, self._drained = caller, threading.Event()
        logging.root.handlers[:] = [self]
        multiprocessing_logging.install_mp_handler()
        self._queued = logging.root.handlers[0]

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == __name__:
            self._drained.set()
        else:
            self._caller.send("log", vars(record))

    def drain(self, patience: float) -> None:
        """Wait for a last record to come through. The handler's `close` would fail on macOS."""
        self._queued.emit(logging.makeLogRecord({"name": __name__}))
        self._drained.wait(patience)


def main() -> None:
    fatal_signals = lifetime.ignore_signals()
    caller = Upstream(Connection(int(sys.argv[1])))
    # The watch sees the caller go. This is for when we are busy elsewhere, as in a slow import.
    lifetime.die_with(int(sys.argv[2]), GRACE_SECONDS)
    multiprocessing.set_start_method("fork")
    # The other threads read the lifeline and the log, and no rank uses their locks.
    warnings.filterwarnings("ignore", ".*fork.*", DeprecationWarning)
    try:
        _host(parcel.receive(caller.connection), caller, fatal_signals)
    except Ref3dError as error:
        caller.send("error", pack_error(error))
    except EOFError:
        pass  # the caller has gone
    os._exit(0)


def _host(job: Job, caller: Upstream, fatal_signals: list[signal.Signals]) -> None:
    # Each rank takes three descriptors, and macOS starts with a limit of 256.
    with contextlib.suppress(ValueError, OSError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4 * job.world_size + 64), hard))
    ranks: dict[Connection, multiprocessing.Process] = {}
    lifeline = os.pipe()
    pipe = SharedPipe()
    prints = PrintRelay(pipe, caller.send)
    streams.flush()  # what the job's imports have printed
    with tempfile.TemporaryFile("w+") as crashes:
        inheritance = Inheritance(job, pipe, lifeline, crashes, fatal_signals)
        try:
            logs = LogRelay(caller)
            inboxes = [Inbox(job.world_size) for _ in range(job.world_size)]
            for rank in range(job.world_size):
                reader, writer = multiprocessing.Pipe(duplex=False)
                transport = ShmTransport(inboxes, rank, has_core=job.world_size <= cores())
                foreign = [caller.connection, reader, *ranks]
                args = inheritance, transport, Upstream(writer), foreign
                process = multiprocessing.Process(target=_rank, args=args, name=f"rank {rank}")
                process.start()
                ranks[reader] = process
                writer.close()
            failure = Watch(job, caller, prints, ranks, inboxes, crashes).run()
        except OSError as error:
            raise UsageError(
                f"cannot start {job.world_size} ranks: {error}; use fewer, or backend='threads'"
            ) from None
        finally:
            for process in ranks.values():
                process.kill()
            for process in ranks.values():
                process.join()
    os.close(lifeline[1])  # which ends the processes that the ranks have forked
    prints.drain(patience=1)
    logs.drain(patience=0.5 if failure else 60)  # a killed rank may hold the queue's lock
    caller.send(*("error", failure) if failure else ("end",))


def _rank(
    inheritance: Inheritance, transport: ShmTransport, host: Upstream, foreign: list[Connection]
) -> None:
    """The life of one rank's process."""
    lifetime.restore_signals(inheritance.fatal_signals)
    for connection in foreign:
        connection.close()
    lifeline, hosts_end = inheritance.lifeline
    os.close(hosts_end)
    lifetime.die_with(lifeline)
    # A fork copies no threads, so each worker of a rank's own Pool needs this anew.
    os.register_at_fork(after_in_child=lambda: lifetime.die_with(lifeline))
    faulthandler.enable(inheritance.crashes, all_threads=False)
    sys.breakpointhook = _no_debugger
    pipe = inheritance.print_pipe
    flush_logs = _adopt_logging(pipe)

    job = inheritance.job
    rank = transport.rank
    run = RankRun(job, rank, local_rank=rank)
    message: tuple[Any, ...]
    try:
        with output.labelling(), output.as_process_of_rank(piped_streams(pipe, rank)):
            result = run.call(transport)
            host.send("returned")
            run.wait_for_device()
            message = "result", rank, job.pickle_result(rank, result)
    except Ref3dError as error:
        message = "error", pack_error(error)
    flush_logs()
    streams.flush()
    host.send(*message)
    try:
        run.release_device(failed=message[0] == "error")
    finally:
        os._exit(0)


def _adopt_logging(pipe: SharedPipe) -> Callable[[], None]:
    """Make this rank's records fit for the queue, and return the call that flushes it."""
    handler: Any = logging.root.handlers[0]

    def make_picklable(record: logging.LogRecord) -> bool:
        """The queue drops a record that it cannot pickle, so such an extra goes as its repr."""
        for name in vars(record).keys() - standard:
            try:
                pickle.dumps(getattr(record, name))
            except Exception:
                setattr(record, name, repr(getattr(record, name)))
        return True

    def flush() -> None:
        handler.queue.close()
        handler.queue.join_thread()

    def bypass_queue() -> None:
        """A Pool kills its workers. One that held the queue's lock would block every rank's log."""
        handler.queue = SimpleNamespace(put_nowait=lambda record: pipe.send("log", vars(record)))

    def configure(**settings: Any) -> None:
        """`basicConfig` does nothing once there is a handler, and the user knows of none."""
        logging.root.removeHandler(handler)
        basic_config(**settings)

    basic_config, vars(logging)["basicConfig"] = logging.basicConfig, configure
    standard = vars(logging.makeLogRecord({})).keys()
    handler.addFilter(make_picklable)
    os.register_at_fork(after_in_child=bypass_queue)
    return flush


def _no_debugger(*args: Any, **kwargs: Any) -> None:
    raise UsageError("a rank's process has no keyboard; for breakpoint(), use backend='threads'")
