"""NumPy's functions, for arrays on paper. This module is their `xp`."""

import math
import sys
from functools import partial
from typing import Any

import numpy as np

from ref3d.errors import UsageError
from ref3d.planner.paper.arrays import (
    REDUCTIONS,
    PaperArray,
    bytes_of,
    dtype_of,
    elementwise,
    made,
    shape_of,
)
from ref3d.planner.paper.arrays import matmul as matmul
from ref3d.planner.paper.ledger import current

PaperArray.library = sys.modules[__name__]


class _Ufunc:
    def __init__(self, ufunc: np.ufunc) -> None:
        self._ufunc = ufunc

    def __call__(self, *operands: Any, out: PaperArray | None = None) -> PaperArray:
        return elementwise(self._ufunc, *operands, out=out)

    def at(self, array: PaperArray, index: Any, values: Any) -> None:
        current.get().touch(3 * bytes_of(values))


def __getattr__(name: str) -> Any:
    """Whole families of functions are alike in their shapes."""
    function: Any = getattr(np, name, None)
    if isinstance(function, np.ufunc):
        return _Ufunc(function)
    if name in REDUCTIONS:
        return getattr(PaperArray, name)
    if name in ("where", "clip", "isclose"):
        return lambda *operands, **_: elementwise(function, *operands[:3])
    if name in ("round", "tril", "triu", "sort", "roll", "cumsum", "cumprod", "argsort"):
        return partial(_of_the_same_shape, function)
    if name in (
        "reshape",
        "transpose",
        "swapaxes",
        "moveaxis",
        "expand_dims",
        "squeeze",
        "flip",
        "broadcast_to",
    ):
        return lambda x, *args, **options: x.view_of_shape(
            function(x.hollow(), *args, **options).shape
        )
    if name.startswith("_") or function is None:
        raise AttributeError(name)
    raise UsageError(
        f"the planner runs layers on shapes alone, and does not know what shape {name} gives; "
        "write that step of the custom op with other functions, or on ParallelTensors"
    )


def _of_the_same_shape(function: Any, x: PaperArray, *args: Any, **options: Any) -> PaperArray:
    dtype = x.dtype if function in (np.tril, np.triu) else dtype_of(function, x)
    flattens = function in (np.cumsum, np.cumprod) and not args and options.get("axis") is None
    return made((x.size,) if flattens else x.shape, dtype, x)


# Making arrays


def empty(shape: Any, dtype: Any = float) -> PaperArray:
    return PaperArray(tuple(shape) if np.ndim(shape) else (int(shape),), dtype)


def zeros(shape: Any, dtype: Any = float) -> PaperArray:
    result = empty(shape, dtype)
    current.get().touch(result.nbytes)
    return result


def full(shape: Any, fill_value: Any, dtype: Any = None) -> PaperArray:
    return zeros(shape, dtype or getattr(fill_value, "dtype", type(fill_value)))


def zeros_like(x: PaperArray, dtype: Any = None) -> PaperArray:
    return zeros(x.shape, dtype or x.dtype)


ones = zeros
ones_like = empty_like = zeros_like


def arange(*ends: int, dtype: Any = None) -> PaperArray:
    return zeros(len(range(*ends)), dtype or int)


def asarray(x: Any, dtype: Any = None) -> PaperArray:
    if isinstance(x, PaperArray):
        return x.astype(dtype or x.dtype, copy=False)
    x = np.asarray(x)
    return PaperArray(x.shape, dtype or x.dtype)


# Combining them


def concatenate(parts: Any, axis: int = 0, *, dtype: Any = None) -> PaperArray:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return made(tuple(shape), dtype or result_type(*parts), *parts)


def stack(parts: Any, axis: int = 0) -> PaperArray:
    return concatenate([np.expand_dims(part, axis) for part in parts], axis)


def take_along_axis(x: PaperArray, indices: PaperArray, axis: int) -> PaperArray:
    lengths = list(x.shape)
    lengths[axis] = 1
    return made(np.broadcast_shapes(tuple(lengths), indices.shape), x.dtype, indices)


def searchsorted(x: PaperArray, values: Any, side: str = "left") -> PaperArray:
    return made(shape_of(values), int, x, values)


def einsum(formula: str, *operands: PaperArray, **_: Any) -> PaperArray:
    """With the result's labels written out, and no ellipsis."""
    of_operands, of_result = formula.replace(" ", "").split("->")
    lengths: dict[str, int] = {}
    for labels, operand in zip(of_operands.split(","), operands):
        lengths |= {
            label: n for label, n in zip(labels, operand.shape) if lengths.get(label, 1) == 1
        }
    # A product whose operands have the same labels is only a sum, and no matmul.
    if len({frozenset(labels) for labels in of_operands.split(",")}) > 1:
        current.get().flops += 2 * math.prod(lengths.values())
    return made(tuple(lengths[label] for label in of_result), result_type(*operands), *operands)


# Asking about them


def result_type(*arrays: Any) -> np.dtype:
    return np.result_type(*(getattr(x, "dtype", x) for x in arrays))


def may_share_memory(a: PaperArray, b: PaperArray) -> bool:
    return (a if a.base is None else a.base) is (b if b.base is None else b.base)


shape = shape_of


def ndim(x: PaperArray) -> int:
    return x.ndim


def size(x: PaperArray) -> int:
    return x.size


def takes_16_bits() -> bool:
    """Whether ops get 16-bit arrays as they are stored, as they do on a GPU."""
    return current.get().device != "cpu"
