"""The textbook collectives, written over `exchange`: a send and a receive at once.

For S bytes on n ranks, an all-reduce sends 2 S (n - 1) / n per rank however it is done. What
differs is the number of rounds, and which wires carry the bytes (Thakur et al. 2005):

    direct         2 (1 if n = 2)    every pair of ranks                 direct.py
    ring           2 (n - 1)         neighbours only
    tree           2 log2 n          partners at distance n/2, n/4, ...
    hierarchical   rings in a node, rings across nodes                   few bytes leave a node

In each, one rank finishes each piece and the others copy it, so all ranks get the same bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ref3d.arrays import Array, namespace
from ref3d.comm import direct
from ref3d.comm.direct import reduce
from ref3d.comm.link import Link
from ref3d.comm.transport import Task
from ref3d.errors import UsageError, check_choice, whole_number
from ref3d.sharding.placements import consecutive, even_sizes

ALGORITHMS = ("direct", "ring", "tree", "hierarchical")


def ring_reduce_scatter(link: Link, pieces: Sequence[Array], op: str, out: Array) -> Task[None]:
    """Piece r starts at rank r + 1 and goes round to rank r. Each rank adds its own term."""
    yield from link.agree()
    n, me = link.size, link.rank
    running = pieces[(me - 1) % n]
    for hop in range(2, n + 1):
        own = pieces[(me - hop) % n]
        arriving = namespace(out).empty(own.shape, own.dtype)
        yield from link.exchange({(me + 1) % n: running}, {(me - 1) % n: arriving})
        reduce([arriving, own], op, arriving)
        running = arriving
    out[...] = running


def ring_all_gather(link: Link, pieces: Sequence[Array]) -> Task[None]:
    """Each rank passes on the piece that it has just received, starting with its own."""
    n, me = link.size, link.rank
    for hop in range(n - 1):
        leaving, arriving = pieces[(me - hop) % n], pieces[(me - hop - 1) % n]
        yield from link.exchange({(me + 1) % n: leaving}, {(me - 1) % n: arriving})


def ring_all_reduce(link: Link, x: Array, op: str) -> Task[None]:
    pieces = [x[piece] for piece in consecutive(even_sizes(x.size, link.size))]
    yield from ring_reduce_scatter(link, pieces, op, pieces[link.rank])
    yield from ring_all_gather(link, pieces)


def tree_all_reduce(link: Link, x: Array, op: str) -> Task[None]:
    """Recursive halving and doubling. Ranks beyond a power of two hand their array to a partner."""
    power, me = 1 << (link.size.bit_length() - 1), link.rank
    if me >= power:
        yield from link.exchange({me - power: x}, {})
        yield from link.exchange({}, {me - power: x})
        return
    if me + power < link.size:
        yield from _swap_and_reduce(link, me + power, x[:0], x, op)
    yield from _halve_and_double(link, x, op, power // 2)
    if me + power < link.size:
        yield from link.exchange({me + power: x}, {})


def _halve_and_double(link: Link, x: Array, op: str, distance: int) -> Task[None]:
    if distance:
        partner, halves = link.rank ^ distance, [x[: x.size // 2], x[x.size // 2 :]]
        mine, theirs = halves if link.rank < partner else halves[::-1]
        yield from _swap_and_reduce(link, partner, theirs, mine, op)
        yield from _halve_and_double(link, mine, op, distance // 2)
        yield from link.exchange({partner: mine}, {partner: theirs})


def _swap_and_reduce(link: Link, partner: int, give: Array, keep: Array, op: str) -> Task[None]:
    arriving = namespace(keep).empty(keep.shape, keep.dtype)
    yield from link.exchange({partner: give}, {partner: arriving})
    reduce([keep, arriving], op, keep)


def hierarchical_all_reduce(link: Link, x: Array, op: str, node_size: int) -> Task[None]:
    """Reduce-scatter in the node, all-reduce each piece across nodes, all-gather in the node.

    There are as many pieces as the smallest node has ranks, so that every node has an owner
    for each.
    """
    nodes: dict[int, list[int]] = {}
    for rank, world_rank in enumerate(link.members):
        nodes.setdefault(world_rank // node_size, []).append(rank)
    node = link.among(nodes[link.members[link.rank] // node_size])
    lanes = min(map(len, nodes.values()))
    sizes = even_sizes(x.size, lanes) + (0,) * (node.size - lanes)
    pieces = [x[piece] for piece in consecutive(sizes)]

    yield from ring_reduce_scatter(node, pieces, op, pieces[node.rank])
    if node.rank < lanes:
        lane = link.among([ranks[node.rank] for ranks in nodes.values()])
        yield from ring_all_reduce(lane, pieces[node.rank], op)
    yield from ring_all_gather(node, pieces)


@dataclass(frozen=True)
class Algorithm:
    """A choice among these. Only the ring has an all-gather and a reduce-scatter of its own."""

    name: str
    node_size: int | None = None
    native: bool = True  # whether "direct" may mean the device's own collectives

    def __post_init__(self) -> None:
        check_choice("algorithm", self.name, ALGORITHMS)
        if (self.name == "hierarchical") != (self.node_size is not None):
            raise UsageError("the hierarchical algorithm needs a node size, and no other takes one")
        if self.node_size is not None:
            whole_number("the node size", self.node_size, 1)

    def __repr__(self) -> str:
        return f"{self.name}/{self.node_size}" if self.node_size else self.name

    def all_reduce(self, link: Link, x: Array, op: str, out: Array) -> Task[None]:
        if self.name == "direct":
            return (yield from self._fastest(link).all_reduce(link, x, op, out))
        yield from link.agree()
        out[...] = x
        if self.node_size:
            yield from hierarchical_all_reduce(link, out, op, self.node_size)
        else:
            yield from (ring_all_reduce if self.name == "ring" else tree_all_reduce)(link, out, op)

    def reduce_scatter(self, link: Link, pieces: list[Array], op: str, out: Array) -> Task[None]:
        function = (
            ring_reduce_scatter if self.name == "ring" else self._fastest(link).reduce_scatter
        )
        return function(link, pieces, op, out)

    def all_gather(self, link: Link, pieces: list[Array]) -> Task[None]:
        return (ring_all_gather if self.name == "ring" else self._fastest(link).all_gather)(
            link, pieces
        )

    def _fastest(self, link: Link) -> Any:
        """The device's own collectives, if it has any and the arrays are there, or direct.py's."""
        device = link.endpoint.device
        usable = self.native and device.has_collectives and link.call.on_device and link.size > 1
        return device if usable else direct


DIRECT = Algorithm("direct")
IN_RANK_ORDER = Algorithm("direct", native=False)
