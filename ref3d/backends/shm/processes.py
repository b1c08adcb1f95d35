"""The `shm` backend, as the caller of `launch` sees it.

    caller --- keeper --- host --+-- rank 0
                                 +-- rank 1

The caller does not fork the ranks itself. It starts the host (host.py), a fresh interpreter, which
can have its BLAS threads set before NumPy loads. The host never imports the caller's script, so
that needs no `__main__` guard. One channel carries the job down, and prints, logs and results up.
"""

import contextlib
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import IO, Any

from ref3d.backends import output, streams
from ref3d.backends.job import Job, unpack_error
from ref3d.backends.machine import cores
from ref3d.backends.shm import keeper, lifetime
from ref3d.backends.shm.parcel import Parcel
from ref3d.errors import CrashError

BLAS_THREADS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)

# By default glibc hands large freed arrays back to the kernel, and the next step pays a page fault
# for every 4 KiB of them. Training frees and allocates the same sizes again and again. So no array
# gets a mapping of its own, however large, and the heap keeps up to 1 GiB free at its end.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**30)}


def run(job: Job) -> list[Any]:
    parcel = Parcel(job)  # first, so that a job that cannot be pickled starts no process
    with _running_host(job) as channel:
        with _expecting_host():
            parcel.send(channel)
        return _collect_results(channel, job)


def _collect_results(channel: Connection, job: Job) -> list[Any]:
    """Pass on what the ranks say, until they have all finished or one has failed."""
    results = {}
    while True:
        with _expecting_host():
            message = channel.recv()
        match message:
            case "print", stream, text:
                output.show(stream, text)
            case "log", fields:
                _log(logging.makeLogRecord(fields))
            case "result", rank, pickled:
                results[rank] = job.unpickle_result(rank, pickled)
            case "error", packed:
                raise unpack_error(packed)
            case ("end",):
                return [results[rank] for rank in range(job.world_size)]


@contextlib.contextmanager
def _running_host(job: Job) -> Iterator[Connection]:
    """The channel to a new host, which has ended with all its ranks when the block is left."""
    # With our import path, the host finds the same ref3d and the same modules of the user's.
    path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    boot = f"import sys; sys.path[:] = {path!r}; from ref3d.backends.shm.host import main; main()"
    streams.reserve_descriptors()
    with contextlib.ExitStack() as cleanup:
        # Nothing is written to this pipe. It closes when we end, even by SIGKILL; see keeper.py.
        lifeline, our_end = os.pipe()
        cleanup.callback(os.close, lifeline)
        held = cleanup.enter_context(open(our_end, "wb"))
        ours, theirs = socket.socketpair()
        channel = cleanup.enter_context(Connection(ours.detach()))
        inherited = [theirs.fileno(), lifeline]
        # The host stays in our process group, so that Ctrl-Z pauses the ranks with us.
        with theirs, lifetime.holding_signals():
            process = subprocess.Popen(
                [sys.executable, "-c", boot, *map(str, inherited)],
                stdin=streams.for_child(streams.STDIN) if job.as_programs else subprocess.DEVNULL,
                stdout=streams.for_child(streams.STDOUT),
                stderr=streams.for_child(streams.STDERR),
                pass_fds=inherited,
                env=_environment(job.world_size),
            )
            cleanup.callback(_stop, process, channel, held)
        yield channel


def _stop(process: subprocess.Popen[bytes], channel: Connection, lifeline: IO[bytes]) -> None:
    """`process` is the keeper, which is the last to end."""
    channel.close()  # the host's cue to stop its ranks
    lifeline.close()  # and the keeper's, in case the host does not take it
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(5 * keeper.GRACE_SECONDS)
    process.kill()
    process.wait()


def _environment(ranks: int) -> dict[str, str]:
    """Share the cores among the ranks. A lower limit that the user has set stands."""
    threads = cores() // ranks
    for name in BLAS_THREADS:
        limit = os.environ.get(name, "")
        if limit.isdigit():
            threads = min(threads, int(limit))
    blas = dict.fromkeys(BLAS_THREADS, str(max(1, threads)))
    return KEEP_FREED_MEMORY | dict(os.environ) | blas  # the later ones win


@contextlib.contextmanager
def _expecting_host() -> Iterator[None]:
    """In this block, a broken channel means that the host has died."""
    try:
        yield
    except (EOFError, OSError):
        raise CrashError(
            "the process that hosts the ranks ended unexpectedly; it was killed, or it could "
            "not start and has said why on standard error"
        ) from None


def _log(record: logging.LogRecord) -> None:
    """Give a rank's record to the caller's handlers, or show it if there are none."""
    logger = logging.getLogger(record.name)
    if logger.hasHandlers():
        logger.handle(record)
    else:
        output.show("stderr", logging.Formatter().format(record) + "\n")
