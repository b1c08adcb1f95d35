"""The shared-memory transport: each rank has a double-buffered inbox.

              +---------------------------+
    senders   | open half: record record  |   appended to under the owner's lock
              +---------------------------+
    owner     | closed half: record ...   |   read at leisure; `poll` swaps the halves
              +---------------------------+

A record is a small header and one chunk of a message. The lock is a semaphore that writer and
reader share, which also orders their memory on ARM. An idle rank blocks on a second semaphore,
its bell, and never with a timeout, which macOS lacks. The memory is an anonymous mapping made
before the fork: it has no name, so it cannot outlive the ranks.
"""

import mmap
import multiprocessing
import pickle
import struct
from collections import deque
from collections.abc import Callable
from time import perf_counter

from ref3d.comm.transport import Request, Tag, Transport, Wait

HALF_BYTES = 2 * 1024 * 1024
STATUS_BYTES = 64 * 1024
SPIN_SECONDS = 0.001

RECORD = struct.Struct("5q")  # sender, tag (two numbers), bytes in this chunk, bytes still to come
ALIGN = 64

# A rank's control words. NAP numbers its current sleep, and is 0 while it is awake.
NEWS, OPEN_HALF, FILL, CROWDED, NAP = range(5)


class Inbox:
    """One rank's part of the shared memory."""

    def __init__(self, ranks: int) -> None:
        context = multiprocessing.get_context("fork")
        self.lock, self.bell = context.Lock(), context.Semaphore(0)
        memory = memoryview(mmap.mmap(-1, 2 * HALF_BYTES + STATUS_BYTES + ALIGN + ranks))
        self.halves = memory[:HALF_BYTES], memory[HALF_BYTES : 2 * HALF_BYTES]
        rest = memory[2 * HALF_BYTES :]
        self.status = rest[:STATUS_BYTES]  # what the owner is waiting for
        self.control = rest[STATUS_BYTES : STATUS_BYTES + ALIGN].cast("q")
        self.turned_away = rest[STATUS_BYTES + ALIGN :]  # a flag for each sender that found no room

    def append(self, sender: int, tag: Tag, data: bytes | memoryview) -> int | None:
        """Write as much of `data` as fits, and return how much that was; None if it is full."""
        control = self.control
        with self.lock:
            start = control[FILL] + ALIGN
            if start >= HALF_BYTES:
                control[CROWDED] = self.turned_away[sender] = 1
                return None
            half, count = self.halves[control[OPEN_HALF]], min(len(data), HALF_BYTES - start)
            RECORD.pack_into(half, start - ALIGN, sender, *tag, count, len(data) - count)
            half[start : start + count] = data[:count]
            control[FILL] = _aligned(start + count)
            self.ring()
        return count

    def ring(self) -> None:
        """Tell the owner that there is work. The caller holds the lock."""
        self.control[NEWS] = 1
        if self.control[NAP]:
            self.control[NAP] = 0
            self.bell.release()

    def swap(self) -> tuple[memoryview, list[int]]:
        """Close the open half. Return its records, and the senders that wait for room."""
        control, waiting = self.control, []
        with self.lock:
            records = self.halves[control[OPEN_HALF]][: control[FILL]]
            if control[CROWDED]:
                waiting = [sender for sender, flag in enumerate(self.turned_away) if flag]
                self.turned_away[:] = bytes(len(self.turned_away))
            control[OPEN_HALF] ^= 1
            control[FILL] = control[NEWS] = control[CROWDED] = 0
        return records, waiting


