"""The route from one sharding to another, one mesh axis at a time.

Each change of placement on one axis is one collective among that axis's ranks, or needs none:

    from \\ to    Replicate     Shard             Partial
    Replicate    -             slice             keep on one rank
    Shard        all_gather    all_to_all        pad with zeros
    Partial      all_reduce    reduce_scatter    -

The collectives of tensor parallelism, of data parallelism and of ZeRO are all cells of this table.
tensor/redistribute.py carries one tensor's moves out, and tensor/fused.py those of many weights at
once. Only the small all-reduces of the loss and of the gradient's norm are made by hand.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

from ref3d.sharding.geometry import Coords, Sharding, Slices, cuts_of, cuts_outside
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
_PREFERENCE = list(KINDS.values())


@dataclass(frozen=True)
class Move:
    """A change of placement on one axis."""

    axis: int
    before: Sharding
    after: Sharding

    @cached_property
    def axis_name(self) -> str:
        return self.before.axes[self.axis][0]

    @cached_property
    def kind(self) -> str:
        before = self.before.placements[self.axis]
        after = self.after.placements[self.axis]
        return KINDS[type(before), type(after)]

    @cached_property
    def dim(self) -> int:
        """The dim that was cut before the move, or else the one that is cut after it."""
        placements = self.before.placements[self.axis], self.after.placements[self.axis]
        return next(p.dim for p in placements if isinstance(p, Shard))

    @cached_property
    def communicates(self) -> bool:
        return self.kind not in ("slice", "keep", "pad")

    def peers(self, coords: Coords) -> list[Coords]:
        """The ranks with which the one at `coords` makes this move, itself included."""
        ranks = self.before.axes[self.axis][1]
        return [(*coords[: self.axis], place, *coords[self.axis + 1 :]) for place in range(ranks)]

    @lru_cache(maxsize=16384)  # noqa: B019 (moves are small, and shared)
    def parts(self, coords: Coords) -> list[Slices]:
        """For each peer: where, in the array of the rank at `coords`, lies what that peer gets."""
        held = self.before.slices(coords)
        return [_part_of(held, self.after.slices(peer)) for peer in self.peers(coords)]


@lru_cache(maxsize=16384)
def route(source: Sharding, target: Sharding) -> tuple[Move, ...]:
    """The moves that turn `source` into `target`.

    Cuts nest, so a dim's cuts are undone from the inside out, and made from the outside in.
    """
    moves = []
    now = source
    while now is not target:
        wrong = [axis for axis in range(len(now.axes)) if not _has_arrived(now, target, axis)]
        free = [axis for axis in wrong if _can_leave(now, axis)]
        direct = [
            _move(now, axis, target.placements[axis])
            for axis in free
            if _can_enter(now, target, axis)
        ]
        if direct:
            move = min(direct, key=lambda move: _PREFERENCE.index(move.kind))
        else:
            # The cuts are in each other's way. Gather one, which can be made again later.
            in_the_way = max(axis for axis in free if isinstance(now.placements[axis], Shard))
            move = _move(now, in_the_way, Replicate())
        moves.append(move)
        now = move.after
    return tuple(moves)


@lru_cache(maxsize=16384)
def real_moves(source: Sharding, target: Sharding) -> tuple[Move, ...]:
    """Those of the route that change an array. On an axis of one rank, all placements are alike."""
    return tuple(move for move in route(source, target) if source.axes[move.axis][1] > 1)


def _part_of(held: Slices, wanted: Slices) -> Slices:
    """Where, in an array that holds the global slices `held`, its share of `wanted` lies."""
    return tuple(
        slice(max(0, want.start - hold.start), max(0, want.stop - hold.start))
        for hold, want in zip(held, wanted)
    )


def _move(now: Sharding, axis: int, placement: Placement) -> Move:
    placements = list(now.placements)
    placements[axis] = placement
    return Move(axis, now, now.with_placements(placements))


def _has_arrived(now: Sharding, target: Sharding, axis: int) -> bool:
    """A cut is right only if it also cuts the right pieces."""
    goal = target.placements[axis]
    if now.placements[axis] != goal:
        return False
    if not isinstance(goal, Shard):
        return True
    return cuts_outside(now.placements, axis) == cuts_outside(target.placements, axis)


def _can_leave(now: Sharding, axis: int) -> bool:
    """Of a dim's cuts, only the innermost can be undone."""
    placement = now.placements[axis]
    return not isinstance(placement, Shard) or now.splitters(placement.dim)[-1] == axis


def _can_enter(now: Sharding, target: Sharding, axis: int) -> bool:
    """A cut can be made once the dim has all the cuts that go outside it, and no others."""
    goal = target.placements[axis]
    if not isinstance(goal, Shard):
        return True
    others = [cut for cut in cuts_of(now.placements, goal.dim) if cut[0] != axis]
    return others == cuts_outside(target.placements, axis)
