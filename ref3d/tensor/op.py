"""An op is a local kernel, a sharding rule, and a gradient function for each operand.

    @custom_op("..., ... -> ...", linear="a b")
    def multiply(a, b):
        return a * b

    @multiply.gradient("a")
    def _(g, b):
        return g * b

Calling one brings the operands to placements that the rule allows, runs the kernel on the local
arrays, and puts on the tape exactly the values that the gradient functions name.
"""

from __future__ import annotations

import contextlib
import inspect
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

import ref3d.tensor.tensor as tensors  # that module imports this one, so take no names from it
from ref3d.arrays import Array, Shape, as_matrix, column_sums, is_float, widen
from ref3d.errors import UsageError, UsageTypeError, check_choice
from ref3d.sharding import rules
from ref3d.sharding.geometry import Sharding, Slices
from ref3d.sharding.moves import route
from ref3d.sharding.rules import UNKNOWN, Plan, Rule
from ref3d.tensor.autograd import Edge, Node, recording, selective, setting
from ref3d.tensor.recipe import GradientSpec, Kind, recipe_for
from ref3d.tensor.tracing import trace_op

if TYPE_CHECKING:
    from ref3d.comm.communicator import Communicator
    from ref3d.tensor.mesh import Mesh
    from ref3d.tensor.tensor import ParallelTensor

Function = TypeVar("Function", bound=Callable[..., Any])

_explicit: ContextVar[bool] = ContextVar("explicit", default=False)


def explicit() -> contextlib.AbstractContextManager[None]:
    """Inside this block, an op whose operands would have to be sent somewhere raises instead."""
    return setting(_explicit, True)


@dataclass(slots=True)
class Context:
    """Where a kernel is running. A kernel or a gradient function gets it by naming `ctx`."""

    _mesh: Mesh
    _names: tuple[str, ...]
    _plan: Plan
    needs_grad: bool  # whether backward may follow

    @property
    def recompute(self) -> bool:
        """Whether to compute large, cheap values again in backward, rather than keep them."""
        return selective.get()

    @property
    def comm(self) -> Communicator:
        """The ranks that share the rule's `combined` dims."""
        return self._mesh.group(*self._plan.combined_axes)

    def require(self, holds: Array, exception: Exception) -> None:
        """Raise `exception` unless `holds`. On a GPU that waits until a result is next read."""
        if not isinstance(exception, Exception):
            raise UsageTypeError(f"require takes an exception, such as ValueError({exception!r})")
        self._mesh.comm.endpoint.device.require(holds, exception)

    def shape(self, operand: str) -> Shape:
        """An operand's global shape."""
        return self._operand_sharding(operand).shape

    def slices(self, operand: str) -> Slices:
        """The part of an operand that this rank's local array is."""
        return self._operand_sharding(operand).slices(self._mesh.position)

    def _operand_sharding(self, operand: str) -> Sharding:
        check_choice("operand", operand, self._names)
        return self._plan.operands[self._names.index(operand)] or Sharding((), (), ())


