"""CuPy arrays, sent from GPU to GPU by NCCL.

NCCL checks nothing, and it hangs unless all ranks issue their operations in one order. So every
call first meets its partners on the host channel, where a mismatch or a deadlock is an error that
explains itself. Only then is it queued on the GPU:

- A collective is queued before its call returns, even a non-blocking one.
- Sends and receives gather in one NCCL group. It is queued when the rank next waits or starts a
  collective, and once each of them has met its partner.

The host never waits for the GPU here. Calls run on a stream of their own, and events tie that to
the program's stream: after the work that made their input, and before the work that follows `wait`.
"""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ref3d.arrays import Array
from ref3d.comm import direct
from ref3d.comm.devices import Staged
from ref3d.comm.endpoint import Handle
from ref3d.comm.link import Link
from ref3d.comm.transport import Request, Task
from ref3d.errors import CrashError, UsageError

# What NCCL can add. It moves anything, as bytes.
SUMMABLE = {
    "int8": "NCCL_INT8",
    "uint8": "NCCL_UINT8",
    "int32": "NCCL_INT32",
    "uint32": "NCCL_UINT32",
    "int64": "NCCL_INT64",
    "uint64": "NCCL_UINT64",
    "float16": "NCCL_FLOAT16",
    "bfloat16": "NCCL_BFLOAT16",
    "float32": "NCCL_FLOAT32",
    "float64": "NCCL_FLOAT64",
}
WATCH_SECONDS = 0.2
ABORT_SECONDS = 3  # after which a rank raises its error without waiting for the abort


