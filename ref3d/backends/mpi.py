"""The `mpi` backend: `mpiexec` or `srun` starts the ranks, each a copy of the whole program.

`launch` then runs this process's rank, and returns every rank's result. MPI only carries the mail.
The collectives are ref3d's own, so they give the same bits as on `shm`, in any dtype.
"""

import atexit
import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from functools import cache
from typing import Any

from ref3d.backends import launcher, mail, streams
from ref3d.backends.cuda import gpu_problem
from ref3d.backends.job import Job, pack_error, unpack_error
from ref3d.backends.machine import cores
from ref3d.backends.rank import RankRun
from ref3d.errors import Ref3dError, UnavailableError, UsageError

GRACE_SECONDS = 3  # for the other ranks to notice a failure, before the job is aborted

# Open MPI counts a message's bytes in a C int, which ends below 2 GiB. So a longer message goes
# as its length and then its pieces, and MPI's tag tells the three apart.
PIECE_BYTES = 2**30
WHOLE, LENGTH, PIECE = range(3)

_shared: list[BaseException] = []  # the last error that every process has raised


def problem() -> str | None:
    try:
        import mpi4py
        import threadpoolctl  # noqa: F401

        if "mpi4py.MPI" not in sys.modules and launcher.detect() is None:
            mpi4py.rc.initialize = False  # asking should not start MPI
        from mpi4py import MPI  # noqa: F401
    except ImportError as error:
        return f'{error.name or "mpi4py"} is not installed; install ref3d with its extra "mpi"'
    except RuntimeError:
        return "mpi4py finds no MPI library; install your system's, or pip install mpich"
    return None


@cache
def _start() -> tuple[Any, Any]:
    """MPI, and the group of the processes on this machine."""
    from mpi4py import MPI

    if not MPI.Is_initialized():
        MPI.Init_thread()
        atexit.register(MPI.Finalize)
    previous_hook = sys.excepthook

    def end_the_job(kind: Any, error: BaseException, frames: Any) -> None:
        """One process that dies of an exception would leave the others waiting for it."""
        if error not in _shared or MPI.COMM_WORLD.rank == 0:
            previous_hook(kind, error, frames)
        if error not in _shared and MPI.COMM_WORLD.size > 1:
            _abort(MPI)

    sys.excepthook = end_the_job
    return MPI, MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)


def _abort(MPI: Any, error: BaseException | None = None) -> None:
    if error:
        with contextlib.suppress(OSError):  # the job must end even if nobody hears why
            print("".join(traceback.format_exception(error, chain=False)), file=sys.__stderr__)
    streams.flush()
    time.sleep(0.1)  # for mpiexec to pass that on
    MPI.COMM_WORLD.Abort(3)


class MpiMailbox:
    def __init__(self, MPI: Any, spin: bool) -> None:
        self._comm = MPI.COMM_WORLD.Dup()
        self._spin = spin
        self._status = MPI.Status()
        self._sending: list[Any] = []

    def put(self, dst: int, message: bytes) -> None:
        if len(message) <= PIECE_BYTES:
            self._send(dst, WHOLE, message)
        else:
            self._send(dst, LENGTH, len(message).to_bytes(8))
            for piece in _pieces(message):
                self._send(dst, PIECE, piece)

    def _send(self, dst: int, tag: int, data: bytes | memoryview) -> None:
        # In synchronous mode, "done" means received, which `close` relies on.
        self._sending.append(self._comm.Issend(data, dst, tag))

    def get(self, seconds: float) -> bytearray | None:
        began = time.monotonic()
        while (found := self._comm.Improbe(status=self._status)) is None:
            self._sending = [request for request in self._sending if not request.Test()]
            if (waited := time.monotonic() - began) >= seconds:
                return None
            if waited > 0.001 or not self._spin:  # a blocking MPI call would use a whole core
                time.sleep(min(waited / 8, 0.005))
        message = bytearray(self._status.Get_count())
        found.Recv(message)
        if self._status.Get_tag() == LENGTH:
            message = bytearray(int.from_bytes(message))
            for piece in _pieces(message):  # one sender's messages arrive in order
                self._comm.Recv(piece, self._status.Get_source(), PIECE)
        return message

    def close(self, patience: float) -> bool:
        """Wait for all ranks to come here, dropping their mail. Return whether they did."""
        barrier, deadline = None, time.monotonic() + patience
        while not (barrier and barrier.Test()):
            self.get(0.002)
            if not self._sending and barrier is None:
                barrier = self._comm.Ibarrier()
            if time.monotonic() > deadline:
                return False
        self._comm.Free()
        return True


