"""concatenate, stack, split and pad.

Only concatenate is an op. It joins each rank's pieces; sharding/views.py says how the parts must be
cut for that to be right.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ref3d.arrays import Array, namespace
from ref3d.errors import UsageError, check_choice, whole_number
from ref3d.ops.operands import as_tensors, in_one_dtype, known_integers
from ref3d.ops.reordering import reorder
from ref3d.ops.views import expand_dims
from ref3d.sharding.placements import even_sizes, positive_dim
from ref3d.sharding.rules import Plan
from ref3d.sharding.views import plan_concatenate, widened
from ref3d.tensor import ParallelTensor
from ref3d.tensor.library import implements
from ref3d.tensor.op import Op, takes_16_bits

JOINS = (
    "Nothing, if the parts are cut alike. Along a dim that several of them have sharded, "
    "an all-to-all of each, which leaves the result in even pieces."
)


@takes_16_bits
@Op
def concatenate(*part: Array, dim: int) -> tuple[Array, dict[str, Any]]:
    ends = tuple(accumulate((each.shape[dim] for each in part), initial=0))
    return namespace(part[0]).concatenate(part, dim), {"ends": ends}


@concatenate.gradient("part")
def _(g: Array, position: int, dim: int, ends: tuple[int, ...]) -> Array:
    return g[*(slice(None),) * dim, ends[position] : ends[position + 1]]


@implements("concatenate", JOINS)
def join(arrays: Sequence[Any], axis: int | None = 0, *, dtype: Any = None) -> ParallelTensor:
    parts = in_one_dtype(as_tensors(*arrays), dtype)
    if axis is None:
        return join([part.ravel() for part in parts])
    dim = positive_dim(axis, parts[0].ndim)
    if len({(part.ndim, part.shape[:dim], part.shape[dim + 1 :]) for part in parts}) > 1:
        raise UsageError(
            f"cannot join shapes {', '.join(str(part.shape) for part in parts)} along dim {dim}; "
            "all their other lengths must be equal"
        )
    plan = plan_concatenate(tuple(part.sharding for part in parts), dim)
    return concatenate.apply(plan, parts, {"dim": dim})


@implements("append", JOINS)
def append(arr: Any, values: Any, axis: int | None = None) -> ParallelTensor:
    return join([arr, values], axis)


@implements("stack", "Nothing, if the parts are cut alike")
def stack(arrays: Sequence[Any], axis: int = 0, *, dtype: Any = None) -> ParallelTensor:
    parts = as_tensors(*arrays)
    if len({part.shape for part in parts}) > 1:
        shapes = ", ".join(str(part.shape) for part in parts)
        raise UsageError(f"cannot stack shapes {shapes}; they must all be the same")
    return join([expand_dims(part, axis) for part in parts], axis, dtype=dtype)


@implements("hstack", JOINS)
def hstack(tup: Sequence[Any], *, dtype: Any = None) -> ParallelTensor:
    parts = [_with_dims(part, 1) for part in as_tensors(*tup)]
    return join(parts, 0 if parts[0].ndim == 1 else 1, dtype=dtype)


@implements("vstack", JOINS)
def vstack(tup: Sequence[Any], *, dtype: Any = None) -> ParallelTensor:
    return join([_with_dims(part, 2) for part in as_tensors(*tup)], dtype=dtype)


def _with_dims(x: ParallelTensor, least: int) -> ParallelTensor:
    return x if x.ndim >= least else expand_dims(x, range(least - x.ndim))


SPLITS = "Nothing. A rank keeps what it holds of each part, which may be none of it."


@implements("array_split", SPLITS)
def array_split(ary: ParallelTensor, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    dim = positive_dim(axis, ary.ndim)
    cuts = known_integers("indices_or_sections", indices_or_sections)
    if cuts.ndim == 0:
        sizes = even_sizes(ary.shape[dim], whole_number("the number of sections", int(cuts), 1))
        cuts = np.cumsum(sizes[:-1], dtype=np.intp)
    ends = [None, *cuts.tolist(), None]
    return [ary[*(slice(None),) * dim, start:stop] for start, stop in pairwise(ends)]


@implements("split", SPLITS)
def split(ary: ParallelTensor, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    parts = array_split(ary, indices_or_sections, axis)
    if np.ndim(indices_or_sections) == 0 and ary.shape[axis] % len(parts):
        raise UsageError(
            f"cannot split a length of {ary.shape[axis]} into {len(parts)} equal parts; "
            "np.array_split makes unequal ones"
        )
    return parts


@implements(
    "pad",
    "Nothing for a constant: the ranks at the ends take the padding. "
    "Other modes send them the elements that they copy.",
)
def pad(
    array: ParallelTensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = None
) -> ParallelTensor:
    check_choice("mode", mode, ("constant", "edge", "reflect", "symmetric", "wrap"))
    if constant_values is not None and mode != "constant":
        raise UsageError(f"constant_values go with mode='constant', not with {mode!r}")
    widths = _for_both_ends("pad_width", known_integers("pad_width", pad_width), array.ndim)
    values = _for_both_ends(
        "constant_values", np.asarray(0 if constant_values is None else constant_values), array.ndim
    )
    if np.any(widths < 0):
        raise UsageError(f"pad_width must be 0 or more, not {pad_width}; to trim, take a slice")

    x = array.copy()
    for dim, (before, after) in enumerate(widths.tolist()):
        if before == after == 0:
            continue
        sizes = widened(x.sharding.pieces_along(dim), before, after)
        if mode == "constant":
            head = _padding(x, dim, [before] + [0] * (len(sizes) - 1), values[dim, 0])
            tail = _padding(x, dim, [0] * (len(sizes) - 1) + [after], values[dim, 1])
            plan = Plan(
                (head.sharding, x.sharding, tail.sharding), x.sharding.with_pieces(dim, sizes)
            )
            x = concatenate.apply(plan, [head, x, tail], {"dim": dim})
        elif x.shape[dim] == 0:
            raise UsageError(f"mode={mode!r} has nothing to copy along the empty dim {dim}")
        else:
            index = np.pad(np.arange(x.shape[dim]), (before, after), mode)  # type: ignore[call-overload]
            x = reorder("pad", x, dim, index, sizes)
    return x


def _for_both_ends(what: str, given: np.ndarray, ndim: int) -> np.ndarray:
    try:
        return np.broadcast_to(given, (ndim, 2))
    except ValueError:
        raise UsageError(
            f"{what} must be one number, a pair (before, after), or a pair for each of {ndim} dims"
        ) from None


def _padding(x: ParallelTensor, dim: int, sizes: list[int], value: Any) -> ParallelTensor:
    """A block of `value` that lies like `x`. If that is Partial, one rank's term is the value."""
    sharding = x.sharding.with_pieces(dim, sizes)
    block = np.broadcast_to(np.asarray(value).astype(x.dtype), sharding.shape)
    return ParallelTensor.own_part(block, x.mesh, sharding)
