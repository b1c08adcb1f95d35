"""The shared-memory transport: to send is to copy into the receiver's inbox (inbox.py).

    send   appends the message. What does not fit waits in a queue, and goes later, in chunks.
    poll   reads the new records in our own inbox, and pairs them with receives.
    recv   takes a message that has come, or leaves a request for `poll` to fill.

A receive that brings no buffer gets a view of the inbox itself, if its message came in one chunk.
So a sum reads its terms with no second copy. The price is bookkeeping: a half of the inbox cannot
be reopened while a view of it is still to be taken.
"""

import os
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import TypeAlias

import numpy as np

from ref3d.backends.shm.inbox import CROWDED, LABEL, LINE_BYTES, NEWS, Inbox, next_line
from ref3d.comm.transport import SENT, Request, Tag, Transport, Wait

LONGEST_HEAD = 64 * 1024

# A rank looks for news this long before it sleeps, and lets others run between its looks. A core
# that has gone idle is slow to wake, so a rank that has one to itself keeps it for longer.
SPIN_SECONDS = {"own core": 0.02, "shared core": 0.001}


class _Arrival(Request):
    """A message on its way in. The receive or the first chunk makes it, whichever comes first."""

    __slots__ = ("filled",)

    def __init__(self, peer: int) -> None:
        self.peer = peer
        self.data = None
        self.done = False
        self.filled = 0  # bytes so far


_Key: TypeAlias = tuple[int, Tag]  # the sender, and the tag
_Queues: TypeAlias = dict[_Key, list[_Arrival]]
# Requests that were given a view of the inbox. One still needs it while it is the request's data.
_Views: TypeAlias = list[tuple[Request, memoryview]]


class ShmTransport(Transport):
    def __init__(self, inboxes: list[Inbox], rank: int, has_core: bool) -> None:
        self.rank = rank
        self.size = len(inboxes)
        self._inboxes = inboxes
        self._inbox = inboxes[rank]
        self._spin_seconds = SPIN_SECONDS["own core" if has_core else "shared core"]

        self._unsent: dict[int, deque[tuple[Tag, Request]]] = {}  # by receiver
        self._posted: _Queues = {}  # receives that wait for a message
        self._unexpected: _Queues = {}  # messages that wait for a receive
        self._incomplete: dict[int, _Arrival] = {}  # by sender, whose chunks come in order

        self._bytes_read = 0  # of the open half
        self._views_of_open: _Views = []
        self._views_of_closed: _Views = []

    # Sending

    def send(self, dst: int, tag: Tag, data: bytes | memoryview, head: bytes = b"") -> Request:
        if len(head) > LONGEST_HEAD:  # a head is never split, so a long one goes as data
            data = head + data
            head = b""
        if dst not in self._unsent:  # or else this message would overtake those that wait
            left_over = self._inboxes[dst].append(self.rank, tag, head, data)
            if left_over == 0:
                return SENT
            if left_over is not None:
                head = b""
                data = memoryview(data)[-left_over:]
        request = Request(dst, (head, data))
        self._unsent.setdefault(dst, deque()).append((tag, request))
        self._send_queued(dst)
        return request

    def _send_queued(self, dst: int) -> None:
        """Write what waits for `dst`, until its inbox is full. It will wake us once it has room."""
        queue = self._unsent[dst]
        while queue:
            tag, request = queue[0]
            head, data = request.data
            left_over = self._inboxes[dst].append(self.rank, tag, head, data)
            if left_over is None:
                return
            if left_over:
                request.data = b"", memoryview(data)[-left_over:]
            else:
                request.data = None
                request.done = True
                queue.popleft()
        del self._unsent[dst]

    # Receiving

    def recv(self, src: int, tag: Tag, into: memoryview | None = None) -> Request:
        request = _match((src, tag), look_in=self._unexpected, else_join=self._posted)
        if into is not None:
            if request.data is not None:  # some or all of it has come
                into[: request.filled] = request.data[: request.filled]
            request.data = into
        return request

    def poll(self) -> None:
        if not self._inbox.control[NEWS]:
            return
        swap = self._free_closed_half()
        records, waiting_for_room = self._inbox.collect(swap)
        for sender in waiting_for_room:
            self._inboxes[sender].wake()
        if self._unsent:  # the news may be that a receiver has made room for us
            for dst in list(self._unsent):
                self._send_queued(dst)

        offset = self._bytes_read
        while offset < len(records):
            src, context, number, length, to_come = LABEL.unpack_from(records, offset)
            start = offset + LINE_BYTES
            self._arrive(src, (context, number), records[start : start + length], to_come)
            offset = next_line(start + length)

        if swap:  # what we have just read is the closed half now
            self._bytes_read = 0
            self._views_of_closed = self._views_of_open
            self._views_of_open = []
        else:
            self._bytes_read = len(records)

    def _free_closed_half(self) -> bool:
        """Return whether senders may overwrite the closed half. If they need it, make that so."""
        views = self._views_of_closed
        while views:
            request, view = views[-1]
            if request.data is view:
                break
            views.pop()
        if views and self._inbox.control[CROWDED]:
            for request, view in views:
                if request.data is view:
                    request.data = memoryview(bytes(view))
            views.clear()
        return not views

    def _arrive(self, src: int, tag: Tag, chunk: memoryview, to_come: int) -> None:
        if src in self._incomplete:
            request = self._incomplete.pop(src)
        else:
            request = _match((src, tag), look_in=self._posted, else_join=self._unexpected)

        length = len(chunk)
        if request.data is None and not to_come:  # no buffer, and the whole message is here
            request.data = chunk
            if length:
                self._views_of_open.append((request, chunk))
        else:
            if request.data is None:
                request.data = np.empty(length + to_come, np.uint8).data
            request.data[request.filled : request.filled + length] = chunk
        request.filled += length

        if to_come:
            self._incomplete[src] = request
        else:
            request.done = True

    def sleep(self, waits: Callable[[], list[Wait]]) -> None:
        control = self._inbox.control
        stop_spinning = perf_counter() + self._spin_seconds
        while not control[NEWS]:
            os.sched_yield()
            if perf_counter() >= stop_spinning:
                self._inbox.sleep(waits())
                return


def _match(key: _Key, look_in: _Queues, else_join: _Queues) -> _Arrival:
    """The oldest arrival that waits for this partner; or else a new one, which waits in turn."""
    if key in look_in:
        queue = look_in[key]
        oldest = queue.pop(0)
        if not queue:
            del look_in[key]  # every call has a new tag, so empty queues would pile up
        return oldest
    src, _ = key
    arrival = _Arrival(src)
    else_join.setdefault(key, []).append(arrival)
    return arrival
