"""Ops along some dims: sum, mean, max, argmax and softmax.

A sum over a sharded dim needs no communication yet: it is Partial. A maximum cannot wait like
that, so its kernel finishes the job with a small all-reduce.
"""

import math
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ref3d.arrays import Array, namespace
from ref3d.errors import UsageError
from ref3d.sharding.geometry import shape_of
from ref3d.sharding.rules import Rule
from ref3d.tensor import ParallelTensor
from ref3d.tensor.arguments import check_dims
from ref3d.tensor.library import implements
from ref3d.tensor.op import Context, Op

Dims = tuple[int, ...]


@lru_cache(maxsize=1024)
def rule_along(ndim: int, dims: Dims, how: str) -> Rule:
    """The rule of an op for which `dims` are "summed", "combined" or "whole"."""
    labels = [f"d{dim}" for dim in range(ndim)]
    along = " ".join(labels[dim] for dim in dims)
    kept = [label for dim, label in enumerate(labels) if how == "whole" or dim not in dims]
    text = f"{' '.join(labels)} -> {' '.join(kept)}"
    return Rule(text, **{how: along}, linear="x" if how == "summed" else "")


def _reduce(
    op: Op, how: str, x: ParallelTensor, dim: Any, keepdims: bool, **options: Any
) -> ParallelTensor:
    dims = check_dims(dim, x.ndim)
    if how == "combined" and any(x.shape[each] == 0 for each in dims):
        raise UsageError(f"cannot take the {op.name} along an empty dim of shape {x.shape}")
    result = op.apply(rule_along(x.ndim, dims, how), [x], {"dims": dims, **options})
    if not keepdims:
        return result
    return result.reshape([1 if each in dims else length for each, length in enumerate(x.shape)])


@partial(Op, name="sum")
def total(x: Array, *, dims: Dims, count: int | None = None) -> Array:
    """A sum; or, with the *global* `count` of the elements summed, a mean."""
    if count is None:
        return x.sum(dims)
    return x.sum(dims, dtype=np.float64 if x.dtype.kind in "biu" else None) / count


@total.gradient("x")
def _(g: Array, dims: Dims, count: int | None, ctx: Context) -> Array:
    xp = namespace(g)
    return xp.broadcast_to(xp.expand_dims(g / (count or 1), dims), shape_of(ctx.slices("x"))).copy()


@implements("sum")
def _sum(x: ParallelTensor, dim: Any, keepdims: bool) -> ParallelTensor:
    return _reduce(total, "summed", x, dim, keepdims)


@implements("mean")
def _mean(x: ParallelTensor, dim: Any, keepdims: bool) -> ParallelTensor:
    """Shards may be unequal, so a mean of their means would be wrong."""
    count = math.prod(x.shape[each] for each in check_dims(dim, x.ndim))
    return _reduce(total, "summed", x, dim, keepdims, count=count)


@partial(Op, name="max")
def maximum(x: Array, *, dims: Dims, ctx: Context) -> Array:
    return _global_max(x, dims, ctx)


@maximum.gradient("x")
def _(g: Array, x: Array, out: Array, dims: Dims, ctx: Context) -> Array:
    """Elements that tie for the maximum share its gradient equally."""
    xp = namespace(x)
    wins = _wins(x, out, dims).astype(g.dtype)
    return wins * xp.expand_dims(g / ctx.comm.all_reduce(wins.sum(dims)), dims)


@Op
def argmax(x: Array, *, dims: Dims, ctx: Context) -> Array:
    """The lowest global index, counted through `dims`, at which the maximum stands."""
    xp = namespace(x)
    never = np.iinfo(np.intp).max
    index = xp.zeros((1,) * x.ndim, np.intp)
    for dim in dims:
        piece = ctx.slices("x")[dim]
        others = [each for each in range(x.ndim) if each != dim]
        along = xp.expand_dims(xp.arange(piece.start, piece.stop), tuple(others))
        index = index * ctx.shape("x")[dim] + along
    candidates = xp.where(_wins(x, _global_max(x, dims, ctx), dims), index, never)
    return ctx.comm.all_reduce(_reduce_or(never, "min", candidates, dims), "min")


@implements("max")
def _max(x: ParallelTensor, dim: Any, keepdims: bool) -> ParallelTensor:
    return _reduce(maximum, "combined", x, dim, keepdims)


@implements("argmax")
def _argmax(x: ParallelTensor, dim: Any, keepdims: bool) -> ParallelTensor:
    return _reduce(argmax, "combined", x, dim, keepdims)


def _global_max(x: Array, dims: Dims, ctx: Context) -> Array:
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
    local = _reduce_or(False if x.dtype.kind == "b" else lowest, "max", x, dims)
    return ctx.comm.all_reduce(local, "max")


def _reduce_or(neutral: float, how: str, x: Array, dims: Dims) -> Array:
    """`x.max(dims)` or `x.min(dims)`. An empty shard gives `neutral`, which can never win."""
    if x.size:
        return getattr(x, how)(dims)
    shape = [length for dim, length in enumerate(x.shape) if dim not in dims]
    return namespace(x).full(shape, neutral, x.dtype)


def _wins(x: Array, best: Array, dims: Dims) -> Array:
    """As in NumPy, NaN beats everything."""
    return (x == namespace(x).expand_dims(best, dims)) | (x != x)


@Op
def softmax(x: Array, *, dims: Dims) -> Array:
    xp = namespace(x)
    x = x.astype(np.float64) if x.dtype.kind in "biu" else x
    e = xp.exp(x - xp.expand_dims(_reduce_or(0, "max", x, dims), dims))
    return e / e.sum(dims, keepdims=True)


@softmax.gradient("x")
def _(g: Array, out: Array, dims: Dims) -> Array:
    return out * (g - (g * out).sum(dims, keepdims=True))


@implements("softmax")
def _softmax(x: ParallelTensor, dim: Any) -> ParallelTensor:
    dims = check_dims(dim, x.ndim)
    return softmax.apply(rule_along(x.ndim, dims, "whole"), [x], {"dims": dims})
