"""Sharding rules for slicing, reshaping and joining, which move a dim's cuts, and not its data.

x[2:7] of |0 1 2 3|4 5 6 7|  is  |2 3|4 5 6|, that is Shard(0, sizes=(2, 3))
"""

import bisect
import math
from functools import lru_cache

from ref3d.arrays import Shape
from ref3d.sharding.geometry import Sharding, normalised
from ref3d.sharding.placements import Partial, Placement, Replicate, Shard, consecutive, even_sizes
from ref3d.sharding.rules import Plan


def within(picked: range, piece: slice) -> range:
    """The indices of the rising range `picked` that fall in `piece`."""
    return picked[bisect.bisect_left(picked, piece.start) : bisect.bisect_left(picked, piece.stop)]


def _gathered(sharding: Sharding, dims: set[int]) -> Sharding:
    return sharding.with_placements(
        Replicate() if isinstance(p, Shard) and p.dim in dims else p for p in sharding.placements
    )


@lru_cache(maxsize=4096)
def plan_slice(sharding: Sharding, picked: tuple[range, ...]) -> Plan:
    """Each rank keeps what it holds of the picked indices. Only a reversed dim is gathered."""
    reversed_dims = {dim for dim, along in enumerate(picked) if along.step < 0 and len(along) > 1}
    source = _gathered(sharding, reversed_dims)
    placements: list[Placement] = []
    for axis, p in enumerate(source.placements):
        if isinstance(p, Shard):
            pieces = consecutive(source.pieces(axis))
            p = Shard(p.dim, [len(within(picked[p.dim], piece)) for piece in pieces], level=p.level)
        placements.append(p)
    return Plan((source,), normalised(tuple(map(len, picked)), source.axes, tuple(placements)))


@lru_cache(maxsize=4096)
def plan_reshape(sharding: Sharding, shape: Shape) -> Plan:
    """A sharded dim stays sharded if its cuts are also cuts of one new dim, else it is gathered.

    (6, 4) cut 3 | 3 becomes (24,) cut 12 | 12, or (2, 12) cut 1 | 1, but not (3, 8).
    """
    old = sharding.shape
    heirs: dict[int, int] = {}  # old dim -> new dim
    for dim in range(len(old)):
        splitters = sharding.splitters(dim)
        if not splitters or sharding.numel() == 0:
            continue
        chunks = [size * math.prod(old[dim + 1 :]) for size in sharding.pieces(splitters[-1])]
        candidates = [
            new
            for new in range(max(heirs.values(), default=-1) + 1, len(shape))
            if math.prod(shape[:new]) == math.prod(old[:dim])
            and (shape[new] == 1) == (old[dim] == 1)
            and all(chunk % math.prod(shape[new + 1 :]) == 0 for chunk in chunks)
        ]
        if candidates:  # several only among dims of length 1, where it keeps its place if it can
            heirs[dim] = dim if dim in candidates else candidates[0]

    source = _gathered(sharding, set(range(len(old))) - set(heirs))
    placements: list[Placement] = []
    for axis, p in enumerate(source.placements):
        if isinstance(p, Shard):
            # A piece keeps its number of elements, in rows of another length.
            old_row = math.prod(old[p.dim + 1 :])
            new_row = math.prod(shape[heirs[p.dim] + 1 :])
            sizes = [size * old_row // new_row for size in source.pieces(axis)]
            p = Shard(heirs[p.dim], sizes, level=p.level)
        placements.append(p)
    return Plan((source,), normalised(shape, source.axes, tuple(placements)))


@lru_cache(maxsize=4096)
def plan_concatenate(parts: tuple[Sharding, ...], dim: int) -> Plan:
    """Every dim stays sharded. Along `dim`, each part is cut where the result's cuts fall in it.

    |a0 a1|a2 a3| and |b0 b1|b2 b3| give |a0 a1 a2 a3|b0 b1 b2 b3|, so a and b are first cut
    as |a0 a1 a2 a3|| and ||b0 b1 b2 b3|. Only half of each has to be sent for that.
    """
    lengths = [part.shape[dim] for part in parts]
    result = _common_layout(parts, dim)
    ranks = len(result.pieces_along(dim))
    cut = [index for index, part in enumerate(parts) if part.splitters(dim) and lengths[index]]
    if len(cut) == 1 and parts[cut[0]].splitters(dim) == result.splitters(dim):
        # The others are whole on every rank. The ranks at the two ends take them, for nothing.
        [only] = cut
        sizes = widened(
            parts[only].pieces_along(dim), sum(lengths[:only]), sum(lengths[only + 1 :])
        )
    else:
        sizes = even_sizes(sum(lengths), ranks)
    result = result.with_pieces(dim, sizes)

    needed = []
    for span in consecutive(lengths):
        own = range(span.start, span.stop)
        needed.append(result.with_pieces(dim, [len(within(own, p)) for p in consecutive(sizes)]))
    return Plan(tuple(needed), result)


def widened(sizes: tuple[int, ...], before: int, after: int) -> tuple[int, ...]:
    """The pieces of a dim that has grown at both ends, with its cuts left where they were."""
    grown = list(sizes)
    grown[0] += before
    grown[-1] += after
    return tuple(grown)


def _common_layout(parts: tuple[Sharding, ...], dim: int) -> Sharding:
    """On each axis, the largest part that is cut decides. A sum stays pending only if all do."""
    largest_first = sorted(parts, key=Sharding.numel, reverse=True)
    placements: list[Placement] = []
    for of_each in zip(*(part.placements for part in largest_first)):
        shards = [Shard(p.dim, level=p.level) for p in of_each if isinstance(p, Shard)]
        all_pending = all(p == Partial() for p in of_each)
        placements.append(shards[0] if shards else Partial() if all_pending else Replicate())
    layout = largest_first[0].with_placements(placements)

    for other in range(len(layout.shape)):
        alike = [part for part in largest_first if part.splitters(other) == layout.splitters(other)]
        if other != dim and alike:
            layout = layout.with_pieces(other, alike[0].pieces_along(other))
    return layout
