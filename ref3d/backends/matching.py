"""Which message is for which `recv`, for transports whose messages arrive whole.

Either may come first, so there are two queues, as in every MPI library. A message looks in the
queue of posted receives, and otherwise joins the unexpected messages. A receive does the reverse.
"""

from collections import defaultdict, deque
from typing import Any, TypeAlias

from ref3d.comm.transport import Request, Tag

Key: TypeAlias = tuple[int, Tag]  # the sender, and the tag


class Matcher:
    def __init__(self) -> None:
        self._posted: dict[Key, deque[Request]] = defaultdict(deque)
        self._unexpected: dict[Key, deque[bytes]] = defaultdict(deque)

    def arrive(self, src: int, tag: Tag, data: bytes | memoryview) -> bool:
        """Take a copy of a message. Return whether a request was waiting for it."""
        key = src, tag
        if key in self._posted:
            _fill(_pop_oldest(self._posted, key), data)
            return True
        self._unexpected[key].append(bytes(data))
        return False

    def expect(self, src: int, tag: Tag, into: memoryview | None) -> Request:
        """Post a receive. It is done at once if its message has already come."""
        key = src, tag
        request = Request(src, into)
        if key in self._unexpected:
            _fill(request, _pop_oldest(self._unexpected, key))
        else:
            self._posted[key].append(request)
        return request


def _pop_oldest(queues: dict[Key, deque[Any]], key: Key) -> Any:
    oldest = queues[key].popleft()
    if not queues[key]:
        del queues[key]  # every call has a new tag, so empty queues would pile up
    return oldest


def _fill(request: Request, data: bytes | memoryview) -> None:
    if request.data is None:
        request.data = bytes(data)
    else:
        request.data[:] = data
    request.done = True
