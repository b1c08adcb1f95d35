"""A whole backend from two primitives: put a message in a rank's mailbox, and get one from ours.

With no shared memory for a watcher to read, ranks tell rank 0 when they have waited a while: for
whom, and how many messages they have sent to and had from each rank. Where two ranks' counts
agree, nothing is on its way between them, and the usual search for a deadlock holds.
"""

import pickle
import struct
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from ref3d.backends import output
from ref3d.backends.job import Job, pack_error, unpack_error
from ref3d.backends.matching import Matcher
from ref3d.backends.rank import RankRun
from ref3d.comm.deadlock import find_deadlock, timed_out
from ref3d.comm.transport import SENT, Request, Tag, Transport, Wait
from ref3d.errors import Ref3dError

REPORT_SECONDS = 0.3

LABEL = struct.Struct("4q")  # kind, sender, tag (two numbers)
DATA, STATUS, RESULT, FAILURE = range(4)


class Mailbox(Protocol):
    """What a backend gives each rank. One rank's messages to another arrive in order."""

    def put(self, dst: int, message: bytes) -> None:
        """Send to any rank, this one too, without waiting for it."""

    def get(self, seconds: float) -> bytes | bytearray | None:
        """The next message from any rank, or None if none comes in `seconds`, which may be 0."""


class Status(NamedTuple):
    waits: list[Wait] | None  # None once the rank has returned
    sent: list[int]
    received: list[int]


class _Stop(BaseException):
    """Unwinds a rank because the run has failed."""

    def __init__(self, error: Ref3dError, known: bool) -> None:
        self.error, self.known = error, known


class MailTransport(Transport):
    def __init__(self, mailbox: Mailbox, rank: int, job: Job) -> None:
        self.rank, self.size, self._mailbox, self._job = rank, job.world_size, mailbox, job
        self._matcher, self._began = Matcher(), time.monotonic()
        self._sent, self._received = [0] * self.size, [0] * self.size
        self._statuses: dict[int, Status] = {}
        self._results: dict[int, Any] = {}

    def send(self, dst: int, tag: Tag, data: bytes | memoryview, head: bytes = b"") -> Request:
        self._sent[dst] += 1
        self._mailbox.put(dst, LABEL.pack(DATA, self.rank, *tag) + head + data)
        return SENT

    def recv(self, src: int, tag: Tag, into: memoryview | None = None) -> Request:
        return self._matcher.expect(src, tag, into)

    def poll(self) -> None:
        while self._take(0) is not None:
            pass

    def sleep(self, waits: Callable[[], list[Wait]]) -> None:
        self._idle(waits, lambda kind: kind == DATA)

    def _idle(self, waits: Callable[[], list[Wait] | None], wakes: Callable[[int], bool]) -> None:
        reported = None
        while (kind := self._take(REPORT_SECONDS)) is None or not wakes(kind):
            if kind is None and reported != self._received:
                reported = list(self._received)
                self.report(waits())
            if self.rank == 0:
                self._judge()

    def report(self, waits: list[Wait] | None) -> None:
        """Tell rank 0 what this rank waits for, or with None that its function has returned."""
        self._put(0, STATUS, pickle.dumps(Status(waits, self._sent, self._received)))

    def listen(self, seconds: float) -> None:
        """Pause, but still hear of a failure, and on rank 0 still look for a deadlock."""
        self._take(seconds)
        if self.rank == 0:
            self._judge()

    def _judge(self) -> None:
        statuses, job = self._statuses, self._job

        def unanswered(rank: int, wait: Wait) -> Wait:
            """Leave out the peers whose counts say that something has been sent since."""
            got = statuses[rank].received
            peers = [p for p in wait.peers if p in statuses and statuses[p].sent[rank] == got[p]]
            return wait._replace(peers=tuple(peers))

        asleep = {rank: own.waits for rank, own in statuses.items() if own.waits is not None}
        returned = statuses.keys() - asleep.keys()
        certain = {rank: [unanswered(rank, w) for w in waits] for rank, waits in asleep.items()}
        error: Ref3dError | None = find_deadlock(certain, returned)
        if not error and job.timeout is not None and time.monotonic() - self._began > job.timeout:
            error = timed_out(job.timeout, self.size, asleep, self._results.keys())
        if error:
            raise _Stop(error, known=False)

    def _put(self, dst: int, kind: int, data: bytes) -> None:
        self._mailbox.put(dst, LABEL.pack(kind, self.rank, 0, 0) + data)

    def _take(self, seconds: float) -> int | None:
        """Deal with one message, and return its kind."""
        if (message := self._mailbox.get(seconds)) is None:
            return None
        (kind, src, *tag), data = LABEL.unpack_from(message), memoryview(message)[LABEL.size :]
        if kind == DATA:
            self._received[src] += 1
            self._matcher.arrive(src, (tag[0], tag[1]), data)
        elif kind == STATUS:
            self._statuses[src] = pickle.loads(data)
        elif kind == RESULT:
            self._results[src] = self._job.unpickle_result(src, data)
        else:
            raise _Stop(unpack_error(data), known=True)
        return kind

    def share_results(self, pickled: bytes) -> list[Any]:
        for dst in range(self.size):
            self._put(dst, RESULT, pickled)
        self._idle(lambda: None, lambda kind: len(self._results) == self.size)
        return [self._results[rank] for rank in range(self.size)]

    def share_failure(self, error: Ref3dError) -> None:
        for dst in range(self.size):
            if dst != self.rank:
                self._put(dst, FAILURE, pack_error(error))


def run_rank(job: Job, rank: int, mailbox: Mailbox, *, local_rank: int | None = None) -> list[Any]:
    """Run one rank of `job`. Every rank returns all the results, or raises the run's error.

    `local_rank`, the rank's number on its own machine, chooses its GPU.
    """
    with RankRun(job, rank, rank if local_rank is None else local_rank) as run:
        return run_and_report(run, mailbox)


def run_and_report(run: RankRun, mailbox: Mailbox) -> list[Any]:
    """`run_rank` up to the release of the device, for a backend that has more to do before it."""
    transport = MailTransport(mailbox, run.rank, run.job)
    try:
        with output.labelling(), output.as_rank(run.rank, output.show):
            result = run.call(transport)
        transport.report(waits=None)
        run.wait_for_device(pause=transport.listen)
        return transport.share_results(run.job.pickle_result(run.rank, result))
    except Ref3dError as raised:
        cause = raised.__cause__
        error, known = (cause.error, cause.known) if isinstance(cause, _Stop) else (raised, False)
    except _Stop as stop:
        error, known = stop.error, stop.known
    if not known:
        transport.share_failure(error)
    raise error
