"""The direct collectives: every piece goes straight to the rank that needs it.

All-reduce is a reduce-scatter and then an all-gather. Rank r sums piece r, and only rank r does,
so every rank ends with the same bits:

    rank 0   a0 b0        a0+a1   .          a0+a1  b0+b1
    rank 1   a1 b1   ->     .   b0+b1   ->   a0+a1  b0+b1

Each function takes one array per rank of the link, and fills contiguous buffers.
"""

import functools
from collections.abc import Sequence

from ref3d.arrays import Array, is_half, namespace, widen
from ref3d.comm.link import Link
from ref3d.comm.transport import Task
from ref3d.sharding.placements import consecutive, even_sizes

REDUCTIONS = {"sum": "add", "avg": "add", "max": "maximum", "min": "minimum"}

# A long reduction goes in blocks, of which a rank receives this much in all. They then fit in its
# inbox, and are summed straight from there while they are still in the cache.
BLOCK_BYTES = 1024 * 1024


def reduce(terms: Sequence[Array], op: str, out: Array) -> None:
    """Combine `terms` in order, in at least 32 bits. `out` may be one of them."""
    combine = getattr(namespace(out), REDUCTIONS[op])
    if len(terms) == 1 or is_half(out.dtype):
        out[...] = functools.reduce(combine, map(widen, terms))
        return
    total = terms[0]
    for term in terms[1:-1]:
        total = combine(total, term, out=None if total is terms[0] else total)
    combine(total, terms[-1], out=out)


def all_to_all(link: Link, pieces: Sequence[Array], buffers: Sequence[Array]) -> Task[None]:
    """Send `pieces[r]` to rank r, and receive `buffers[r]` from it. Own entries are not used."""
    others = link.others
    yield from link.exchange({r: pieces[r] for r in others}, {r: buffers[r] for r in others})


def all_gather(link: Link, pieces: Sequence[Array]) -> Task[None]:
    """Every rank starts with its own piece filled in, and ends with all of them."""
    yield from all_to_all(link, [pieces[link.rank]] * link.size, pieces)


def reduce_scatter(link: Link, pieces: Sequence[Array], op: str, out: Array) -> Task[None]:
    """Rank r's `out` becomes the reduction of every rank's `pieces[r]`, taken in rank order."""
    pieces, out = [piece.ravel() for piece in pieces], out.ravel()
    for block in _blocks(link, max(pieces, key=len), 1):
        reduce((yield from link.borrow([piece[block] for piece in pieces])), op, out[block])


def all_reduce(link: Link, x: Array, op: str, out: Array) -> Task[None]:
    """Reduce the flat array `x` into `out`, which may be `x` itself."""
    if link.size <= 2:  # two ranks can swap whole arrays: as many bytes, in one round
        for block in _blocks(link, x, 1):
            reduce((yield from link.borrow([x[block]] * link.size)), op, out[block])
        return
    for block in _blocks(link, x, link.size):
        source, result = x[block], out[block]
        cuts = _cuts(len(source), link.size)
        results = [result[cut] for cut in cuts]
        reduce((yield from link.borrow([source[cut] for cut in cuts])), op, results[link.rank])
        yield from all_gather(link, results)


def _blocks(link: Link, x: Array, pieces: int) -> Sequence[slice]:
    """Cut the flat `x` into one or more blocks, each of this many pieces. A GPU takes it whole."""
    length = max(1, BLOCK_BYTES // x.itemsize // max(1, link.size - 1)) * pieces
    if len(x) <= length or link.call.on_device:
        return (slice(None),)
    return [slice(start, start + length) for start in range(0, len(x), length)]


@functools.lru_cache(maxsize=1024)
def _cuts(length: int, ranks: int) -> list[slice]:
    return consecutive(even_sizes(length, ranks))


# The bytes that one rank sends in each, for the planner. `own` is the size of its piece.


def all_gather_bytes(own: int, ranks: int) -> int:
    return own * (ranks - 1)


def reduce_scatter_bytes(whole: int, own: int) -> int:
    return whole - own


def all_reduce_bytes(count: int, itemsize: int, ranks: int, rank: int) -> int:
    own = even_sizes(count, ranks)[rank] * itemsize
    return reduce_scatter_bytes(count * itemsize, own) + all_gather_bytes(own, ranks)
