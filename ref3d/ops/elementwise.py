"""Elementwise ops. Any dim may be split, since no element looks at another.

A pending sum is different. It passes only through an op that is linear in it: -(a + b) is -a + -b,
but exp(a + b) is not exp(a) + exp(b). So `exp` of a Partial tensor must all-reduce first.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ref3d.arrays import Array, is_float, namespace
from ref3d.sharding.rules import Rule
from ref3d.tensor import ParallelTensor
from ref3d.tensor.arguments import check_dtype
from ref3d.tensor.library import implements
from ref3d.tensor.op import Op


def _elementwise(
    name: str, kernel: Callable[..., Array], *, linear: str = "", **gradients: Callable[..., Array]
) -> Op:
    """Each of `gradients` is named after its operand, and turns the result's `g` into its own."""
    dims = ", ".join("..." for _ in gradients) + " -> ..."
    op = Op(kernel, Rule(dims, linear=linear), name)
    for operand, function in gradients.items():
        op.gradient(operand)(function)
    return implements(name)(op)


add = _elementwise(
    "add",
    lambda a, b: a + b,
    linear="a+b",  # both must be pending, or else each rank would add the whole of the other
    a=lambda g: g,
    b=lambda g: g,
)
subtract = _elementwise(
    "subtract",
    lambda a, b: a - b,
    linear="a+b",
    a=lambda g: g,
    b=lambda g: -g,
)
multiply = _elementwise(
    "multiply",
    lambda a, b: a * b,
    linear="a b",  # either, but not both at once
    a=lambda g, b: g * b,
    b=lambda g, a: g * a,
)
divide = _elementwise(
    "divide",
    lambda a, b: a / b,
    linear="a",
    a=lambda g, b: g / b,
    b=lambda g, b, out: -g * out / b,
)
power = _elementwise(
    "power",
    lambda a, b: a**b,
    # Adding the comparisons steers clear of 0 * inf where the base or the exponent is 0.
    a=lambda g, a, b: g * b * a ** (b - 1 + (b == 0)),
    b=lambda g, a, out: g * out * namespace(g).log(a + (a == 0)),
)
negative = _elementwise("negative", lambda x: -x, linear="x", x=lambda g: -g)
exp = _elementwise("exp", lambda x: namespace(x).exp(x), x=lambda g, out: g * out)
log = _elementwise("log", lambda x: namespace(x).log(x), x=lambda g, x: g / x)
sqrt = _elementwise("sqrt", lambda x: namespace(x).sqrt(x), x=lambda g, out: g / (2 * out))
absolute = _elementwise("abs", lambda x: abs(x), x=lambda g, x: g * namespace(x).sign(x))
relu = _elementwise("relu", lambda x: namespace(x).maximum(x, 0), x=lambda g, out: g * (out > 0))
tanh = _elementwise("tanh", lambda x: namespace(x).tanh(x), x=lambda g, out: g * (1 - out * out))

compare = Op(lambda a, b, *, how: how(a, b), Rule("..., ... -> ..."), "comparison")
implements("compare")(compare)


@Op
def cast(x: Array, *, dtype: np.dtype) -> Array:
    return x.astype(dtype)


@cast.gradient("x")
def _(g: Array) -> Array:
    return g


@implements("astype")
def _astype(x: ParallelTensor, dtype: Any) -> ParallelTensor:
    dtype = check_dtype(dtype)
    if dtype == x.dtype:
        return x
    rule = Rule("... -> ...", linear="x" if is_float(dtype) else "")  # rounding is not linear
    return cast.apply(rule, [x], {"dtype": dtype})
