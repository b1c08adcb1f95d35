"""What carries the ranks' calls: tagged messages of bytes between pairs of ranks.

A backend implements `Transport`, whose `send` and `recv` are like MPI's Isend and Irecv: they
return a `Request` at once, and the message moves later. Everything else is built on top, once for
all backends: collectives, sub-groups, handles, and the checks for mismatches and deadlocks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeAlias, TypeVar

Tag: TypeAlias = tuple[int, int]  # (a communicator's context, a call's number), each below 2**63


class Request:
    """One message on its way to or from `peer`. The transport sets `done`."""

    __slots__ = ("data", "done", "peer")

    def __init__(self, peer: int, data: Any = None, done: bool = False) -> None:
        self.peer = peer
        self.data = data
        self.done = done

    def take(self) -> bytes | memoryview:
        """What has been received. It may lie in the transport's memory: use it before any poll."""
        data = self.data
        self.data = None  # which tells the transport that it may reuse that memory
        return data


SENT = Request(-1, done=True)  # for a message that has left at once


class Wait(NamedTuple):
    """One call that cannot go on until it has heard from all of `peers`."""

    header: bytes
    peers: tuple[int, ...]
    tag: Tag  # by which to know the same call on another rank


T = TypeVar("T")

# A call in progress. It yields the requests that it needs, is resumed once they are all done,
# and returns the call's result.
Task: TypeAlias = Generator[list[Request], None, T]


class Transport(ABC):
    """One rank's connection to all ranks, itself included.

    Messages from one rank with one tag arrive in the order sent. Only `sleep` may block.
    """

    rank: int
    size: int

    @abstractmethod
    def send(self, dst: int, tag: Tag, data: bytes | memoryview, head: bytes = b"") -> Request:
        """Start to send `head` and `data` as one message. They stay untouched until the request is
        done, which needs no `recv` from `dst`, as long as both ranks keep calling `poll`."""

    @abstractmethod
    def recv(self, src: int, tag: Tag, into: memoryview | None = None) -> Request:
        """Start to receive into a buffer of the right size, or else for the request's `take`."""

    @abstractmethod
    def poll(self) -> None:
        """Move what can be moved without waiting, and mark finished requests as done."""

    @abstractmethod
    def sleep(self, waits: Callable[[], list[Wait]]) -> None:
        """Block until `poll` may have work. `waits()` says why, for deadlock detection."""

    def pause(self) -> None:  # noqa: B027
        """Let other ranks run. Only a backend whose ranks take turns needs this."""
