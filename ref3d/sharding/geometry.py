"""A global shape with one placement per mesh axis, and the slice that this gives each rank.

Axes that shard the same dim nest in mesh order. Ten rows on dp=2 and then tp=2:

    dp   |0 1 2 3 4|5 6 7 8 9|
    tp   |0 1 2|3 4|5 6 7|8 9|      Shard(0), or in full Shard(0, sizes=(3, 2, 3, 2))
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, ClassVar, TypeAlias
from weakref import WeakValueDictionary

from ref3d.arrays import Shape
from ref3d.errors import UsageError, UsageTypeError
from ref3d.sharding.placements import (
    Partial,
    Placement,
    Replicate,
    Shard,
    even_sizes,
    positive_dim,
)

Axes: TypeAlias = tuple[tuple[str, int], ...]  # a mesh's axes, as (name, size)
Coords: TypeAlias = tuple[int, ...]  # a rank's position on each axis
Slices: TypeAlias = tuple[slice, ...]


@lru_cache(maxsize=64)
def all_coords(axes: Axes) -> list[Coords]:
    """Every rank's coordinates, in rank order: the last axis varies fastest."""
    return list(itertools.product(*(range(size) for _, size in axes)))


@lru_cache(maxsize=1024)
def coords_of(rank: int, axes: Axes) -> Coords:
    sizes = [size for _, size in axes]
    return tuple(rank // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes))


def shape_of(slices: Slices) -> Shape:
    return tuple(piece.stop - piece.start for piece in slices)


def format_slices(slices: Slices) -> str:
    return "[" + ", ".join(f"{piece.start}:{piece.stop}" for piece in slices) + "]"


class Sharding:
    """How one tensor lies on a mesh. `Sharding.of` checks and normalises; this class does not.

    Equal shardings are one object, since every op looks its operands' up in a cache.
    """

    shape: Shape
    axes: Axes
    placements: tuple[Placement, ...]
    _existing: ClassVar[WeakValueDictionary[Any, "Sharding"]] = WeakValueDictionary()

    def __new__(cls, shape: Shape, axes: Axes, placements: tuple[Placement, ...]) -> "Sharding":
        new = super().__new__(cls)
        new.shape, new.axes, new.placements = shape, axes, placements
        return cls._existing.setdefault((shape, axes, placements), new)

    def __reduce__(self) -> tuple[Any, ...]:
        return Sharding, (self.shape, self.axes, self.placements)

    @staticmethod
    def of(shape: Shape, axes: Axes, placements: Mapping[str, Placement] | None) -> "Sharding":
        """Axes that `placements` leaves out are replicated."""
        return _replicated(shape, axes).updated({} if placements is None else placements)

    def by_axis(self) -> dict[str, Placement]:
        return {name: placement for (name, _), placement in zip(self.axes, self.placements)}

    def with_placements(self, placements: Iterable[Placement]) -> "Sharding":
        return normalised(self.shape, self.axes, tuple(placements))

    def updated(self, placements: Mapping[str, Placement]) -> "Sharding":
        """Change some axes. The others keep their placements."""
        try:
            return _updated(self, tuple(placements.items()))
        except (AttributeError, TypeError):  # not even a mapping of hashable values: say why
            check_placements(self.axes, placements)
            raise

    @lru_cache(maxsize=16384)  # noqa: B019 (shardings are small, and shared)
    def splitters(self, dim: int) -> tuple[int, ...]:
        """The indices of the axes that shard `dim`, outermost first."""
        placements = enumerate(self.placements)
        return tuple(axis for axis, p in placements if isinstance(p, Shard) and p.dim == dim)

    @lru_cache(maxsize=16384)  # noqa: B019
    def pieces(self, axis: int) -> tuple[int, ...]:
        """The lengths of all pieces of the dim that `axis` shards, once it has made its cuts."""
        shard = self.placements[axis]
        assert isinstance(shard, Shard)
        if shard.sizes is not None:
            return shard.sizes
        outer = [other for other in self.splitters(shard.dim) if other < axis]
        lengths = self.pieces(outer[-1]) if outer else (self.shape[shard.dim],)
        return _split_each(lengths, self.axes[axis][1])

    def slices(self, coords: Coords) -> Slices:
        """The part of the tensor that the rank at `coords` holds."""
        return _slices(self, coords)

    def local_shape(self, coords: Coords) -> Shape:
        return _local_shape(self, coords)

    def numel(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"{self.shape} {self.by_axis()}"


@lru_cache(maxsize=16384)
def _slices(sharding: Sharding, coords: Coords) -> Slices:
    slices, piece = [slice(0, length) for length in sharding.shape], [0] * len(sharding.shape)
    for axis, placement in enumerate(sharding.placements):
        if isinstance(placement, Shard):
            dim = placement.dim
            piece[dim] = piece[dim] * sharding.axes[axis][1] + coords[axis]
            sizes = sharding.pieces(axis)[: piece[dim] + 1]
            slices[dim] = slice(sum(sizes[:-1]), sum(sizes))
    return tuple(slices)


@lru_cache(maxsize=16384)
def _local_shape(sharding: Sharding, coords: Coords) -> Shape:
    return shape_of(sharding.slices(coords))


@lru_cache(maxsize=16384)
def _replicated(shape: Shape, axes: Axes) -> Sharding:
    return Sharding(shape, axes, (Replicate(),) * len(axes))


def _split_each(lengths: tuple[int, ...], parts: int) -> tuple[int, ...]:
    return tuple(size for length in lengths for size in even_sizes(length, parts))


def check_placements(axes: Axes, placements: Mapping[str, Placement] | None) -> dict[str, Any]:
    if placements is None:
        return {}
    if not isinstance(placements, Mapping):
        raise UsageTypeError(
            f"placements must map axis names to placements, as in {{'tp': Shard(0)}}, "
            f"not {placements!r}"
        )
    names = [name for name, _ in axes]
    for name, placement in placements.items():
        if not isinstance(placement, Replicate | Shard | Partial):
            raise UsageTypeError(
                f"the placement on axis {name!r} must be Replicate(), Shard(dim) or Partial(), "
                f"not {placement!r}"
            )
        # The mesh with no axes takes any name, so that sharded code runs on it as its dense twin.
        if names and name not in names:
            raise UsageError(
                f"the mesh has no axis {name!r}; use one of {', '.join(names)}, "
                f"or add {name}=1 to the mesh"
            )
    return dict(placements)


@lru_cache(maxsize=16384)
def normalised(shape: Shape, axes: Axes, placements: tuple[Placement, ...]) -> Sharding:
    """Give equal layouts one spelling: dims count from 0, and even sizes are left unsaid."""
    pieces: list[tuple[int, ...]] = [(length,) for length in shape]
    result: list[Placement] = []
    alone = all(ranks == 1 for _, ranks in axes)
    for (name, ranks), placement in zip(axes, placements):
        if isinstance(placement, Shard):
            dim = positive_dim(placement.dim, len(shape))
            outer, even = pieces[dim], _split_each(pieces[dim], ranks)
            # A mesh of one rank ignores sizes, so that sharded code runs on it as its dense twin.
            sizes = even if placement.sizes is None or alone else placement.sizes
            if len(sizes) == ranks:
                sizes *= len(outer)
            totals = tuple(sum(sizes[i : i + ranks]) for i in range(0, len(sizes), ranks))
            if len(sizes) != len(even) or totals != outer:
                raise UsageError(
                    f"{placement} on {name}={ranks} does not fit shape {shape}; give "
                    f"{len(even)} sizes that add up to {' and '.join(map(str, outer))}, "
                    f"such as {even}"
                )
            pieces[dim], placement = sizes, Shard(dim, None if sizes == even else sizes)
        result.append(placement)
    return Sharding(shape, axes, tuple(result))


@lru_cache(maxsize=16384)
def _updated(old: Sharding, changes: tuple[tuple[str, Placement], ...]) -> Sharding:
    new = check_placements(old.axes, dict(changes))
    recut: set[int] = set()  # dims whose outer pieces change, so that inner sizes no longer fit
    placements = []
    for name, before in old.by_axis().items():
        after = new.get(name, before)
        if isinstance(after, Shard):
            after = Shard(positive_dim(after.dim, len(old.shape)), after.sizes)
            if name not in new and after.dim in recut:
                after = Shard(after.dim)
        if after != before:
            recut.update(p.dim for p in (before, after) if isinstance(p, Shard))
        placements.append(after)
    return old.with_placements(placements)


def sharding_of_shards(
    shapes: Mapping[Coords, Shape], axes: Axes, placements: Mapping[str, Placement] | None
) -> Sharding:
    """The sharding whose shards have these shapes: the inverse of `Sharding.local_shape`."""
    named = check_placements(axes, placements)
    first, first_shape = next(iter(shapes.items()))
    listing = ", ".join(map(str, shapes.values()))
    misfit = UsageError(
        f"the ranks' local shapes {listing} do not tile a tensor with placements {named}; "
        "shards may differ only along a sharded dim, and must agree with any sizes given"
    )
    if any(len(shape) != len(first_shape) for shape in shapes.values()):
        raise misfit
    cuts = {name: Shard(p.dim) if isinstance(p, Shard) else p for name, p in named.items()}
    rough = Sharding.of(first_shape, axes, cuts)
    shape, exact = list(first_shape), list(rough.placements)
    for dim in range(len(shape)):
        splitters = rough.splitters(dim)
        line = [
            coords
            for coords in shapes
            if all(at == first[axis] for axis, at in enumerate(coords) if axis not in splitters)
        ]
        sizes = [shapes[coords][dim] for coords in sorted(line)]
        for axis in reversed(splitters):
            exact[axis], ranks = Shard(dim, sizes), axes[axis][1]
            sizes = [sum(sizes[i : i + ranks]) for i in range(0, len(sizes), ranks)]
        shape[dim] = sizes[0]
    sharding = normalised(tuple(shape), axes, tuple(exact))
    given = {name: p for name, p in named.items() if isinstance(p, Shard) and p.sizes is not None}
    asked = Sharding.of(sharding.shape, axes, sharding.by_axis() | given)
    if any(asked.local_shape(coords) != local for coords, local in shapes.items()):
        raise misfit
    return sharding