class Op:
    """A function of tensors. The kernel's positional parameters are the operands, and its
    keyword-only ones are options. It returns the local result, or that and a dict of extras.
    """

    def __init__(
        self, kernel: Callable[..., Any], rule: Rule | None = None, name: str = ""
    ) -> None:
        parameters = inspect.signature(kernel).parameters.values()
        self.name = name or kernel.__name__.lstrip("_")
        self.__doc__ = kernel.__doc__
        self._kernel, self._rule = kernel, rule
        self._operands = tuple(p.name for p in parameters if p.kind != p.KEYWORD_ONLY)
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._takes_context = any(p.name == "ctx" for p in parameters)
        self._gradients: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {}

    def __repr__(self) -> str:
        return f"<op {self.name}({', '.join(self._operands)})>"

    def gradient(self, operand: str) -> Callable[[Function], Function]:
        """Decorate the function that turns the result's gradient into this operand's.

        Its first parameter is the local gradient. The others are filled in by name: operands,
        options, the kernel's extras, `out` for the result, and `ctx`. Broadcasting is undone.
        """
        check_choice(f"operand of {self.name}", operand, self._operands)

        def register(function: Function) -> Function:
            self._gradients[operand] = function, tuple(inspect.signature(function).parameters)[1:]
            return function

        return register

    def __call__(self, *operands: Any, **options: Any) -> ParallelTensor:
        assert self._rule is not None
        return self.apply(self._rule, operands, options)

    def apply(
        self, rule: Rule | Plan, operands: Sequence[Any], options: dict[str, Any]
    ) -> ParallelTensor:
        """Run under this rule, or under a finished plan."""
        mesh, operands, kinds = self._on_one_mesh(operands)
        try:
            recipe = recipe_for(rule, self._operands, mesh.position, *kinds)
        except UsageError as error:
            raise UsageError(f"{self.name}: {error}") from None
        if recipe.must_move:
            operands = list(map(self._fit, self._operands, operands, recipe.plan.operands))
        recorded = bool(recipe.gradients) and recording.get()
        context = Context(mesh, self._operands, recipe.plan, recorded)

        if self._takes_context:
            options = options | {"ctx": context}
        began = time.time() if mesh.recorder else None
        arrays = [widen(x.local) if kind else x for x, kind in zip(operands, kinds)]
        out = self._kernel(*arrays, **options)
        out, extras = out if isinstance(out, tuple) else (out, {})
        out = mesh.xp.asarray(out)
        if recipe.half is not None and out.itemsize == 4 and "dtype" not in options:
            out = _narrow(out, recipe.half)
            extras = {name: _narrow(value, recipe.half) for name, value in extras.items()}
        result = recipe.plan.result
        if out.shape != recipe.local_shape:
            result = self._complete(result, out.shape, mesh)

        node = None
        if recorded and is_float(out.dtype):
            values = {**self._defaults, **options, **extras, "out": out, "ctx": context}
            values.update(zip(self._operands, operands))
            edges = [self._edge(spec, values) for spec in recipe.gradients]
            node = Node(result, edges, is_weight=recipe.is_view and edges[0].source.is_weight)
        y = tensors.ParallelTensor.wrap(out, mesh, result, node)
        if began:
            given = {k: x for k, x, kind in zip(self._operands, operands, kinds) if kind}
            trace_op(self.name, began, given, y)
        return y

    def _on_one_mesh(self, operands: Sequence[Any]) -> tuple[Mesh, Sequence[Any], list[Kind]]:
        """The mesh, the operands and their kinds. A plain array becomes a replicated tensor."""
        tensor, mesh, has_arrays = tensors.ParallelTensor, None, False
        kinds: list[Kind] = []
        for x in operands:
            if not isinstance(x, tensor):
                kinds.append(None)
                has_arrays |= type(x) not in _SCALARS
                continue
            kinds.append((x.sharding, x.dtype, x.origin is not None))
            mesh = mesh or x.mesh
            if x.mesh is not mesh and not x.mesh.same_as(mesh):
                raise UsageError(
                    f"{self.name} got tensors on two meshes, {mesh} and {x.mesh}; "
                    "pass one mesh to both when you make them"
                )
        if len(kinds) != len(self._operands) or mesh is None:
            raise UsageTypeError(
                f"{self.name} takes the operands ({', '.join(self._operands)}), of which at least "
                f"one is a ParallelTensor, not ({', '.join(type(x).__name__ for x in operands)})"
            )
        if not has_arrays:
            return mesh, operands, kinds
        ready = [kind or type(x) in _SCALARS for x, kind in zip(operands, kinds)]
        return self._on_one_mesh(
            [x if as_is else tensor.from_dense(x, mesh) for x, as_is in zip(operands, ready)]
        )

    def _fit(self, name: str, x: Any, needed: Sharding | None) -> Any:
        if needed is None or x.sharding is needed:
            return x
        moves = [move for move in route(x.sharding, needed) if move.communicates]
        if moves and _explicit.get():
            before = x.sharding.by_axis()
            change = {axis: p for axis, p in needed.by_axis().items() if p != before[axis]}
            raise UsageError(
                f"{self.name} would need a hidden {moves[0].kind}, which explicit() forbids. "
                f"Its operand {name}\n  is laid out as {x.sharding}\n  but must be    {needed}\n"
                f"Call .redistribute({change}) on it first."
            )
        return x.moved_to(needed, f"{self.name} cannot work on its operand {name} as it lies")

    def _complete(self, result: Sharding, local_shape: Shape, mesh: Mesh) -> Sharding:
        """Fill in the lengths that the rule leaves to the kernel."""
        if UNKNOWN in result.shape and len(local_shape) == len(result.shape):
            shape = tuple(n if old == UNKNOWN else old for old, n in zip(result.shape, local_shape))
            result = Sharding(shape, result.axes, result.placements)
        if local_shape != result.local_shape(mesh.position):
            raise UsageError(
                f"the kernel of {self.name} returned shape {local_shape}, but its rule gives "
                f"this rank {result.local_shape(mesh.position)}; correct the one or the other"
            )
        return result

    def _edge(self, spec: GradientSpec, values: dict[str, Any]) -> Edge:
        name = self._operands[spec.operand]
        if name not in self._gradients:
            raise UsageError(
                f"{self.name} has no gradient for its operand {name}; "
                f"add one with @{self.name}.gradient({name!r}), or detach the operand"
            )
        function, needs = self._gradients[name]
        try:
            saved = {need: values[need] for need in needs}
        except KeyError as missing:
            raise UsageError(
                f"the gradient of {self.name} asks for {missing}; it can name "
                f"{', '.join(values)}, or an extra that the kernel returns"
            ) from None
        call = partial(self._differentiate, function, spec)
        return Edge(values[name].origin, spec.sharding, call, saved)

    def _differentiate(
        self, function: Any, spec: GradientSpec, g: Array, saved: dict[str, Any]
    ) -> Array:
        grad = function(widen(g), **{name: _load(value) for name, value in saved.items()})
        if grad.shape != spec.local_shape:
            grad = self._unbroadcast(grad, spec.local_shape)
        return grad if grad.dtype is spec.dtype else grad.astype(spec.dtype, copy=False)

    def _unbroadcast(self, grad: Array, shape: Shape) -> Array:
        """Sum over the dims that broadcasting added to an operand, or stretched."""
        added = grad.ndim - len(shape)
        if added < 0 or any(n not in (1, m) for n, m in zip(shape, grad.shape[added:])):
            raise UsageError(
                f"a gradient function of {self.name} returned shape {grad.shape}, "
                f"but its operand's local shape is {shape}"
            )
        if added:
            grad = column_sums(as_matrix(grad, added)).reshape(grad.shape[added:])
        stretched = tuple(dim for dim, n in enumerate(shape) if n != grad.shape[dim])
        return grad.sum(stretched).reshape(shape) if stretched else grad


