"""A `Mailbox` (mail.py) over MPI's non-blocking sends and its probe."""

import time
from typing import Any

# Open MPI counts a message's bytes in a C int, which ends below 2 GiB. So a longer message goes
# as its length and then its pieces, and MPI's tag tells the three apart.
PIECE_BYTES = 2**30
WHOLE, LENGTH, PIECE = range(3)

SPIN_SECONDS = 0.001
LONGEST_SLEEP_SECONDS = 0.005


class MpiMailbox:
    """With `spin`, for a rank that has a core to itself, a short wait does not sleep."""

    def __init__(self, MPI: Any, spin: bool) -> None:
        self._comm = MPI.COMM_WORLD.Dup()  # so that a program's own MPI calls never meet ours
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
        found = self._probe(seconds)
        if found is None:
            return None
        message = bytearray(self._status.Get_count())
        found.Recv(message)
        if self._status.Get_tag() == LENGTH:
            message = bytearray(int.from_bytes(message))
            for piece in _pieces(message):  # one sender's messages arrive in order
                self._comm.Recv(piece, self._status.Get_source(), PIECE)
        return message

    def _probe(self, seconds: float) -> Any:
        """Look for a message for this long. A blocking MPI call would use a whole core."""
        began = time.monotonic()
        while (found := self._comm.Improbe(status=self._status)) is None:
            self._sending = [request for request in self._sending if not request.Test()]
            waited = time.monotonic() - began
            if waited >= seconds:
                return None
            if waited > SPIN_SECONDS or not self._spin:
                # Sleeping for a fraction of the wait so far makes it longer by at most that much.
                time.sleep(min(waited / 8, LONGEST_SLEEP_SECONDS))
        return found

    def close(self, patience: float) -> bool:
        """Wait for all ranks to come here, dropping their mail. Return whether they did.

        A rank enters the barrier once all its messages are received. So when the barrier ends,
        no message is on its way anywhere.
        """
        deadline = time.monotonic() + patience
        barrier = None
        while not (barrier and barrier.Test()):
            self.get(0.002)
            if barrier is None and not self._sending:
                barrier = self._comm.Ibarrier()
            if time.monotonic() > deadline:
                return False
        self._comm.Free()
        return True


def _pieces(message: bytes | bytearray) -> list[memoryview]:
    view = memoryview(message)
    return [view[start : start + PIECE_BYTES] for start in range(0, len(view), PIECE_BYTES)]
