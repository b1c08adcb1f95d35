"""Indexing by a tensor, where a rank cannot know which elements the others will ask for.

For `x[ids]`, a rank looks up those ids that fall in its own piece of x, and gives zeros for the
rest. The result is the sum of these, and so is Partial. This is Megatron-LM's embedding:

    ids                      3     0     2
    rank 0, x[0] and x[1]    0     x[0]  0
    rank 1, x[2] and x[3]    x[3]  0     x[2]

For `x[mask]`, a rank keeps its own chosen rows. The ranks only tell each other how many those are.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from ref3d.arrays import Array, Shape, as_matrix, namespace
from ref3d.errors import OutOfRangeError, UsageError
from ref3d.ops.operands import spell
from ref3d.ops.scatter import scatter_add
from ref3d.ops.views import broadcast_to, merge_dims
from ref3d.sharding import rules
from ref3d.sharding.geometry import Sharding, shape_of
from ref3d.sharding.rules import Plan, Rule
from ref3d.tensor import ParallelTensor
from ref3d.tensor.autograd import without_partial
from ref3d.tensor.context import Context
from ref3d.tensor.fitting import fit
from ref3d.tensor.library import implements
from ref3d.tensor.op import Op

# Integer indices

# In `x[np.arange(n), labels]`, row i of x is needed only for label i. So if the two are cut alike,
# a rank has all that it needs. We say that dim 0 of x runs *beside* dim 0 of the indices, while
# along dim 1 they pick. That is written (0, None).
Beside = tuple[int | None, ...]


@partial(Op, name="indexing")
def look_up(x: Array, *index: Array, beside: Beside, ndim: int, ctx: Context) -> Array:
    """The first dims of `x` are indexed. The tensors of indices all have `ndim` dims."""
    xp = namespace(x)
    places, is_here = _local_places(list(index), beside, ndim, xp, ctx)
    if x.size == 0:  # an empty shard has not even an element 0 to look up
        return xp.zeros(is_here.shape + x.shape[len(beside) :], x.dtype)
    return xp.where(_as_rows(is_here, x.ndim - len(beside)), x[places], xp.zeros((), x.dtype))


@look_up.gradient("x")
def _(g: Array, index: list[Array], beside: Beside, ndim: int, ctx: Context) -> Array:
    xp = namespace(g)
    places, is_here = _local_places(index, beside, ndim, xp, ctx)
    shape = shape_of(ctx.slices("x"))
    indexed = shape[: len(beside)]
    rows = xp.zeros(g.shape[:ndim], np.intp)  # as if the indexed dims were one
    for place, length in zip(places, indexed):
        rows = rows * length + place.astype(np.intp)
    wanted = xp.broadcast_to(is_here, rows.shape)
    grad = scatter_add(as_matrix(g, ndim), rows.ravel(), wanted.ravel(), math.prod(indexed))
    return grad.reshape(shape)


def _local_places(
    indices: list[Array], beside: Beside, ndim: int, xp: Any, ctx: Context
) -> tuple[tuple[Array, ...], Array]:
    """Where in this rank's shard each element is, and whether it is there at all. If not, at 0."""
    remaining = iter(indices)
    places = []
    is_here = xp.ones((), bool)
    for held, length, partner in zip(ctx.slices("x"), ctx.shape("x"), beside):
        if partner is None:
            index = next(remaining)
            error = OutOfRangeError(f"an index is out of range for a dim of length {length}")
            ctx.require(((-length <= index) & (index < length)).all(), error)
            place = xp.where(index < 0, index + length, index) - held.start
        else:
            others = tuple(dim for dim in range(ndim) if dim != partner)
            place = xp.expand_dims(xp.arange(held.stop - held.start), others)
        is_mine = (place >= 0) & (place < held.stop - held.start)
        places.append(xp.where(is_mine, place, 0))
        is_here = is_here & is_mine
    return tuple(places), is_here


def _as_rows(x: Array, trailing: int) -> Array:
    return x.reshape(x.shape + (1,) * trailing)


