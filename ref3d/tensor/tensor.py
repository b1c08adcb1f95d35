"""`ParallelTensor`: a local array, a global shape, and a placement on each mesh axis.

All ranks make the same calls, and every call speaks of the global tensor. Only `local` differs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from operator import eq, ge, gt, le, lt, ne
from typing import Any, TypeAlias

import numpy as np

from ref3d.arrays import Array, Shape, is_float
from ref3d.errors import OutOfRangeError, UsageError, UsageTypeError, whole_number
from ref3d.sharding.drawing import SMALL, Drawing, small_values
from ref3d.sharding.geometry import (
    Sharding,
    Slices,
    check_placements,
    format_slices,
    sharding_of_shards,
)
from ref3d.sharding.placements import Partial, Placement, Replicate, positive_dim
from ref3d.sharding.rules import Rule
from ref3d.sharding.views import plan_reshape, plan_slice
from ref3d.tensor import arithmetic, reductions, views
from ref3d.tensor.arguments import (
    Placements,
    as_numbers,
    as_sequence,
    check_dtype,
    check_mesh,
    check_shape,
)
from ref3d.tensor.autograd import Backward, Gradient, Leaf, Origin, summed
from ref3d.tensor.mesh import Mesh
from ref3d.tensor.op import Op
from ref3d.tensor.operators import comparison, operators
from ref3d.tensor.redistribute import redistribute

Dims: TypeAlias = int | Sequence[int] | None


class ParallelTensor:
    """Make one with `from_dense`, `from_local` or `zeros`."""

    local: Array  # this rank's shard, copy or term
    mesh: Mesh
    dtype: np.dtype
    name = ""  # for traces and drawings
    sharding: Sharding
    origin: Origin | None  # where gradients go; None if none is needed

    __array_ufunc__ = None  # makes `array @ tensor` ours to answer

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise UsageTypeError("make a ParallelTensor with from_dense, from_local or zeros")

    @staticmethod
    def wrap(
        local: Array, mesh: Mesh, sharding: Sharding, origin: Origin | None = None
    ) -> ParallelTensor:
        x = object.__new__(ParallelTensor)
        x.local, x.mesh, x.dtype = local, mesh, local.dtype
        x.sharding, x.origin = sharding, origin
        return x

    @staticmethod
    def from_dense(
        array: Any,
        mesh: Mesh | None = None,
        placements: Placements = None,
        *,
        requires_grad: bool = False,
        name: str = "",
    ) -> ParallelTensor:
        """Each rank copies its part of `array`, which all of them hold. Nothing is sent."""
        mesh, array = check_mesh(mesh, placements), as_numbers(array)
        sharding = Sharding.of(array.shape, mesh.axes, placements)
        local = mesh.to_device(array[sharding.slices(mesh.position)]).copy()
        if any(p == Partial() and at > 0 for p, at in zip(sharding.placements, mesh.position)):
            local[...] = 0
        return ParallelTensor.wrap(local, mesh, sharding)._made("from_dense", name, requires_grad)

    @staticmethod
    def from_local(
        local: Any,
        mesh: Mesh,
        placements: Placements = None,
        *,
        requires_grad: bool = False,
        name: str = "",
    ) -> ParallelTensor:
        """Adopt each rank's array, uncopied. The ranks swap shapes to find the global one."""
        mesh = check_mesh(mesh, placements)
        local, named = mesh.to_device(as_numbers(local)), check_placements(mesh.axes, placements)
        axes = _shared_axes(mesh, named)
        kinds = {axis: type(named.get(axis, Replicate())).__name__ for axis in axes}
        agreed = {"dtype": str(local.dtype), "placements": tuple(kinds.values())}
        shapes = mesh.group(*axes).share("from_local", local.shape, **agreed)
        by_coords = dict(zip(mesh._peers(axes).values(), shapes))
        sharding = sharding_of_shards(by_coords, mesh.axes, placements)
        return ParallelTensor.wrap(local, mesh, sharding)._made("from_local", name, requires_grad)

    @staticmethod
    def zeros(
        shape: int | Sequence[int],
        mesh: Mesh | None = None,
        placements: Placements = None,
        *,
        dtype: Any = np.float64,
        requires_grad: bool = False,
        name: str = "",
    ) -> ParallelTensor:
        mesh = check_mesh(mesh, placements)
        sharding = Sharding.of(check_shape(shape), mesh.axes, placements)
        local = mesh.xp.zeros(sharding.local_shape(mesh.position), check_dtype(dtype))
        return ParallelTensor.wrap(local, mesh, sharding)._made("zeros", name, requires_grad)

    def _made(self, how: str, name: str, requires_grad: bool) -> ParallelTensor:
        self.name, self.requires_grad = str(name), requires_grad
        if recorder := self.mesh.recorder:
            recorder.add("tensor", how, result=self._described(), lines=recorder.lines())
        return self

    def _described(self, role: str = "") -> dict[str, Any]:
        return self.mesh._describe(self.name or role, self.local, self.sharding)

    # Layout

    @property
    def shape(self) -> Shape:
        return self.sharding.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return self.sharding.numel()

    @property
    def placements(self) -> dict[str, Placement]:
        return self.sharding.by_axis()

    @property
    def slices(self) -> Slices:
        """The part of the global tensor that `local` stands for."""
        return self.sharding.slices(self.mesh.position)

    def redistribute(self, placements: Placements) -> ParallelTensor:
        """The same tensor under other placements. Axes that are left out keep theirs."""
        target = self.sharding.updated(placements or {})
        return self if target is self.sharding else self.moved_to(target, "the code asks for it")

    def moved_to(self, target: Sharding, why: str) -> ParallelTensor:
        if self.local.shape != (expected := self.sharding.local_shape(self.mesh.position)):
            raise UsageError(
                f"local has been given shape {self.local.shape}, but this rank's part is "
                f"{expected}; make a new tensor with from_local"
            )
        if target is self.sharding:
            return self
        local = redistribute(self.local, self.sharding, target, self.mesh, why, self.name)
        moved = ParallelTensor.wrap(local, self.mesh, target, self.origin)
        moved.name = self.name
        return moved

    def to_dense(self) -> np.ndarray:
        """The whole tensor, as a new NumPy array on every rank."""
        whole = self.moved_to(
            Sharding.of(self.shape, self.mesh.axes, {}), "to_dense needs it all"
        ).local
        return self.mesh.to_host(whole.copy() if whole is self.local else whole)

    def __repr__(self) -> str:
        holds = "holds a term of" if Partial() in self.sharding.placements else "holds"
        return (
            f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype}, "
            f"placements={self.placements}, rank {self.mesh.comm.rank} {holds} "
            f"{format_slices(self.slices)}{', requires_grad=True' * self.requires_grad})"
        )

    def draw(self) -> Drawing:
        """Who holds what, with the numbers if they are few. All ranks call it together."""
        axes = _shared_axes(self.mesh, self.placements)
        values = self.mesh.group(*axes).share("draw", small_values(self.local, self.numel()))
        return Drawing.of_tensor(
            self.name, self.sharding, dict(zip(self.mesh._peers(axes), values))
        )

    def _repr_html_(self) -> str:
        """As `draw`, but with this rank's numbers alone, since showing must not communicate."""
        held: dict[int, Any] = dict.fromkeys(range(self.mesh.comm.size))
        if self.numel() <= SMALL:
            held[self.mesh.comm.rank] = small_values(self.local, self.numel())
        return Drawing.of_tensor(self.name, self.sharding, held)._repr_html_()

    # Autograd

    @property
    def requires_grad(self) -> bool:
        return self.origin is not None

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if value and not is_float(self.dtype):
            raise UsageTypeError(f"only floats have gradients; convert this {self.dtype} first")
        self.origin = (self.origin or Leaf(self.sharding)) if value else None

    def _needing_grad(self, value: bool) -> ParallelTensor:
        self.requires_grad = value
        return self

    @property
    def grad(self) -> ParallelTensor | None:
        """The sum of the gradients so far. It is Partial where ranks each saw part of the work."""
        grad = getattr(self.origin, "grad", None) if self._is_weight() else None
        if grad is None:
            return None
        tensor = ParallelTensor.wrap(grad.local, self.mesh, grad.sharding)
        tensor.name = self.name and f"{self.name}.grad"
        return tensor

    @grad.setter
    def grad(self, value: ParallelTensor | None) -> None:
        if isinstance(self.origin, Leaf):
            self.origin.grad = None if value is None else self._as_gradient(value)
        elif value is not None:
            raise UsageError("only a tensor that was made with requires_grad=True has a grad")

    def _is_weight(self) -> bool:
        """Whether this tensor was made with requires_grad, rather than computed or moved."""
        origin = self.origin
        return isinstance(origin, Leaf) and origin.is_weight and origin.sharding is self.sharding

    def _as_gradient(self, value: Any) -> Gradient:
        if not isinstance(value, ParallelTensor):
            value = ParallelTensor.from_dense(value, self.mesh)
        if value.shape != self.shape or not value.mesh.same_as(self.mesh):
            raise UsageError(
                f"a gradient needs its tensor's shape {self.shape} and {self.mesh}, "
                f"not {value.shape} and {value.mesh}"
            )
        value = value.astype(self.dtype)
        return Gradient(value.local, value.sharding)

    def backward(self, gradient: Any = None) -> None:
        """Add to the `grad` of every tensor that this one was computed from."""
        if self.origin is None:
            raise UsageError("backward needs a tensor computed from one with requires_grad=True")
        if gradient is not None:
            seed = self._as_gradient(gradient)
        elif self.numel() == 1:
            seed = Gradient(self.mesh.xp.ones_like(self.local), summed(self.sharding))
        else:
            raise UsageError(
                f"backward needs a single value, not shape {self.shape}; "
                "call .sum().backward(), or pass a gradient of that shape"
            )
        Backward(self.origin, seed, self.mesh).run()

    def detach(self) -> ParallelTensor:
        """The same values, cut off from autograd."""
        return ParallelTensor.wrap(self.local, self.mesh, self.sharding)

    # Arithmetic

    def add(self, other: Any) -> ParallelTensor:
        return self + other

    __add__, __radd__, __iadd__ = operators(arithmetic.add)
    __sub__, __rsub__, __isub__ = operators(arithmetic.subtract)
    __mul__, __rmul__, __imul__ = operators(arithmetic.multiply)
    __truediv__, __rtruediv__, __itruediv__ = operators(arithmetic.divide)
    __pow__, __rpow__, __ipow__ = operators(arithmetic.power)
    __lt__, __le__, __gt__, __ge__ = map(comparison, (lt, le, gt, ge))
    __eq__, __ne__ = comparison(eq), comparison(ne)
    __hash__ = object.__hash__

    def __neg__(self) -> ParallelTensor:
        return arithmetic.negative(self)

    def matmul(self, other: Any) -> ParallelTensor:
        """As `np.matmul`: a vector counts as one row on the left, and one column on the right."""
        if not isinstance(other, ParallelTensor):
            other = ParallelTensor.from_dense(other, self.mesh)
        if other.ndim == 1 and self.ndim:
            product = self.matmul(other[:, None])
            return product.reshape(product.shape[:-1])
        if self.ndim == 1:
            product = arithmetic.matmul(self[None], other)
            return product.reshape(product.shape[:-2] + product.shape[-1:])
        return arithmetic.matmul(self, other)

    __matmul__ = matmul

    def __rmatmul__(self, other: Any) -> ParallelTensor:
        return ParallelTensor.from_dense(other, self.mesh).matmul(self)

    def exp(self) -> ParallelTensor:
        return arithmetic.exp(self)

    def log(self) -> ParallelTensor:
        return arithmetic.log(self)

    def sqrt(self) -> ParallelTensor:
        return arithmetic.sqrt(self)

    def abs(self) -> ParallelTensor:
        return arithmetic.absolute(self)

    __abs__ = abs

    def relu(self) -> ParallelTensor:
        return arithmetic.relu(self)

    def tanh(self) -> ParallelTensor:
        return arithmetic.tanh(self)

    def astype(self, dtype: Any) -> ParallelTensor:
        if (dtype := check_dtype(dtype)) == self.dtype:
            return self
        rule = Rule("... -> ...", linear="x" if is_float(dtype) else "")
        return arithmetic.cast.apply(rule, [self], {"dtype": dtype})

    # Reductions

    def sum(self, dim: Dims = None, keepdims: bool = False) -> ParallelTensor:
        return self._reduce(reductions.total, "summed", dim, keepdims)

    def mean(self, dim: Dims = None, keepdims: bool = False) -> ParallelTensor:
        count = math.prod(self.shape[each] for each in self._dims(dim))
        return self._reduce(reductions.total, "summed", dim, keepdims, count=count)

    def max(self, dim: Dims = None, keepdims: bool = False) -> ParallelTensor:
        return self._reduce(reductions.maximum, "combined", dim, keepdims)

    def argmax(self, dim: int | None = None, keepdims: bool = False) -> ParallelTensor:
        return self._reduce(reductions.argmax, "combined", dim, keepdims)

    def softmax(self, dim: int) -> ParallelTensor:
        dims = self._dims(dim)
        rule = reductions.rule_along(self.ndim, dims, "whole")
        return reductions.softmax.apply(rule, [self], {"dims": dims})

    def _reduce(self, op: Op, how: str, dim: Dims, keep: bool, **options: Any) -> ParallelTensor:
        dims = self._dims(dim)
        if how == "combined" and any(self.shape[each] == 0 for each in dims):
            raise UsageError(f"cannot take the {op.name} along an empty dim of shape {self.shape}")
        rule = reductions.rule_along(self.ndim, dims, how)
        result = op.apply(rule, [self], {"dims": dims, **options})
        kept = [1 if each in dims else length for each, length in enumerate(self.shape)]
        return result.reshape(kept) if keep else result

    def _dims(self, dim: Dims) -> tuple[int, ...]:
        given = range(self.ndim) if dim is None else as_sequence(dim)
        dims = tuple(positive_dim(each, self.ndim) for each in given)
        if len(set(dims)) < len(dims):
            raise UsageError(f"{dim} names a dim twice")
        return dims

    # Views

    def permute(self, *dims: Any) -> ParallelTensor:
        order = self._dims(dims[0] if len(dims) == 1 else dims)
        if len(order) != self.ndim:
            raise UsageError(f"permute must name each of the {self.ndim} dims once, not {order}")
        return views.permute.apply(views.permute_rule(order), [self], {"order": order})

    def transpose(self, a: int, b: int) -> ParallelTensor:
        order, a, b = list(range(self.ndim)), positive_dim(a, self.ndim), positive_dim(b, self.ndim)
        order[a], order[b] = b, a
        return self.permute(order)

    @property
    def T(self) -> ParallelTensor:
        return self.permute(range(self.ndim)[::-1])

    def reshape(self, *shape: Any) -> ParallelTensor:
        lengths = as_sequence(shape[0]) if len(shape) == 1 else shape
        plan = plan_reshape(self.sharding, views.parse_shape(lengths, self.shape))
        local_shape = plan.result.local_shape(self.mesh.position)
        return views.reshape.apply(plan, [self], {"local_shape": local_shape})

    def narrow(self, dim: int, start: int, length: int) -> ParallelTensor:
        """`length` elements along `dim`, from `start` on. Nothing is sent."""
        dim, length = positive_dim(dim, self.ndim), whole_number("length", length, 0)
        first = start + self.shape[dim] if whole_number("start", start) < 0 else start
        if first < 0 or first + length > self.shape[dim]:
            raise OutOfRangeError(
                f"cannot narrow dim {dim} of shape {self.shape} to {length} elements from {start}; "
                f"they must lie within its {self.shape[dim]}"
            )
        return self[(slice(None),) * dim + (slice(first, first + length),)]

    def __getitem__(self, index: Any) -> ParallelTensor:
        picked, shape = views.parse_index(index, self.shape)
        taken = views.take.apply(plan_slice(self.sharding, picked), [self], {"picked": picked})
        return taken if taken.shape == shape else taken.reshape(shape)

    def __iter__(self) -> Iterator[ParallelTensor]:
        return (self[row] for row in range(self.shape[positive_dim(0, self.ndim)]))

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise UsageTypeError(
            "a ParallelTensor is spread over ranks, so it is no array or truth value by itself; "
            "call to_dense() on every rank, or take this rank's .local"
        )

    __bool__ = __float__ = __array__


def _shared_axes(mesh: Mesh, placements: Mapping[str, Placement]) -> tuple[str, ...]:
    """Pipeline stages run different code, so they take no part unless the tensor spans them."""
    return tuple(a for a in mesh.shape if a != "pp" or placements.get(a) not in (None, Replicate()))
