"""How a large group checks a call: through one of its ranks, the hub.

If every rank sends its header to every other, that is n (n - 1) messages: 240 on 16 ranks, but
16,256 on 128. Through a hub it is 2 (n - 1), for the price of a second hop:

    rank 1 -- header -->                    -- verdict --> rank 1
    rank 2 -- header -->   rank 0 compares  -- verdict --> rank 2
    rank 3 -- header -->                    -- verdict --> rank 3

A rank may enclose a small parcel. If the calls match, the hub sorts all parcels by whom their
bytes are for, and encloses each rank's with the verdict. relayed.py makes use of that.
"""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ref3d.comm.calls import Particulars, decode
from ref3d.comm.mismatch import check_match
from ref3d.comm.transport import Tag, Task, Transport
from ref3d.errors import MismatchError

# A hub saves work, but does its own part serially. So it pays once ranks far outnumber cores, and
# a group of up to this size may well have a core for each.
MOST_RANKS_WITHOUT_HUB = 16

# None if all headers are the same, which is the usual case, and leaves nothing to tell.
Verdict: TypeAlias = Particulars | MismatchError | None

# From the parcel that each rank has sent, to the bytes that each rank gets.
Sort: TypeAlias = Callable[[Sequence[Any]], Sequence[bytes]]


def meet(
    transport: Transport,
    members: Sequence[int],
    tag: Tag,
    header: bytes,
    parcel: Any,
    sort: Sort | None,
) -> Task[tuple[Particulars | None, bytes]]:
    """Have the hub check our header. Return its verdict, and what it delivers to this rank."""
    hub = members[0]
    letter = header, parcel
    if transport.rank == hub:
        verdict, delivery = yield from _serve(transport, members, tag, letter, sort)
    else:
        sending = transport.send(hub, tag, pickle.dumps(letter))
        answer = transport.recv(hub, tag)
        yield [sending, answer]
        pickled_verdict, delivery = pickle.loads(answer.take())
        verdict = pickle.loads(pickled_verdict)

    if isinstance(verdict, MismatchError):
        raise verdict
    return verdict, delivery


def _serve(
    transport: Transport,
    members: Sequence[int],
    tag: Tag,
    own_letter: tuple[bytes, Any],
    sort: Sort | None,
) -> Task[tuple[Verdict, bytes]]:
    """The hub's side: hear from all, answer all, and return the answer for itself."""
    others = members[1:]
    arriving = [transport.recv(peer, tag) for peer in others]
    yield arriving
    letters = [own_letter, *(pickle.loads(request.take()) for request in arriving)]
    headers, parcels = zip(*letters)

    verdict = _judge(members, headers)
    if sort and not isinstance(verdict, MismatchError):
        deliveries = sort(parcels)
    else:
        deliveries = [b""] * len(members)

    pickled_verdict = pickle.dumps(verdict)  # once, since it may have an entry for every rank
    yield [
        transport.send(peer, tag, pickle.dumps((pickled_verdict, delivery)))
        for peer, delivery in zip(others, deliveries[1:])
    ]
    return verdict, deliveries[0]


def _judge(members: Sequence[int], headers: Sequence[bytes]) -> Verdict:
    if len(set(headers)) == 1:
        return None
    calls = [decode(header) for header in headers]
    try:
        check_match(dict(zip(members, calls)))
    except MismatchError as error:
        return error  # the hub raises it only when it has told the others, who would wait for ever
    return Particulars.of(calls)
