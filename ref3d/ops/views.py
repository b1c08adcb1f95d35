"""Ops that rearrange or select elements: permute, reshape and indexing."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from numbers import Integral
from typing import Any

import numpy as np

from ref3d.arrays import Array, Shape, namespace
from ref3d.errors import OutOfRangeError, UsageError, UsageTypeError, whole_number
from ref3d.sharding.geometry import Slices, shape_of
from ref3d.sharding.placements import positive_dim
from ref3d.sharding.rules import Rule
from ref3d.sharding.views import plan_reshape, plan_slice, within
from ref3d.tensor import ParallelTensor
from ref3d.tensor.arguments import as_sequence, check_dims
from ref3d.tensor.library import implements
from ref3d.tensor.op import Context, Op


@lru_cache(maxsize=1024)
def permute_rule(order: tuple[int, ...]) -> Rule:
    before, after = (" ".join(f"d{dim}" for dim in dims) for dims in (sorted(order), order))
    return Rule(f"{before} -> {after}", linear="x")


@Op
def permute(x: Array, *, order: tuple[int, ...]) -> Array:
    return x.transpose(order)


@permute.gradient("x")
def _(g: Array, order: tuple[int, ...]) -> Array:
    return g.transpose(np.argsort(order).tolist())


@implements("permute_dims")
def _permute_dims(x: ParallelTensor, dims: Any) -> ParallelTensor:
    order = check_dims(dims, x.ndim)
    if len(order) != x.ndim:
        raise UsageError(f"permute must name each of the {x.ndim} dims once, not {order}")
    return permute.apply(permute_rule(order), [x], {"order": order})


@implements("swapaxes")
def _swapaxes(x: ParallelTensor, a: int, b: int) -> ParallelTensor:
    a = positive_dim(a, x.ndim)
    b = positive_dim(b, x.ndim)
    order = list(range(x.ndim))
    order[a], order[b] = b, a
    return _permute_dims(x, order)


@Op
def reshape(x: Array, *, local_shape: Shape) -> Array:
    return x.reshape(local_shape)


@reshape.gradient("x")
def _(g: Array, ctx: Context) -> Array:
    return g.reshape(shape_of(ctx.slices("x")))


@implements("reshape")
def _reshape(x: ParallelTensor, shape: Any) -> ParallelTensor:
    plan = plan_reshape(x.sharding, parse_shape(as_sequence(shape), x.shape))
    return reshape.apply(plan, [x], {"local_shape": plan.result.local_shape(x.mesh.position)})


@partial(Op, name="indexing")
def take(x: Array, *, picked: tuple[range, ...], ctx: Context) -> Array:
    return x[_local_index(picked, ctx.slices("x"))]


@take.gradient("x")
def _(g: Array, picked: tuple[range, ...], ctx: Context) -> Array:
    grad = namespace(g).zeros(shape_of(ctx.slices("x")), g.dtype)
    grad[_local_index(picked, ctx.slices("x"))] = g
    return grad


@implements("getitem")
def _getitem(x: ParallelTensor, index: Any) -> ParallelTensor:
    picked, shape = parse_index(index, x.shape)
    taken = take.apply(plan_slice(x.sharding, picked), [x], {"picked": picked})
    return taken if taken.shape == shape else taken.reshape(shape)  # drop dims, or add them


@implements("narrow")
def _narrow(x: ParallelTensor, dim: int, start: int, length: int) -> ParallelTensor:
    dim = positive_dim(dim, x.ndim)
    length = whole_number("length", length, 0)
    first = start + x.shape[dim] if whole_number("start", start) < 0 else start
    if first < 0 or first + length > x.shape[dim]:
        raise OutOfRangeError(
            f"cannot narrow dim {dim} of shape {x.shape} to {length} elements from {start}; "
            f"they must lie within its {x.shape[dim]}"
        )
    return x[(slice(None),) * dim + (slice(first, first + length),)]


def _local_index(picked: tuple[range, ...], held: Slices) -> Slices:
    index = []
    for along, piece in zip(picked, held):
        mine = within(along, piece) if along.step > 0 or len(along) < 2 else along
        stop = mine.stop - piece.start
        picks = slice(mine.start - piece.start, stop if stop >= 0 else None, mine.step)
        index.append(picks if mine else slice(0, 0))
    return tuple(index)


def parse_index(index: Any, shape: Shape) -> tuple[tuple[range, ...], Shape]:
    """The indices picked along each dim, and the shape of `x[index]`."""
    items = list(index) if isinstance(index, tuple) else [index]
    for item in items:
        if isinstance(item, bool) or not isinstance(item, Integral | slice | type(...) | None):
            raise UsageTypeError(
                f"a tensor takes integers, slices, ... and None as indices, not "
                f"{type(item).__name__}; to pick rows by an array, use nn.VocabParallelEmbedding"
            )
    unnamed = len(shape) - sum(item is not None and item is not ... for item in items)
    if unnamed < 0 or items.count(...) > 1:
        raise OutOfRangeError(f"too many indices in {index!r} for a tensor of shape {shape}")
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * unnamed

    picked: list[range] = []
    result: list[int] = []
    for item in items:
        if item is None:
            result.append(1)
            continue
        try:
            along = range(shape[len(picked)])[item]
        except IndexError:
            raise OutOfRangeError(
                f"index {item} is out of range for dim {len(picked)} of shape {shape}"
            ) from None
        except (TypeError, ValueError) as error:
            raise UsageError(f"cannot index with {item}: {error}") from None
        picked.append(along if isinstance(along, range) else range(along, along + 1))
        result += [len(along)] if isinstance(along, range) else []
    return tuple(picked), tuple(result)


def parse_shape(lengths: Sequence[int], old: Shape) -> Shape:
    """Fill in a length of -1."""
    shape = [whole_number("a dim's length", length, -1) for length in lengths]
    known = math.prod(length for length in shape if length != -1)
    if shape.count(-1) == 1 and known:
        shape[shape.index(-1)] = math.prod(old) // known
    if -1 in shape or math.prod(shape) != math.prod(old):
        raise UsageError(
            f"cannot reshape {old} to {tuple(lengths)}; the lengths must multiply to "
            f"{math.prod(old)}, with at most one -1"
        )
    return tuple(shape)