def by_integers(x: ParallelTensor, indices: list[Any]) -> ParallelTensor:
    """`x[*indices]`. Each is a tensor of integers, or a plain array of them from 0 up."""
    try:
        shape = np.broadcast_shapes(*(index.shape for index in indices))
    except ValueError:
        shapes = ", ".join(str(index.shape) for index in indices)
        raise OutOfRangeError(f"index arrays of shapes {shapes} do not broadcast") from None

    beside: list[int | None] = []
    picking = []
    for dim, index in enumerate(indices):
        partner = _walks_beside(index, dim, x.shape[dim], shape)
        if partner in beside:  # as in x[i, i]: two dims of x cannot both be cut like the indices
            partner = None
        beside.append(partner)
        if partner is None:
            if not isinstance(index, ParallelTensor):
                whole = Sharding.of(index.shape, x.mesh.axes, {})
                index = ParallelTensor.own_part(np.asarray(index), x.mesh, whole)
            picking.append(broadcast_to(index.astype(np.intp, copy=False), shape))

    # A dim that is walked through shares its name with the indices' dim, and so may stay sharded.
    indexed = [f"d{dim}" if each is None else f"i{each}" for dim, each in enumerate(beside)]
    others = spell(range(len(indices), x.ndim))
    of_index = spell(range(len(shape)), "i")
    operands = [f"{' '.join(indexed)} {others}", *[of_index] * len(picking)]
    picked = spell(dim for dim, each in enumerate(beside) if each is None)
    rule = Rule(f"{', '.join(operands)} -> {of_index} {others}", summed=picked, linear="x")
    return look_up.apply(rule, [x, *picking], {"beside": tuple(beside), "ndim": len(shape)})


def _walks_beside(index: Any, dim: int, length: int, shape: Shape) -> int | None:
    """If `index` is `arange(length)`, laid along one dim of the indices' `shape`: which one."""
    if isinstance(index, ParallelTensor) or not np.array_equal(index.ravel(), np.arange(length)):
        return None
    if index.shape.count(1) < index.ndim - 1:
        return None
    if length < 2:  # it could lie along any dim as short, so take the one of the same number
        return dim if shape[dim : dim + 1] == (length,) else None
    return len(shape) - index.ndim + index.shape.index(length)


# Masks


@partial(Op, name="indexing")
def select(x: Array, mask: Array) -> Array:
    return x[mask]


@select.gradient("x")
def _(g: Array, mask: Array, ctx: Context) -> Array:
    grad = namespace(g).zeros(shape_of(ctx.slices("x")), g.dtype)
    grad[mask] = g
    return grad


def by_mask(x: ParallelTensor, mask: ParallelTensor) -> ParallelTensor:
    """`x[mask]`, for a mask over the first dims of `x`."""
    x = merge_dims(x, mask.ndim)
    mask = mask.ravel()
    dims = spell(range(x.ndim))
    rule = Rule(f"{dims}, d0 -> {dims}", linear="x")
    of_x, of_mask = rules.plan(rule, ("x", "mask"), (x.sharding, mask.sharding)).operands
    assert of_x and of_mask
    mask = fit("indexing", "mask", mask, of_mask)

    [rows] = mask.slices
    own = (rows.start, rows.stop, int(mask.local.sum()))
    pieces = x.mesh.group(*of_mask.axes_cutting(0)).share("count_nonzero", own)
    sizes = [count for _, _, count in sorted(pieces)]
    return select.apply(Plan((of_x, of_mask), of_x.with_pieces(0, sizes)), [x, mask], {})


FINDS = "As `ravel`, and then only how many each rank has found"


@implements("nonzero", FINDS)
def nonzero(a: ParallelTensor) -> tuple[ParallelTensor, ...]:
    if a.ndim == 0:
        raise UsageError("a tensor of shape () has no indices; use np.nonzero(x.ravel())")
    mask = a.astype(bool, copy=False).ravel()
    mask = fit("nonzero", "a", mask, without_partial(mask.sharding))
    [held] = mask.slices
    flat = by_mask(mask.with_local(a.mesh.xp.arange(held.start, held.stop)), mask)
    strides = [max(1, math.prod(a.shape[dim + 1 :])) for dim in range(a.ndim)]
    return tuple(flat // stride % max(1, length) for stride, length in zip(strides, a.shape))


@implements("flatnonzero", FINDS)
def flatnonzero(a: ParallelTensor) -> ParallelTensor:
    return nonzero(a.ravel())[0]
