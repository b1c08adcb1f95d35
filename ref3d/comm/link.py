"""One call's messages: first the headers, then the payloads."""

from collections.abc import Mapping

import numpy as np

from ref3d.arrays import Array
from ref3d.comm.calls import Call, decode, describe_mismatch, encode
from ref3d.comm.endpoint import Endpoint
from ref3d.comm.transport import Tag, Task
from ref3d.errors import MismatchError


class Link:
    """The ranks of one call, numbered from 0, and the tag that keeps its messages apart."""

    def __init__(
        self, endpoint: Endpoint, members: tuple[int, ...], rank: int, tag: Tag, call: Call
    ) -> None:
        self.endpoint, self.members, self.tag, self.call = endpoint, members, tag, call
        self.rank, self.size = rank, len(members)

    @property
    def others(self) -> list[int]:
        """The other ranks, starting from the next, so that not all write to rank 0 first."""
        return [(self.rank + hop) % self.size for hop in range(1, self.size)]

    def among(self, ranks: list[int]) -> "Link":
        """The same call, seen by some of its ranks, this one included."""
        members = tuple(self.members[rank] for rank in ranks)
        return Link(self.endpoint, members, ranks.index(self.rank), self.tag, self.call)

    def agree(self) -> Task[list[Call]]:
        """Swap headers with every rank, check that they match, and return them in rank order."""
        transport, header = self.endpoint.transport, encode(self.call)
        sent = [transport.send(self.members[peer], self.tag, header) for peer in self.others]
        heard = {peer: transport.recv(self.members[peer], self.tag) for peer in self.others}
        yield [*sent, *heard.values()]
        calls = [self.call] * self.size
        for peer, request in heard.items():
            if request.data != header:
                calls[peer] = decode(request.data)
        if any(call is not self.call and call.terms() != self.call.terms() for call in calls):
            raise MismatchError(describe_mismatch(dict(zip(self.members, calls))))
        return calls

    def exchange(self, sends: Mapping[int, Array], recvs: Mapping[int, Array]) -> Task[None]:
        """Send arrays and fill contiguous buffers, all at once. Both ends know the sizes."""
        transport, requests, sent = self.endpoint.transport, [], 0
        for peer, buffer in recvs.items():
            if buffer.nbytes:
                requests.append(transport.recv(self.members[peer], self.tag, _bytes(buffer)))
        for peer, array in sends.items():
            if array.nbytes:
                data = _bytes(np.ascontiguousarray(array))
                requests.append(transport.send(self.members[peer], self.tag, data))
                sent += array.nbytes * (peer != self.rank)
        if sent:
            self.endpoint.stats.bytes_sent[self.call.name, self.call.group] += sent
        yield requests


def _bytes(array: np.ndarray) -> memoryview:
    # Through uint8, because bfloat16 and dates have no buffer format.
    return array.reshape(-1).view(np.uint8).data
