"""Elementwise ops that choose one value of several: relu, maximum, where, clip and tril.

The value that was not chosen has a gradient of 0, whatever gradient arrives, even an infinite one.
That is what makes `sqrt(relu(x))` safe where x is negative.
"""

from functools import partial
from typing import Any

import numpy as np

from ref3d.arrays import Array, is_float, namespace
from ref3d.errors import UsageError, UsageTypeError, whole_number
from ref3d.ops.elementwise import SENDS, elementwise, passing
from ref3d.ops.lookup import nonzero
from ref3d.ops.operands import as_tensors
from ref3d.ops.views import broadcast_to
from ref3d.tensor import ParallelTensor
from ref3d.tensor.library import implements
from ref3d.tensor.op import Context, custom_op

elementwise(".relu", lambda x: namespace(x).maximum(x, 0), x=lambda g, out: passing(g, out > 0))


def _if_chosen(g: Array, own: Array, other: Array, out: Array) -> Array:
    """Two values that tie share the gradient equally, as in JAX and PyTorch."""
    share = namespace(g).where(own == other, g / 2, g)
    return passing(share, own == out)


for _name in "maximum minimum fmax fmin".split():
    elementwise(
        _name,
        a=lambda g, a, b, out: _if_chosen(g, a, b, out),
        b=lambda g, a, b, out: _if_chosen(g, b, a, out),
    )


@custom_op("..., ..., ... -> ...")
def where(condition: Array, a: Array, b: Array) -> Array:
    return namespace(condition).where(condition, a, b)


@where.gradient("a")
def _(g: Array, condition: Array) -> Array:
    return passing(g, condition)


@where.gradient("b")
def _(g: Array, condition: Array) -> Array:
    return passing(g, ~condition)


@implements("where", SENDS)
def choose(condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None and y is None:
        return nonzero(condition)
    if x is None or y is None:
        raise UsageError("np.where takes a condition alone, or with both of the values to choose")
    anchor = next(each for each in (condition, x, y) if isinstance(each, ParallelTensor))
    condition, _ = as_tensors(condition, anchor)
    return where(condition.astype(bool), x, y)


@implements("clip", SENDS)
def clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> ParallelTensor:
    """A value that lies on a bound counts as inside, and keeps its whole gradient."""
    lower = a_min if min is None else min
    upper = a_max if max is None else max
    if lower is None and upper is None:
        return a.copy()
    if not isinstance(a, ParallelTensor):
        a, _ = as_tensors(a, lower if isinstance(lower, ParallelTensor) else upper)
    if lower is not None:
        a = raise_to(a, lower)
    if upper is not None:
        a = lower_to(a, upper)
    return a


@custom_op("..., ... -> ...")
def raise_to(x: Array, bound: Array) -> Array:
    return namespace(x).maximum(x, bound)


@custom_op("..., ... -> ...")
def lower_to(x: Array, bound: Array) -> Array:
    return namespace(x).minimum(x, bound)


for _op in raise_to, lower_to:
    _op.name = "clip"
    _op.gradient("x")(lambda g, x, out: passing(g, x == out))
    _op.gradient("bound")(lambda g, x, out: passing(g, x != out))


@implements("nan_to_num", SENDS)
def nan_to_num(
    x: ParallelTensor, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> ParallelTensor:
    if not is_float(x.dtype):
        return x.copy()
    largest = float(np.nextafter(x.dtype.type(np.inf), x.dtype.type(0)))
    x = where(x != x, nan, x)
    x = where(x == np.inf, largest if posinf is None else posinf, x)
    return where(x == -np.inf, -largest if neginf is None else neginf, x)


@implements("isclose", SENDS)
def isclose(
    a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> ParallelTensor:
    a, b = as_tensors(a, b)
    return _isclose(a, b, rtol=rtol, atol=atol, equal_nan=equal_nan)


@custom_op("..., ... -> ...")
def _isclose(a: Array, b: Array, *, rtol: float, atol: float, equal_nan: bool) -> Array:
    return namespace(a).isclose(a, b, rtol, atol, equal_nan)


# Triangles


@custom_op("... rows columns -> ... rows columns", linear="x")
def triangle(x: Array, *, k: int, lower: bool, ctx: Context) -> Array:
    return _keep_one_side(x, k, lower, ctx)


@triangle.gradient("x")
def _(g: Array, k: int, lower: bool, ctx: Context) -> Array:
    return _keep_one_side(g, k, lower, ctx)


def _keep_one_side(x: Array, k: int, lower: bool, ctx: Context) -> Array:
    """Which side of the diagonal an element is on depends on its *global* row and column."""
    xp = namespace(x)
    *_, rows, columns = ctx.slices("x")
    diagonal = xp.arange(columns.start, columns.stop) - xp.arange(rows.start, rows.stop)[:, None]
    return xp.where(diagonal <= k if lower else diagonal >= k, x, xp.zeros((), x.dtype))


def _triangle(m: ParallelTensor, k: int = 0, *, lower: bool) -> ParallelTensor:
    if m.ndim == 0:
        raise UsageTypeError("tril and triu need a vector or matrices, not a single number")
    if m.ndim == 1:
        m = broadcast_to(m, (len(m), len(m)))
    return triangle(m, k=whole_number("k", k), lower=lower)


implements("tril", "Nothing")(partial(_triangle, lower=True))
implements("triu", "Nothing")(partial(_triangle, lower=False))
