"""One rank's inbox: shared memory that every rank writes to, and only its owner reads.

It is double-buffered, so that the owner can use a message where it lies while new ones arrive:

              +---------------------------+
    senders   | open half: record record  |   appended to under the owner's lock
              +---------------------------+
    owner     | closed half: record ...   |   the halves swap once this one is used up
              +---------------------------+

A record is a label and one chunk of a message. The lock is a semaphore that writer and reader
share, which also orders their memory on ARM. An idle rank blocks on a second semaphore, its bell,
and never with a timeout, which macOS lacks. The memory is an anonymous mapping made before the
fork: it has no name, so it cannot outlive the ranks.
"""

import mmap
import multiprocessing
import pickle
import struct

from ref3d.comm.transport import Tag, Wait

HALF_BYTES = 3 * 1024 * 1024
LEAST_CHUNK = 1024 * 1024  # a message up to this size waits for room, rather than be split
STATUS_BYTES = 64 * 1024

# A record starts on a cache line, and its label fills that line, so its chunk is aligned too.
LINE_BYTES = 64
# A label: the sender, the tag (two numbers), the bytes in this chunk, and those still to come.
LABEL = struct.Struct("5q24x")

# The control words, by their index.
NEWS = 0  # whether the owner has something to do
OPEN_HALF = 1  # 0 or 1
FILL = 2  # the bytes of the open half that are taken
CROWDED = 3  # whether a sender has found no room
NAP = 4  # the number of the owner's current sleep, or 0 while it is awake


def next_line(offset: int) -> int:
    """`offset`, rounded up to the start of a cache line."""
    return (offset + LINE_BYTES - 1) // LINE_BYTES * LINE_BYTES


class Inbox:
    def __init__(self, ranks: int) -> None:
        context = multiprocessing.get_context("fork")
        self._lock = context.Lock()
        self._bell = context.Semaphore(0)
        self._naps = 0

        memory = memoryview(mmap.mmap(-1, 2 * HALF_BYTES + STATUS_BYTES + LINE_BYTES + ranks))
        self._halves = memory[:HALF_BYTES], memory[HALF_BYTES : 2 * HALF_BYTES]
        rest = memory[2 * HALF_BYTES :]
        self.status = rest[:STATUS_BYTES]  # what the owner is waiting for, pickled
        self.control = rest[STATUS_BYTES : STATUS_BYTES + LINE_BYTES].cast("q")
        self._turned_away = rest[STATUS_BYTES + LINE_BYTES :]  # a flag for each sender

    # For senders

    def append(self, sender: int, tag: Tag, head: bytes, data: bytes | memoryview) -> int | None:
        """Write `head`, and as much of `data` as fits. Return the bytes left over.

        If the inbox is full, write nothing and return None. The owner will wake the sender.
        """
        control = self.control
        self._lock.acquire()  # `with` would add two Python calls to every message
        try:
            record_start = control[FILL]
            data_start = record_start + LINE_BYTES + len(head)
            room = HALF_BYTES - data_start
            left_over = 0
            if len(data) > room:
                if room < LEAST_CHUNK:
                    control[CROWDED] = 1
                    self._turned_away[sender] = 1
                    return None
                left_over = len(data) - room
                data = memoryview(data)[:room]

            half = self._halves[control[OPEN_HALF]]
            end = data_start + len(data)
            label = LABEL.pack(sender, *tag, len(head) + len(data), left_over)
            half[record_start:data_start] = label + head
            half[data_start:end] = data
            control[FILL] = next_line(end)
            return left_over
        finally:
            self._ring()  # also when full, since only the owner can make room
            self._lock.release()

    def wake(self) -> None:
        """Tell the owner that there is work, though no new message."""
        with self._lock:
            self._ring()

    def _ring(self) -> None:
        self.control[NEWS] = 1
        if self.control[NAP]:
            self.control[NAP] = 0  # from this instant the owner counts as awake
            self._bell.release()

    # For the owner

    def collect(self, swap: bool) -> tuple[memoryview, list[int]]:
        """Return the open half's records. With `swap`, close it, and return who waits for room."""
        control = self.control
        waiting = []
        self._lock.acquire()
        try:
            records = self._halves[control[OPEN_HALF]][: control[FILL]]
            if swap:
                if control[CROWDED]:
                    waiting = [sender for sender, flag in enumerate(self._turned_away) if flag]
                    self._turned_away[:] = bytes(len(self._turned_away))
                    control[CROWDED] = 0
                control[OPEN_HALF] = 1 - control[OPEN_HALF]
                control[FILL] = 0
            control[NEWS] = control[CROWDED]  # a sender that still has no room is work to do
        finally:
            self._lock.release()
        return records, waiting

    def sleep(self, waits: list[Wait]) -> None:
        """Block until there is news. Meanwhile the host can read `waits`, to find a deadlock."""
        status = pickle.dumps(waits)
        if len(status) > STATUS_BYTES:
            status = pickle.dumps([])  # the rank then counts as running, which accuses nobody
        self._naps += 1
        with self._lock:
            # Senders ring under this lock, so either we see their news or they see our nap.
            if self.control[NEWS]:
                return
            self.status[: len(status)] = status
            self.control[NAP] = self._naps
        self._bell.acquire()


def sleepers(inboxes: list[Inbox]) -> dict[int, list[Wait]]:
    """The ranks that were all asleep at one instant, and what they waited for.

    This takes no lock, since a killed rank may hold one. A rank counts only if it is in the same
    nap before and after everyone's status is read.
    """
    naps = [inbox.control[NAP] for inbox in inboxes]
    statuses = {rank: bytes(inbox.status) for rank, inbox in enumerate(inboxes) if naps[rank]}
    undisturbed = [rank for rank in statuses if inboxes[rank].control[NAP] == naps[rank]]
    asleep = {rank: pickle.loads(statuses[rank]) for rank in undisturbed}
    return {rank: waits for rank, waits in asleep.items() if waits}
