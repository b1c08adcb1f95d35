"""The shared-memory transport: each rank has a double-buffered inbox.

              +---------------------------+
    senders   | open half: record record  |   appended to under the owner's lock
              +---------------------------+
    owner     | closed half: record ...   |   `poll` swaps the halves once this one is used up
              +---------------------------+

A record is a small label and one chunk of a message. A message that came in one chunk is lent to
its reader where it lies, so that a sum needs no copy of it. The lock is a semaphore that writer and
reader share, which also orders their memory on ARM. An idle rank blocks on a second semaphore,
its bell, and never with a timeout, which macOS lacks. The memory is an anonymous mapping made
before the fork: it has no name, so it cannot outlive the ranks.
"""

import mmap
import multiprocessing
import os
import pickle
import struct
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import TypeAlias

import numpy as np

from ref3d.comm.transport import SENT, Request, Tag, Transport, Wait

HALF_BYTES = 3 * 1024 * 1024
LEAST_CHUNK = 1024 * 1024  # a message up to this size waits for room, rather than be split
LONGEST_HEAD = 64 * 1024
STATUS_BYTES = 64 * 1024

# A rank looks for news this long before it sleeps, and lets others run between its looks. A core
# that has gone idle is slow to wake, so a rank that has one to itself keeps it for longer.
SPIN_SECONDS = {"own core": 0.02, "shared core": 0.001}

# A label: the sender, the tag (two numbers), the bytes in this chunk, and those still to come.
LABEL = struct.Struct("5q24x")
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

    def append(self, sender: int, tag: Tag, head: bytes, data: bytes | memoryview) -> int | None:
        """Write `head`, and as much of `data` as fits. Return what is left; None if it is full."""
        control, count, left = self.control, len(data), 0
        self.lock.acquire()
        try:
            start = (label := control[FILL]) + ALIGN + len(head)
            if start + count > HALF_BYTES:
                if start + LEAST_CHUNK > HALF_BYTES:
                    control[CROWDED] = self.turned_away[sender] = 1
                    return None
                left, count = start + count - HALF_BYTES, HALF_BYTES - start
                data = memoryview(data)[:count]
            half, end = self.halves[control[OPEN_HALF]], start + count
            half[label:start] = LABEL.pack(sender, *tag, end - label - ALIGN, left) + head
            half[start:end] = data
            control[FILL] = (end + ALIGN - 1) & -ALIGN
            return left
        finally:
            self.ring()
            self.lock.release()

    def ring(self) -> None:
        """Tell the owner that there is work. The caller holds the lock."""
        self.control[NEWS] = 1
        if self.control[NAP]:
            self.control[NAP] = 0
            self.bell.release()

    def collect(self, swap: bool) -> tuple[memoryview, list[int]]:
        """Return the open half's records. With `swap`, close it, and return who waits for room."""
        control, waiting = self.control, []
        self.lock.acquire()
        try:
            records = self.halves[control[OPEN_HALF]][: control[FILL]]
            if swap:
                if control[CROWDED]:
                    waiting = [sender for sender, flag in enumerate(self.turned_away) if flag]
                    self.turned_away[:] = bytes(len(self.turned_away))
                control[OPEN_HALF] ^= 1
                control[FILL] = control[CROWDED] = 0
            control[NEWS] = control[CROWDED]
        finally:
            self.lock.release()
        return records, waiting


def sleepers(inboxes: list[Inbox]) -> dict[int, list[Wait]]:
    """The ranks that were all asleep at one instant, and what they waited for.

    This takes no lock, since a killed rank may hold one. A rank counts only if it is in the same
    nap before and after everyone's status is read.
    """
    naps = [inbox.control[NAP] for inbox in inboxes]
    statuses = {rank: bytes(inbox.status) for rank, inbox in enumerate(inboxes) if naps[rank]}
    still = [rank for rank in statuses if inboxes[rank].control[NAP] == naps[rank]]
    return {rank: waits for rank in still if (waits := pickle.loads(statuses[rank]))}


class _Arrival(Request):
    __slots__ = ("filled",)  # bytes so far

    def __init__(self, peer: int) -> None:
        self.peer, self.data, self.done, self.filled = peer, None, False, 0


_Queues: TypeAlias = dict[tuple[int, Tag], list[_Arrival]]  # by sender and tag