def _pieces(message: bytes | bytearray) -> list[memoryview]:
    view = memoryview(message)
    return [view[start : start + PIECE_BYTES] for start in range(0, len(view), PIECE_BYTES)]


def run(job: Job) -> list[Any]:
    MPI, machine = _start()
    _meet(None)  # before any other collective, since a process that has failed waits in this one
    views = machine.allgather(os.environ.get("CUDA_VISIBLE_DEVICES"))
    gpu, gpus_needed = launcher.choose_gpu(views, machine.rank)
    _meet(_wrong_size(job.world_size) or _too_few_gpus(job, gpus_needed))
    # MPI moves mail only while we call it, so all must be delivered before NCCL's release blocks.
    with RankRun(job, MPI.COMM_WORLD.rank, local_rank=gpu) as rank_run:
        return _run_and_deliver(rank_run)


def _run_and_deliver(rank_run: RankRun) -> list[Any]:
    from threadpoolctl import threadpool_limits

    MPI, machine = _start()
    job = rank_run.job
    mailbox = MpiMailbox(MPI, spin=machine.size <= cores())
    # Ranks notice the timeout only while they wait. This is for one that never does.
    late = Ref3dError(f"timeout: rank {MPI.COMM_WORLD.rank} did not finish within {job.timeout} s")
    alarm = threading.Timer((job.timeout or 0) + 2 * GRACE_SECONDS, _abort, (MPI, late))
    if job.timeout is not None:
        alarm.start()
    try:
        with threadpool_limits(max(1, min(cores(), (os.cpu_count() or 1) // machine.size))):
            results = mail.run_and_report(rank_run, mailbox)
    except Ref3dError as error:
        if not mailbox.close(GRACE_SECONDS):
            time.sleep(0.5 * (getattr(error, "rank", 0) != MPI.COMM_WORLD.rank))  # one tells it
            _abort(MPI, error)
        _shared[:] = [error]
        raise
    finally:
        alarm.cancel()
    mailbox.close(float("inf"))
    return results


def check_started(world_size: int) -> None:
    """Before a long preparation: whether MPI has started as many processes as the run needs."""
    if error := _wrong_size(world_size):
        raise error


def _wrong_size(world_size: int) -> Ref3dError | None:
    processes = _start()[0].COMM_WORLD.size
    if processes == 1 and launcher.started_several():
        return UsageError(
            "several processes were started, but MPI has not joined them, so each is alone; "
            "give srun the --mpi=pmix or --mpi=pmi2 that your MPI needs, or use the mpiexec of "
            "the MPI that mpi4py loads"
        )
    if processes != world_size:
        return UsageError(
            f"this run needs {world_size} ranks, but MPI has started {processes}; "
            f"start it with `mpiexec -n {world_size} ...`, or change the layout"
        )
    return None


def _too_few_gpus(job: Job, gpus_needed: int) -> Ref3dError | None:
    if job.backend == "nccl" and (why := gpu_problem(gpus_needed, nccl=True)):
        return UnavailableError(f"cannot use the nccl backend: {why}")
    return None


def _meet(own: Ref3dError | None) -> None:
    """If any process has an error, raise the first such in all of them."""
    world = _start()[0].COMM_WORLD
    for packed in filter(None, world.allgather(own and pack_error(own))):
        _shared[:] = [unpack_error(packed)]
        raise _shared[0]


def is_first() -> bool:
    world = _start()[0].COMM_WORLD
    if world.size == 1:  # processes that MPI has failed to join are each its rank 0
        return launcher.is_first()
    return world.rank == 0


@contextlib.contextmanager
def in_unison() -> Iterator[None]:
    """An error in this block, such as a file that one machine lacks, is raised in every process."""
    try:
        yield
    except Ref3dError as error:
        if error in _shared:
            raise
        _meet(error)  # the others come here too, or to their next `launch`
    _meet(None)
