"""One call's messages: first the headers, then the payloads."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from ref3d.arrays import Array
from ref3d.comm.calls import Call, decode, describe_mismatch, encode
from ref3d.comm.endpoint import Endpoint
from ref3d.comm.transport import Request, T, Tag, Task
from ref3d.errors import MismatchError


class Link:
    """The ranks of one call, numbered from 0, and the tag that keeps its messages apart."""

    def __init__(
        self, endpoint: Endpoint, members: tuple[int, ...], rank: int, tag: Tag, call: Call
    ) -> None:
        self.endpoint, self.members, self.tag, self.call = endpoint, members, tag, call
        self.rank, self.size = rank, len(members)
        # From the next rank on, so that not all write to rank 0 first.
        self.others = [*range(rank + 1, self.size), *range(rank)]
        self._headers: list[Request] | None = None  # on their way: the others', then ours
        self._calls: list[Call] = []
        self.sent: Counter[int] | None = None  # by world rank, while tracing

    def among(self, ranks: list[int]) -> "Link":
        """The same call, once agreed, seen by some of its ranks, this one included."""
        members = tuple(self.members[rank] for rank in ranks)
        link = Link(self.endpoint, members, ranks.index(self.rank), self.tag, self.call)
        link._calls, link.sent = [self._calls[rank] for rank in ranks], self.sent
        return link

    def announce(self) -> None:
        """Start to swap headers. The next `exchange` checks them, once its own sends are off."""
        transport, header = self.endpoint.transport, encode(self.call)
        peers = [self.members[peer] for peer in self.others]
        self._headers = [transport.recv(peer, self.tag) for peer in peers]
        self._headers += [transport.send(peer, self.tag, header) for peer in peers]

    def agree(self) -> Task[list[Call]]:
        """Check that every rank has made a matching call, and return the calls in rank order."""
        if self._calls:
            return self._calls
        if self._headers is None:
            self.announce()
        requests, self._headers = self._headers or [], None
        yield requests
        calls = self._calls = [self.call] * self.size
        for peer, request in zip(self.others, requests):
            calls[peer] = decode(request.data)
        terms = self.call.terms()
        if any(calls[peer].terms() != terms for peer in self.others):
            raise MismatchError(describe_mismatch(dict(zip(self.members, calls))))
        return calls

    def exchange(self, sends: Mapping[int, Array], recvs: Mapping[int, Array]) -> Task[None]:
        """Send arrays and fill contiguous buffers, all at once. Both ends know the sizes."""
        self.count({peer: array.nbytes for peer, array in sends.items() if peer != self.rank})
        if isinstance(next(iter((sends or recvs).values()), None), np.ndarray | None):
            return self.exchange_on_host(sends, recvs)
        return self.endpoint.device.exchange(self, sends, recvs)

    def count(self, sent: Mapping[int, int]) -> None:
        """Note the bytes for each rank, in the statistics and in any trace."""
        if total := sum(sent.values()):
            self.endpoint.stats.bytes_sent[self.call.name, self.call.group] += total
            if self.sent is not None:
                self.sent.update({self.members[peer]: n for peer, n in sent.items() if n})

    def traced(self, task: Task[T], x: Array, peer: int | None = None) -> Task[T]:
        """`task`, with its input `x` and its result recorded if the run is being traced."""
        if not (recorder := self.endpoint.recorder) or (self.size == 1 and peer is None):
            return task
        call, sent = self.call, Counter[int]()
        options = ", ".join(f"{name}={value}" for name, value in call.options)
        about: dict[str, Any] = {"about": call.group, "options": options, "members": self.members}
        if peer is not None:  # what a send and its receive have in common
            ends = self.members[self.rank], self.members[peer]
            about["pair"] = str(self.tag), *(ends if call.name == "send" else ends[::-1])
        given = None if x is None else recorder.array(x)
        event = recorder.add("message", call.name, lines=recorder.lines(), input=given, **about)
        self.sent = sent

        def recording() -> Task[T]:
            result = yield from task
            output = recorder.array(result) if hasattr(result, "nbytes") else None
            recorder.end(event, sent=dict(sent), output=output)
            return result

        return recording()

    def exchange_on_host(
        self, sends: Mapping[int, Array], recvs: Mapping[int, Array]
    ) -> Task[None]:
        transport = self.endpoint.transport
        requests = [
            transport.send(self.members[peer], self.tag, _bytes(array))
            for peer, array in sends.items()
            if array.nbytes
        ]
        if self._headers:
            yield from self.agree()
        for peer, buffer in recvs.items():
            if buffer.nbytes:
                requests.append(transport.recv(self.members[peer], self.tag, _bytes(buffer)))
        yield requests


def _bytes(array: np.ndarray) -> memoryview:
    # Through uint8, because bfloat16 and dates have no buffer format.
    return array.ravel().view(np.uint8).data