class Nccl(Staged):
    has_collectives = True

    def __init__(self, local_rank: int) -> None:
        super().__init__(local_rank)
        from cupy.cuda import nccl

        self._nccl, self._cuda = nccl, self.xp.cuda
        self._stream = self._cuda.Stream(non_blocking=True)
        self._comms: dict[tuple[int, ...], Any] = {}  # by their members
        self._world: Any = None
        self._group: list[tuple[Request, list[tuple[str, Array, int]]]] = []
        self._running: deque[tuple[Any, Any]] = deque()  # (event, the arrays that it frees)
        self._error: CrashError | None = None
        self._closed, self._lock = threading.Event(), threading.Lock()
        watch = self._cuda.Device().id, _patience()
        self._watchdog = threading.Thread(target=self._watch, args=watch, daemon=True)
        self._watchdog.start()

    def connect(self, world: Link) -> Task[None]:
        """Make the communicator of all ranks, which carries every send and receive."""
        self._world = yield from self._communicator(world)

    def _communicator(self, link: Link) -> Task[Any]:
        yield from link.agree()
        if link.members not in self._comms:
            transport, first = link.endpoint.transport, link.members[0]
            if link.rank == 0:
                unique = self._nccl.get_unique_id()
                yield [transport.send(peer, link.tag, unique) for peer in link.members[1:]]
            else:
                yield [request := transport.recv(first, link.tag)]
                unique = bytes(request.take())
            self._comms[link.members] = self._nccl.NcclCommunicator(link.size, unique, link.rank)
        return self._comms[link.members]

    # Sends and receives

    def exchange(
        self, link: Link, sends: Mapping[int, Array], recvs: Mapping[int, Array]
    ) -> Task[None]:
        transfers = [("send", x.ravel(), link.members[peer]) for peer, x in sends.items() if x.size]
        transfers += [("recv", x, link.members[peer]) for peer, x in recvs.items() if x.size]
        if link.call.is_collective:
            yield from link.agree()
            self._queue(transfers)
        else:
            self._group.append((queued := Request(link.members[link.rank]), transfers))
            yield [queued]

    def joined(self) -> int:
        return len(self._group)

    def queue_group(self) -> None:
        group, self._group = self._group, []
        self._queue([transfer for _, transfers in group for transfer in transfers])
        for request, _ in group:
            request.done = True

    def _queue(self, transfers: list[tuple[str, Array, int]]) -> None:
        if transfers:
            self._nccl.groupStart()
            for way, x, peer in transfers:
                call = self._world.send if way == "send" else self._world.recv
                call(x.data.ptr, x.nbytes, self._nccl.NCCL_UINT8, peer, self._stream.ptr)
            self._nccl.groupEnd()

    # NCCL's own collectives. It has none for unequal pieces, and promises nothing about NaN in a
    # maximum, so those cases take the direct algorithm, over sends and receives.

    def all_reduce(self, link: Link, x: Array, op: str, out: Array) -> Task[None]:
        if not _summable(x, op):
            return (yield from direct.all_reduce(link, x, op, out))
        comm, x = (yield from self._communicator(link)), x.ravel()
        kind = getattr(self._nccl, SUMMABLE[x.dtype.name])
        comm.allReduce(
            x.data.ptr, out.data.ptr, x.size, kind, self._nccl.NCCL_SUM, self._stream.ptr
        )
        _count_as_ring(link, 2 * x.nbytes * (link.size - 1) // link.size)

    def reduce_scatter(
        self, link: Link, pieces: Sequence[Array], op: str, out: Array
    ) -> Task[None]:
        if not _summable(out, op) or not _alike(pieces):
            return (yield from direct.reduce_scatter(link, pieces, op, out))
        comm = yield from self._communicator(link)
        whole = pieces[0] if _adjacent(pieces) else self.xp.concatenate([p.ravel() for p in pieces])
        kind, total = getattr(self._nccl, SUMMABLE[out.dtype.name]), self._nccl.NCCL_SUM
        comm.reduceScatter(whole.data.ptr, out.data.ptr, out.size, kind, total, self._stream.ptr)
        _count_as_ring(link, out.nbytes * (link.size - 1))

    def all_gather(self, link: Link, pieces: Sequence[Array]) -> Task[None]:
        own = pieces[link.rank]
        if not own.size or not _alike(pieces):
            return (yield from direct.all_gather(link, pieces))
        comm, in_place = (yield from self._communicator(link)), _adjacent(pieces)
        whole = pieces[0] if in_place else self.xp.empty((link.size, *own.shape), own.dtype)
        comm.allGather(
            own.data.ptr, whole.data.ptr, own.nbytes, self._nccl.NCCL_UINT8, self._stream.ptr
        )
        for peer in [] if in_place else link.others:
            pieces[peer][...] = whole[peer]
        _count_as_ring(link, own.nbytes * (link.size - 1))

    # Streams

    @contextlib.contextmanager
    def communicating(self) -> Iterator[None]:
        self._raise_failure()
        self._stream.wait_event(self._mark())
        with self._stream:
            yield

    def finished(self, handle: Handle[Any], inputs: Any) -> None:
        # CuPy hands freed memory out again on the stream that it came from, whoever still reads it.
        handle._event = self._mark()
        with self._lock:
            self._running.append((handle._event, inputs))
        self._oldest()

    def hand_over(self, handle: Handle[Any]) -> None:
        if handle._event is not None:
            self._cuda.get_current_stream().wait_event(handle._event)

    def _mark(self) -> Any:
        event = self._cuda.Event(disable_timing=True)
        event.record()
        return event

    def _oldest(self) -> Any:
        """Let go of the calls that the GPU has finished. Return the event of the next, if any."""
        with self._lock:
            while self._running and self._running[0][0].done:
                self._running.popleft()
            return self._running[0][0] if self._running else None

    def is_busy(self) -> bool:
        self._raise_failure()
        with self._lock:  # the stream runs its calls in order, so the last speaks for all
            return bool(self._running) and not self._running[-1][0].done

    # Failures

    def _watch(self, gpu: int, patience: float) -> None:
        """A failed operation never ends. Aborting it also frees a host that waits for the GPU."""
        self._cuda.Device(gpu).use()
        self._error = self._wait_for_failure(patience)
        self._abort_all()

    def _wait_for_failure(self, patience: float) -> CrashError:
        watched, since = None, time.monotonic()
        while not self._closed.wait(WATCH_SECONDS):
            try:
                with self._lock:
                    for comm in list(self._comms.values()):
                        comm.check_async_error()
                oldest = self._oldest()
            except RuntimeError as error:
                return CrashError(f"NCCL failed: {error}; set NCCL_DEBUG=INFO to see why")
            if oldest is None or oldest is not watched:
                watched, since = oldest, time.monotonic()
            elif time.monotonic() - since > patience:
                return CrashError(
                    f"an NCCL operation has not finished in {patience:g} s, so a GPU or a link "
                    "is probably down; if it is only slow, raise REF3D_NCCL_TIMEOUT"
                )
        return CrashError("the rank has ended")

    def _abort_all(self) -> None:
        """An abort waits for the GPU, where another communicator's kernel may be the stuck one.

        Inside one group, all of them are told to stop before any is waited for.
        """
        comms = self._take_communicators()
        self._nccl.groupStart()
        for comm in comms:
            comm.abort()
        self._nccl.groupEnd()

    def _take_communicators(self) -> list[Any]:
        """Ending one can block, so that is done outside the lock, by whoever has taken it."""
        with self._lock:
            comms = list(self._comms.values())
            self._comms.clear()
        return comms

    def _raise_failure(self) -> None:
        if self._error:
            raise self._error

    def check(self) -> None:
        self._raise_failure()
        super().check()

    def close(self, failed: bool) -> None:
        if not failed:  # or else `destroy` would wait for ranks that never come
            for comm in reversed(self._take_communicators()):
                comm.destroy()
        self._closed.set()  # the watchdog aborts what is left
        self._watchdog.join(ABORT_SECONDS)


def _count_as_ring(link: Link, sent: int) -> None:
    link.count({link.others[0]: sent})


def _summable(x: Array, op: str) -> bool:
    return x.size > 0 and x.dtype.name in SUMMABLE and direct.REDUCTIONS[op] == "add"


def _alike(pieces: Sequence[Array]) -> bool:
    return all(piece.shape == pieces[0].shape for piece in pieces)


def _adjacent(pieces: Sequence[Array]) -> bool:
    """Whether the pieces already lie end to end in one allocation, as NCCL wants them."""
    first = pieces[0]
    return all(
        piece.flags.c_contiguous
        and piece.data.mem is first.data.mem
        and piece.data.ptr == first.data.ptr + index * first.nbytes
        for index, piece in enumerate(pieces)
    )


def _patience() -> float:
    text = os.environ.get("REF3D_NCCL_TIMEOUT", "600")
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise UsageError(f"REF3D_NCCL_TIMEOUT must be a positive number of seconds, not {text!r}")