class ShmTransport(Transport):
    def __init__(self, inboxes: list[Inbox], rank: int, has_core: bool) -> None:
        self.rank, self.size = rank, len(inboxes)
        self._inboxes, self._inbox = inboxes, inboxes[rank]
        self._spin = SPIN_SECONDS["own core" if has_core else "shared core"]
        self._naps = 0
        self._unsent: dict[int, deque[tuple[Tag, Request]]] = {}
        self._expected: _Queues = {}  # requests that wait for a message
        self._early: _Queues = {}  # messages that wait for a request
        self._incomplete: dict[int, _Arrival] = {}  # by sender, whose chunks come in order
        self._read = 0  # bytes of the open half
        self._lent_open: list[tuple[Request, memoryview]] = []
        self._lent_closed: list[tuple[Request, memoryview]] = []

    def send(self, dst: int, tag: Tag, data: bytes | memoryview, head: bytes = b"") -> Request:
        if len(head) > LONGEST_HEAD:
            head, data = b"", head + data
        if dst not in self._unsent:
            if (left := self._inboxes[dst].append(self.rank, tag, head, data)) == 0:
                return SENT
            if left:
                head, data = b"", memoryview(data)[-left:]
        self._unsent.setdefault(dst, deque()).append((tag, request := Request(dst, (head, data))))
        self._push(dst)
        return request

    def _push(self, dst: int) -> None:
        """Write what waits for `dst`, until we are turned away. It will ring once it has room."""
        queue = self._unsent[dst]
        while queue:
            tag, request = queue[0]
            if (left := self._inboxes[dst].append(self.rank, tag, *request.data)) is None:
                return
            if left:
                request.data = b"", memoryview(request.data[1])[-left:]
            else:
                request.data, request.done = None, True
                queue.popleft()
        del self._unsent[dst]

    def recv(self, src: int, tag: Tag, into: memoryview | None = None) -> Request:
        request = self._meet(self._early, self._expected, (src, tag))
        if into is not None:
            if request.data is not None:  # some or all of it has come
                into[: request.filled] = request.data[: request.filled]
            request.data = into
        return request

    @staticmethod
    def _meet(waiting: _Queues, otherwise: _Queues, key: tuple[int, Tag]) -> _Arrival:
        """The first arrival that is waiting under this key; or else a new one, to wait itself."""
        if key in waiting:
            first, *rest = waiting.pop(key)
            if rest:
                waiting[key] = rest
            return first
        otherwise[key] = [*otherwise.get(key, ()), new := _Arrival(key[0])]
        return new

    def poll(self) -> None:
        if not self._inbox.control[NEWS]:
            return
        lent = self._lent_closed
        while lent and lent[-1][0].data is not lent[-1][1]:
            lent.pop()
        if lent and self._inbox.control[CROWDED]:  # their half is needed, so copy them out of it
            for request, view in lent:
                request.data = memoryview(bytes(view)) if request.data is view else request.data
            lent.clear()
        records, waiting = self._inbox.collect(swap=not lent)
        for sender in waiting:
            with self._inboxes[sender].lock:
                self._inboxes[sender].ring()
        for dst in list(self._unsent) if self._unsent else ():
            self._push(dst)
        offset, end = self._read, len(records)
        while offset < end:
            src, context, number, count, left = LABEL.unpack_from(records, offset)
            offset += ALIGN
            self._arrive(src, (context, number), records[offset : offset + count], count, left)
            offset = (offset + count + ALIGN - 1) & -ALIGN
        if lent:
            self._read = end
        else:
            self._read, self._lent_closed, self._lent_open = 0, self._lent_open, lent

    def _arrive(self, src: int, tag: Tag, chunk: memoryview, count: int, left: int) -> None:
        if src in self._incomplete:
            request = self._incomplete.pop(src)
        else:
            request = self._meet(self._expected, self._early, (src, tag))
        if request.data is None and not left:
            request.data = chunk
            if count:
                self._lent_open.append((request, chunk))
        else:
            if request.data is None:
                request.data = np.empty(count + left, np.uint8).data
            request.data[request.filled : request.filled + count] = chunk
        request.filled += count
        request.done = not left
        if left:
            self._incomplete[src] = request

    def sleep(self, waits: Callable[[], list[Wait]]) -> None:
        inbox, control = self._inbox, self._inbox.control
        give_up = perf_counter() + self._spin
        while not control[NEWS]:
            os.sched_yield()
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
