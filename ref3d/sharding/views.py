"""Sharding rules for slicing and reshaping, which move a dim's cuts rather than its data.

x[2:7] of |0 1 2 3|4 5 6 7|  is  |2 3|4 5 6|, that is Shard(0, sizes=(2, 3))
"""

import bisect
import math
from functools import lru_cache

from ref3d.arrays import Shape
from ref3d.sharding.geometry import Sharding, normalised
from ref3d.sharding.placements import Placement, Replicate, Shard, consecutive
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
        if candidates:
            heirs[dim] = candidates[0]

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
