"""The route from one sharding to another, one mesh axis at a time.

from \\ to    Replicate     Shard             Partial
Replicate    -             slice             keep on one rank
Shard        all_gather    all_to_all        pad with zeros
Partial      all_reduce    reduce_scatter    -
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

from ref3d.sharding.geometry import Sharding
from ref3d.sharding.placements import Partial, Placement, Replicate, Shard

# In the order of preference: a move that shrinks the local array makes the later ones cheaper.
KINDS: dict[tuple[type, type], str] = {
    (Replicate, Shard): "slice",
    (Partial, Shard): "reduce_scatter",
    (Partial, Replicate): "all_reduce",
    (Shard, Shard): "all_to_all",
    (Shard, Replicate): "all_gather",
    (Replicate, Partial): "keep",
    (Shard, Partial): "pad",
}


@dataclass(frozen=True)
class Move:
    """A change of placement on one axis."""

    axis: int
    before: Sharding
    after: Sharding

    @cached_property
    def kind(self) -> str:
        return KINDS[
            type(self.before.placements[self.axis]), type(self.after.placements[self.axis])
        ]

    @cached_property
    def dim(self) -> int:
        """The dim that was cut before the move, or else the one that is cut after it."""
        placements = self.before.placements[self.axis], self.after.placements[self.axis]
        return next(p.dim for p in placements if isinstance(p, Shard))

    @cached_property
    def communicates(self) -> bool:
        return self.kind not in ("slice", "keep", "pad")


@lru_cache(maxsize=16384)
def route(source: Sharding, target: Sharding) -> tuple[Move, ...]:
    """The moves that turn `source` into `target`.

    Cuts nest, so a dim's cuts are undone from the inside out and made from the outside in.
    When that stops every axis from going straight to its goal, the innermost wrong cut is
    gathered first.
    """
    moves, now = [], source
    while now != target:
        wrong = [axis for axis in range(len(now.axes)) if not _settled(now, target, axis)]
        direct = [
            _move(now, axis, target.placements[axis])
            for axis in wrong
            if _can_leave(now, axis) and _can_enter(now, target, axis)
        ]
        if direct:
            move = min(direct, key=lambda move: list(KINDS.values()).index(move.kind))
        else:
            innermost = max(axis for axis in wrong if isinstance(now.placements[axis], Shard))
            move = _move(now, innermost, Replicate())
        moves.append(move)
        now = move.after
    return tuple(moves)


def _move(now: Sharding, axis: int, placement: Placement) -> Move:
    placements = (*now.placements[:axis], placement, *now.placements[axis + 1 :])
    return Move(axis, now, now.with_placements(placements))


def _cuts(sharding: Sharding, dim: int, axes: range) -> list[tuple[int, Placement]]:
    return [(axis, sharding.placements[axis]) for axis in sharding.splitters(dim) if axis in axes]


def _settled(now: Sharding, target: Sharding, axis: int) -> bool:
    goal = target.placements[axis]
    if isinstance(goal, Shard):
        return _cuts(now, goal.dim, range(axis + 1)) == _cuts(target, goal.dim, range(axis + 1))
    return now.placements[axis] == goal


def _can_leave(now: Sharding, axis: int) -> bool:
    placement = now.placements[axis]
    return not isinstance(placement, Shard) or now.splitters(placement.dim)[-1] == axis


def _can_enter(now: Sharding, target: Sharding, axis: int) -> bool:
    goal = target.placements[axis]
    if not isinstance(goal, Shard):
        return True
    inner = _cuts(now, goal.dim, range(axis + 1, len(now.axes)))
    return not inner and _cuts(now, goal.dim, range(axis)) == _cuts(target, goal.dim, range(axis))
