"""The host process of the `shm` backend: it forks the ranks, watches them and reports on them.

Each rank sends its prints and its result up a pipe of its own, so that one that dies in
mid-message spoils nobody else's. Log records travel through multiprocessing-logging, which needs
to be installed in the parent of forked processes: that is this one.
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
from multiprocessing.connection import Connection
from typing import IO, Any

import multiprocessing_logging

from ref3d.comm import lifetime, output, parcel
from ref3d.comm.job import Job, pack_error
from ref3d.comm.processes import cores
from ref3d.comm.shm import Inbox, ShmTransport
from ref3d.comm.watch import Upstream, Watch
from ref3d.errors import Ref3dError, UsageError

GRACE_SECONDS = 1  # in which to stop the ranks, once the caller has gone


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
    with contextlib.suppress(
        ValueError, OSError
    ):  # three descriptors per rank; macOS starts at 256
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4 * job.world_size + 64), hard))
    ranks: dict[Connection, multiprocessing.Process] = {}
    with tempfile.TemporaryFile("w+") as crashes:
        try:
            logs = LogRelay(caller)
            inboxes = [Inbox(job.world_size) for _ in range(job.world_size)]
            lifeline = os.pipe()
            for rank in range(job.world_size):
                reader, writer = multiprocessing.Pipe(duplex=False)
                transport = ShmTransport(inboxes, rank, has_core=job.world_size <= cores())
                foreign = [caller.connection, reader, *ranks]
                args = job, transport, Upstream(writer), foreign, lifeline, crashes, fatal_signals
                process = multiprocessing.Process(target=_rank, args=args, name=f"rank {rank}")
                process.start()
                ranks[reader] = process
                writer.close()
            failure = Watch(job, caller, ranks, inboxes, crashes).run()
        except OSError as error:
            raise UsageError(
                f"cannot start {job.world_size} ranks: {error}; use fewer, or backend='threads'"
            ) from None
        finally:
            for process in ranks.values():
                process.kill()
            for process in ranks.values():
                process.join()
    logs.drain(patience=0.5 if failure else 60)  # a killed rank may hold the queue's lock
    caller.send(*("error", failure) if failure else ("end",))


def _rank(
    job: Job,
    transport: ShmTransport,
    host: Upstream,
    foreign: list[Connection],
    lifeline: tuple[int, int],
    crashes: IO[str],
    fatal_signals: list[signal.Signals],
) -> None:
    """The life of one rank's process."""
    lifetime.restore_signals(fatal_signals)
    for connection in foreign:
        connection.close()
    os.close(lifeline[1])
    lifetime.die_with(lifeline[0])
    faulthandler.enable(crashes, all_threads=False)
    sys.breakpointhook = _no_debugger
    flush_logs = _adopt_logging()
    rank = transport.rank
    message: tuple[Any, ...]
    try:
        with output.labelling(), output.as_rank(rank, lambda *line: host.send("print", *line)):
            message = "result", rank, job.pickle_result(rank, job.run_over(transport, rank))
    except Ref3dError as error:
        message = "error", pack_error(error)
    flush_logs()
    sys.stdout.flush()
    host.send(*message)
    os._exit(0)


def _adopt_logging() -> Callable[[], None]:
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

    def configure(**settings: Any) -> None:
        """`basicConfig` does nothing once there is a handler, and the user knows of none."""
        logging.root.removeHandler(handler)
        basic_config(**settings)

    basic_config, vars(logging)["basicConfig"] = logging.basicConfig, configure
    standard = vars(logging.makeLogRecord({})).keys()
    handler.addFilter(make_picklable)
    return flush


def _no_debugger(*args: Any, **kwargs: Any) -> None:
    raise UsageError("a rank's process has no keyboard; for breakpoint(), use backend='threads'")
