"""The host process of the `shm` backend: it forks the ranks, watches them and reports on them.

Each rank sends its prints and its result up a pipe of its own, so that one that dies in
mid-message spoils nobody else's. Log records travel through multiprocessing-logging, which needs
to be installed in the parent of forked processes: that is this one.
"""

import contextlib
import faulthandler
import linecache
import logging
import mmap
import multiprocessing
import os
import pickle
import resource
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import IO, Any

import cloudpickle
import multiprocessing_logging

from ref3d.arrays import as_dtype
from ref3d.comm import output
from ref3d.comm.deadlock import find_deadlock, timed_out
from ref3d.comm.job import Job
from ref3d.comm.processes import cores
from ref3d.comm.shm import Inbox, ShmTransport, sleepers
from ref3d.errors import RankError, Ref3dError, UsageError, UsageTypeError

WATCH_SECONDS = 0.2


class Upstream:
    """The sending end of a pipe that several threads write to."""

    def __init__(self, connection: Connection) -> None:
        self.connection, self._lock = connection, threading.Lock()

    def send(self, *message: Any) -> None:
        self.relay(pickle.dumps(message))

    def relay(self, pickled: bytes) -> None:
        with self._lock, contextlib.suppress(OSError):  # if the reader is gone, so will we be soon
            self.connection.send_bytes(pickled)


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
    caller = Upstream(Connection(int(sys.argv[1])))
    multiprocessing.set_start_method("fork")
    # The only other thread is the log reader, whose locks no rank uses.
    warnings.filterwarnings("ignore", ".*fork.*", DeprecationWarning)
    try:
        job = _receive_job(caller.connection)
        _host(job, caller)
    except Ref3dError as error:
        caller.send("error", error, b"")
    except EOFError:
        pass  # the caller has gone
    os._exit(0)


def _receive_job(channel: Connection) -> Job:
    levels, sources, sys.argv, parcel, sizes = channel.recv()
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    linecache.cache.update(sources)
    shared = [memoryview(mmap.mmap(-1, size)) for size in sizes]
    for view in shared:
        filled = 0
        while filled < len(view):
            filled += channel.recv_bytes_into(view[filled:])
    if b"bfloat16" in parcel:
        as_dtype("bfloat16")  # slow to load, so do it once rather than in every rank
    os.environ["REF3D_UNPACKING"] = "1"  # makes a `launch` in an imported module an error
    try:
        return pickle.loads(parcel, buffers=[view.toreadonly() for view in shared])
    except Exception as error:
        raise UsageTypeError(
            f"the ranks cannot unpickle the function and its arguments ({error}); what they "
            "refer to must be importable, or be defined in the launching script"
        ) from None
    finally:
        del os.environ["REF3D_UNPACKING"]


def _host(job: Job, caller: Upstream) -> None:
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
                transport = ShmTransport(inboxes, rank, spin=job.world_size <= cores())
                foreign = [caller.connection, reader, *ranks]
                args = job, transport, Upstream(writer), foreign, lifeline, crashes
                process = multiprocessing.Process(target=_rank, args=args, name=f"rank {rank}")
                process.start()
                ranks[reader] = process
                writer.close()
            last_word = _watch(job, caller, ranks, inboxes, crashes)
        except OSError as error:
            raise UsageError(
                f"cannot start {job.world_size} ranks: {error}; use fewer, or backend='threads'"
            ) from None
        finally:
            for process in ranks.values():
                process.kill()
            for process in ranks.values():
                process.join()
    logs.drain(patience=60 if last_word == ("end",) else 0.5)  # a killed rank may hold its lock
    caller.send(*last_word)


def _watch(
    job: Job,
    caller: Upstream,
    ranks: dict[Connection, multiprocessing.Process],
    inboxes: list[Inbox],
    crashes: IO[str],
) -> tuple[Any, ...]:
    """Relay the ranks' messages until the run is over, and return the message that says how."""
    listening = {reader: rank for rank, reader in enumerate(ranks)}
    returned: set[int] = set()
    began = looked = time.monotonic()
    while listening:
        ready = wait([caller.connection, *listening], WATCH_SECONDS)
        if caller.connection in ready:
            raise EOFError
        for reader, rank in list(listening.items()):
            # A process that the rank has started may keep its pipe open after it has died.
            if reader not in ready and (ready or ranks[reader].is_alive() or reader.poll()):
                continue
            try:
                if not reader.poll():
                    raise EOFError
                message = reader.recv()
            except (EOFError, OSError):
                return "error", _death(rank, ranks[reader], crashes), b""
            if message[0] == "error":
                return message
            caller.send(*message)
            if message[0] == "result":
                returned.add(listening.pop(reader))
        if (now := time.monotonic()) - looked >= WATCH_SECONDS and listening:
            looked, asleep = now, sleepers(inboxes)
            error: Ref3dError | None = find_deadlock(asleep, returned)
            if not error and job.timeout is not None and now - began > job.timeout:
                error = timed_out(job.timeout, job.world_size, asleep, returned)
            if error:
                for reader in listening:  # what they printed before they got stuck
                    while reader.poll() and (message := reader.recv())[0] == "print":
                        caller.send(*message)
                return "error", error, b""
    return ("end",)


def _death(rank: int, process: multiprocessing.Process, crashes: IO[str]) -> RankError:
    process.join(2)
    code = process.exitcode or 0
    if code >= 0:
        return RankError(rank, f"exited with code {code} before its function had returned")
    names = {member.value: member.name for member in signal.Signals}
    what = f"was killed by signal {-code} ({names.get(-code, 'unnamed')})"
    if -code == signal.SIGKILL:
        what += "; unless someone killed it, the system ran out of memory"
    crashes.seek(0)
    return RankError(rank, what, crashes.read().partition("\nExtension modules")[0])


def _rank(
    job: Job,
    transport: ShmTransport,
    host: Upstream,
    foreign: list[Connection],
    lifeline: tuple[int, int],
    crashes: IO[str],
) -> None:
    """The life of one rank's process."""
    for connection in foreign:
        connection.close()
    os.close(lifeline[1])
    threading.Thread(target=_die_with_host, args=(lifeline[0],), daemon=True).start()
    faulthandler.enable(crashes, all_threads=False)
    flush_logs = _adopt_logging()
    rank = transport.rank
    message: tuple[Any, ...]
    try:
        with output.labelling(), output.as_rank(rank, lambda *line: host.send("print", *line)):
            message = "result", rank, _pickle_result(rank, job.run_rank(transport))
    except Ref3dError as error:
        message = "error", error, b""
        with contextlib.suppress(Exception):
            message = "error", error, cloudpickle.dumps(error.__cause__)
    flush_logs()
    sys.stdout.flush()
    host.send(*message)
    os._exit(0)


def _pickle_result(rank: int, result: Any) -> bytes:
    try:
        return cloudpickle.dumps(result)
    except Exception as error:
        raise UsageTypeError(
            f"cannot pickle the result of rank {rank} to send it back: {error}. "
            "Return arrays and plain values"
        ) from None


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

    standard = vars(logging.makeLogRecord({})).keys()
    handler.addFilter(make_picklable)
    return flush


def _die_with_host(lifeline: int) -> None:
    os.read(lifeline, 1)  # only the host can write here, and it never does
    os._exit(1)
