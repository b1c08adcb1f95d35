"""y = x Wᵀ + b, with W of shape [out, in] cut one way or the other.

    column parallel   x: [... in]      W: [out/tp in]   ->  y: [... out/tp]    nothing is sent
    row parallel      x: [... in/tp]   W: [out in/tp]   ->  y: Partial, then one all-reduce

The first's output is the second's input, so a pair costs one all-reduce. Backward mirrors this:
the column layer's input gradient is Partial, and the row layer's needs nothing.

The features that are cut may be several dims, such as (heads, head_dim). The first is then cut,
so that a rank always holds whole heads.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, ClassVar, Self

import numpy as np

from ref3d.arrays import Array, as_matrix, column_sums
from ref3d.errors import UsageError
from ref3d.nn.module import Module, Parameter
from ref3d.sharding.placements import Placement, Replicate, Shard
from ref3d.sharding.rules import Rule
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.tensor.arguments import check_shape
from ref3d.tensor.op import Op
from ref3d.tensor.random import Key


@Op
def linear(x: Array, weight: Array, bias: Array, *, ins: int, outs: int) -> Array:
    """`weight` has `outs` dims of outputs and then `ins` dims of inputs, with which `x` ends."""
    y = as_matrix(x, -ins) @ as_matrix(weight, outs).T
    if bias is not None:
        y += bias.reshape(bias.size)
    return y.reshape(x.shape[:-ins] + weight.shape[:outs])


@linear.gradient("x")
def _(g: Array, weight: Array, outs: int) -> Array:
    grad = as_matrix(g, -outs) @ as_matrix(weight, outs)
    return grad.reshape(g.shape[:-outs] + weight.shape[outs:])


@linear.gradient("weight")
def _(g: Array, x: Array, ins: int, outs: int) -> Array:
    grad = as_matrix(g, -outs).T @ as_matrix(x, -ins)
    return grad.reshape(g.shape[-outs:] + x.shape[-ins:])


@linear.gradient("bias")
def _(g: Array, outs: int) -> Array:
    return column_sums(as_matrix(g, -outs)).reshape(g.shape[-outs:])


@lru_cache
def _rule(ins: int, outs: int, has_bias: bool) -> Rule:
    i, o = (" ".join(f"{name}{n}" for n in range(k)) for name, k in (("in", ins), ("out", outs)))
    # With a bias, the inputs may not be split: every rank would add it to its term.
    return Rule(f"... {i}, {o} {i}, {o} -> ... {o}", summed="" if has_bias else i)


def project(x: Any, weight: ParallelTensor, bias: Any = None, ins: int = 1) -> ParallelTensor:
    outs = weight.ndim - ins
    rule = _rule(ins, outs, bias is not None)
    return linear.apply(rule, [x, weight, bias], {"ins": ins, "outs": outs})


def as_tensor(x: Any, mesh: Mesh) -> ParallelTensor:
    """Layers also take a plain array that every rank holds."""
    return x if isinstance(x, ParallelTensor) else ParallelTensor.from_dense(x, mesh)


def same_cut(x: Any, axis: str, dims: int) -> Placement:
    """`x`'s placement on `axis` if that cuts one of its first `dims` dims, else Replicate.

    A layer that answers in this placement supports sequence parallelism (Korthikanti et al.
    2022): its all-reduce becomes an all-gather on the way in and a reduce-scatter on the way out.
    """
    placement = x.placements.get(axis) if isinstance(x, ParallelTensor) else None
    return placement if isinstance(placement, Shard) and placement.dim < dims else Replicate()


class _ParallelLinear(Module):
    _cut: ClassVar[int]  # the dim of the weight that is sharded

    def __init__(
        self,
        mesh: Mesh,
        in_features: int | Sequence[int],
        out_features: int | Sequence[int],
        *,
        bias: bool = True,
        seed: Key | None = None,
        std: float | None = None,
        dtype: Any = np.float32,
        requires_grad: bool = True,
        axis: str = "tp",
    ) -> None:
        """Draw the weight from `seed`, with deviation `std` or 1/√in. The bias starts at 0."""
        ins, outs = check_shape(in_features), check_shape(out_features)
        if len(outs if self._cut else ins) != 1 or not ins or not outs:
            raise UsageError(f"only the features that {type(self).__name__} cuts may be a tuple")
        std = max(1, math.prod(ins)) ** -0.5 if std is None else std
        kind: dict[str, Any] = {"dtype": dtype, "requires_grad": requires_grad}
        cut, like_rows = {axis: Shard(self._cut)}, {} if self._cut else {axis: Shard(0)}
        self.axis = axis
        self.weight = Parameter.normal(outs + ins, mesh, cut, std=std, seed=seed, **kind)
        self.bias = Parameter.full(outs, 0, mesh, like_rows, **kind) if bias else None

    @classmethod
    def from_dense(
        cls,
        weight: Any,
        mesh: Mesh,
        bias: Any = None,
        *,
        requires_grad: bool = True,
        axis: str = "tp",
    ) -> Self:
        """Each rank keeps its part of the full [out, in] weight, and of the full bias."""
        return cls._adopt(ParallelTensor.from_dense, weight, mesh, bias, requires_grad, axis)

    @classmethod
    def from_local(
        cls,
        weight: Any,
        mesh: Mesh,
        bias: Any = None,
        *,
        requires_grad: bool = True,
        axis: str = "tp",
    ) -> Self:
        """Each rank brings its own shard. A row-parallel layer's bias is always whole."""
        return cls._adopt(ParallelTensor.from_local, weight, mesh, bias, requires_grad, axis)

    @classmethod
    def _adopt(
        cls, make: Any, weight: Any, mesh: Mesh, bias: Any, requires_grad: bool, axis: str
    ) -> Self:
        shape, bias_shape = np.shape(weight), None if bias is None else np.shape(bias)
        if len(shape) < 2 or bias_shape not in (None, shape[:1] if cls._cut else shape[:-1]):
            raise UsageError(
                f"{cls.__name__} needs a weight of shape [out, in] and a bias of shape [out] or "
                f"None, not {shape} and {bias_shape}"
            )
        layer = cls.__new__(cls)
        layer.axis, layer.bias = axis, None
        layer.weight = Parameter(
            make(weight, mesh, {axis: Shard(cls._cut)}), requires_grad=requires_grad
        )
        if bias is not None:
            vector = make(bias, mesh, {} if cls._cut else {axis: Shard(0)})
            layer.bias = Parameter(vector, requires_grad=requires_grad)
            layer.bias.decays = False
        return layer


class ColumnParallelLinear(_ParallelLinear):
    """Each rank computes some of the outputs, from all of the inputs."""

    _cut = 0

    def forward(self, x: Any) -> ParallelTensor:
        x = as_tensor(x, self.weight.mesh).redistribute({self.axis: Replicate()})
        return project(x, self.weight, self.bias)


class RowParallelLinear(_ParallelLinear):
    """Each rank computes its inputs' share of all the outputs, and the shares are summed."""

    _cut = 1

    def forward(self, x: Any, output: Placement | None = None) -> ParallelTensor:
        """`output=Shard(dim)` sums by reduce-scatter, as sequence parallelism does."""
        terms = project(as_tensor(x, self.weight.mesh), self.weight, ins=self.weight.ndim - 1)
        y = terms.redistribute({self.axis: output or Replicate()})
        return y if self.bias is None else y + self.bias  # after the sum, so that it counts once