_SCALARS = frozenset({bool, int, float, complex, type(None)})


def _load(value: Any) -> Any:
    """A tensor's local array is read only now, so that a weight may be dropped in between."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, tensors.ParallelTensor):
        return widen(value.local)
    if type(value) is list:
        return list(map(_load, value))
    return widen(value) if hasattr(value, "flags") else value


def _narrow(value: Any, half: np.dtype) -> Any:
    """Kernels compute in float32. If all float operands have 16 bits, so does what is kept."""
    if type(value) is list:
        return [_narrow(each, half) for each in value]
    return value.astype(half) if getattr(value, "dtype", None) == np.float32 else value


def custom_op(
    dims: str, *, summed: str = "", combined: str = "", whole: str = "", linear: str = ""
) -> Callable[[Callable[..., Any]], Op]:
    """Decorate a function of local arrays to make it an op on tensors.

    `dims` names the operands' and the result's dims, as in "... m k, k n -> ... m n". The
    result's dims may be split across ranks, except those listed in `whole`. Other dims are kept
    whole, unless the op is a sum over them (`summed`) or the kernel reduces across them itself,
    with `ctx.comm` (`combined`). `linear` lists the operands that may stay Partial.
    """
    operands, result = rules.parse(dims)
    absent = {label for labels in operands for label in labels} - {*result, "..."}
    for label in whole.split():
        check_choice("whole dim", label, sorted({*result, *absent}))
    for label in (*summed.split(), *combined.split()):
        check_choice("summed or combined dim", label, sorted(absent))

    def decorate(kernel: Callable[..., Any]) -> Op:
        op = Op(kernel, Rule(dims, summed, combined, whole, linear))
        if len(op._operands) != len(operands):
            raise UsageError(
                f"the rule {dims!r} has {len(operands)} operands, but {op!r} has "
                f"{len(op._operands)}; options and ctx go after a * in the signature"
            )
        for name in linear.replace("+", " ").split():
            check_choice("linear operand", name, op._operands)
        return op

    return decorate
