"""Elementwise ops and matmul. Each gradient stands beside its kernel, named after its operand."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ref3d.arrays import Array, as_matrix, namespace
from ref3d.sharding.rules import Rule
from ref3d.tensor.op import Op, custom_op


def _elementwise(
    name: str, kernel: Callable[..., Array], linear: str = "", **gradients: Callable[..., Array]
) -> Op:
    op = Op(kernel, Rule(", ".join(["..."] * len(gradients)) + " -> ...", linear=linear), name)
    for operand, function in gradients.items():
        op.gradient(operand)(function)
    return op


add: Op = _elementwise("add", lambda a, b: a + b, "a+b", a=lambda g: g, b=lambda g: g)
subtract: Op = _elementwise("subtract", lambda a, b: a - b, "a+b", a=lambda g: g, b=lambda g: -g)
multiply: Op = _elementwise(
    "multiply", lambda a, b: a * b, "a b", a=lambda g, b: g * b, b=lambda g, a: g * a
)
divide: Op = _elementwise(
    "divide", lambda a, b: a / b, "a", a=lambda g, b: g / b, b=lambda g, b, out: -g * out / b
)
# Adding the comparisons steers clear of 0 * inf where the base or the exponent is 0.
power: Op = _elementwise(
    "power",
    lambda a, b: a**b,
    a=lambda g, a, b: g * b * a ** (b - 1 + (b == 0)),
    b=lambda g, a, out: g * out * namespace(g).log(a + (a == 0)),
)
negative = _elementwise("negative", lambda x: -x, "x", x=lambda g: -g)
exp = _elementwise("exp", lambda x: namespace(x).exp(x), x=lambda g, out: g * out)
log = _elementwise("log", lambda x: namespace(x).log(x), x=lambda g, x: g / x)
sqrt = _elementwise("sqrt", lambda x: namespace(x).sqrt(x), x=lambda g, out: g / (2 * out))
absolute = _elementwise("abs", lambda x: abs(x), x=lambda g, x: g * namespace(x).sign(x))
relu = _elementwise("relu", lambda x: namespace(x).maximum(x, 0), x=lambda g, out: g * (out > 0))
tanh = _elementwise("tanh", lambda x: namespace(x).tanh(x), x=lambda g, out: g * (1 - out * out))

compare = Op(lambda a, b, *, how: how(a, b), Rule("..., ... -> ..."), "comparison")


@custom_op("... m k, ... k n -> ... m n", summed="k", linear="a b")
def matmul(a: Array, b: Array) -> Array:
    if b.ndim == 2:  # one large product is faster than a stack of small ones
        return (as_matrix(a) @ b).reshape(*a.shape[:-1], b.shape[-1])
    return a @ b


@matmul.gradient("a")
def _(g: Array, b: Array) -> Array:
    return g @ b.swapaxes(-1, -2)


@matmul.gradient("b")
def _(g: Array, a: Array, ctx: Any) -> Array:
    if len(ctx.shape("b")) == 2:
        return as_matrix(a).T @ as_matrix(g)
    return a.swapaxes(-1, -2) @ g


@Op
def cast(x: Array, *, dtype: np.dtype) -> Array:
    return x.astype(dtype)


@cast.gradient("x")
def _(g: Array) -> Array:
    return g