def _aligned(offset: int) -> int:
    return -(-offset // ALIGN) * ALIGN


def sleepers(inboxes: list[Inbox]) -> dict[int, list[Wait]]:
    """The ranks that were all asleep at one instant, and what they waited for.

    This takes no lock, since a killed rank may hold one. A rank counts only if it is in the same
    nap before and after everyone's status is read.
    """
    naps = [inbox.control[NAP] for inbox in inboxes]
    statuses = {rank: bytes(inbox.status) for rank, inbox in enumerate(inboxes) if naps[rank]}
    still = [rank for rank in statuses if inboxes[rank].control[NAP] == naps[rank]]
    return {rank: waits for rank in still if (waits := pickle.loads(statuses[rank]))}


class ShmTransport(Transport):
    def __init__(self, inboxes: list[Inbox], rank: int, spin: bool) -> None:
        """`spin` says that every rank has a core, so that a short busy wait robs nobody."""
        self.rank, self.size = rank, len(inboxes)
        self._inboxes, self._inbox, self._spin = inboxes, inboxes[rank], spin
        self._naps = 0
        self._unsent: dict[int, deque[tuple[Tag, Request]]] = {}
        self._streams: dict[tuple[int, Tag], _Stream] = {}

    def send(self, dst: int, tag: Tag, data: bytes | memoryview) -> Request:
        request = Request(dst, data)
        self._unsent.setdefault(dst, deque()).append((tag, request))
        self._push(dst)
        return request

    def _push(self, dst: int) -> None:
        queue = self._unsent[dst]
        while queue:
            tag, request = queue[0]
            count = self._inboxes[dst].append(self.rank, tag, request.data)
            if count is None:
                return
            if count < len(request.data):
                request.data = memoryview(request.data)[count:]
            else:
                request.data, request.done = None, True
                queue.popleft()
        del self._unsent[dst]

    def recv(self, src: int, tag: Tag, into: memoryview | None = None) -> Request:
        request = Request(src, into)
        stream = self._streams.get((src, tag)) or self._streams.setdefault((src, tag), _Stream())
        stream.requests.append(request)
        if stream.deliver():
            del self._streams[src, tag]
        return request

    def poll(self) -> None:
        if not self._inbox.control[NEWS]:
            return
        for stream in self._streams.values():  # the half that these chunks lie in is about to open
            if stream.chunks:
                stream.chunks = deque((bytes(chunk), left) for chunk, left in stream.chunks)
        records, waiting = self._inbox.swap()
        for sender in waiting:
            with self._inboxes[sender].lock:
                self._inboxes[sender].ring()
        for dst in list(self._unsent):
            self._push(dst)
        offset = 0
        while offset < len(records):
            src, context, number, count, left = RECORD.unpack_from(records, offset)
            key, offset = (src, (context, number)), offset + ALIGN
            stream = self._streams.get(key) or self._streams.setdefault(key, _Stream())
            stream.chunks.append((records[offset : offset + count], left))
            if stream.deliver():
                del self._streams[key]
            offset = _aligned(offset + count)

    def sleep(self, waits: Callable[[], list[Wait]]) -> None:
        inbox, control = self._inbox, self._inbox.control
        give_up = perf_counter() + SPIN_SECONDS * self._spin
        while not control[NEWS]:
            if perf_counter() >= give_up:
                status = pickle.dumps(waits())
                status = status if len(status) <= STATUS_BYTES else pickle.dumps([])
                self._naps += 1
                with inbox.lock:
                    if control[NEWS]:
                        return
                    inbox.status[: len(status)] = status
                    control[NAP] = self._naps
                inbox.bell.acquire()
                return


class _Stream:
    """The chunks from one sender with one tag, and the requests for them, each in order."""

    __slots__ = ("chunks", "filled", "requests")

    def __init__(self) -> None:
        self.chunks: deque[tuple[bytes | memoryview, int]] = deque()
        self.requests: deque[Request] = deque()
        self.filled = 0  # bytes of the first request

    def deliver(self) -> bool:
        """Copy chunks into requests, and return whether the stream is now empty."""
        while self.chunks and self.requests:
            (chunk, left), request = self.chunks.popleft(), self.requests[0]
            if isinstance(request.data, memoryview):
                request.data[self.filled : self.filled + len(chunk)] = chunk
            else:
                request.data = (request.data or b"") + chunk
            self.filled += len(chunk)
            if not left:
                self.requests.popleft().done, self.filled = True, 0
        return not self.chunks and not self.requests
