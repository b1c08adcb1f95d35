"""Reverse-mode differentiation, in which gradients have placements too.

An op's gradient functions see only local arrays. What they return has, on each mesh axis:

    the operand was                    so its gradient is
    Shard(d)                           Shard(d)
    Partial                            Replicate
    Replicate, and the result too      Replicate
    Replicate, and the result not      Partial      each rank saw only part of the result

A gradient keeps that placement until the op that made the operand runs backward. So Partial
gradients from several uses add up locally, and are summed once. And since redistributing does not
change a tensor's value, it needs no node at all: the gradient arrives however it arrives. These
rules alone give Megatron-LM's conjugate pairs (Shoeybi et al. 2019), such as "nothing forward,
all-reduce backward".
"""

import contextlib
import heapq
import itertools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from ref3d.arrays import Array
from ref3d.errors import UsageError
from ref3d.sharding.geometry import Sharding
from ref3d.sharding.placements import Partial, Placement, Replicate, Shard
from ref3d.tensor.mesh import Mesh
from ref3d.tensor.redistribute import redistribute

recording: ContextVar[bool] = ContextVar("recording", default=True)
selective: ContextVar[bool] = ContextVar("selective", default=False)  # selective recomputation
_clock = itertools.count()


@contextlib.contextmanager
def setting(variable: ContextVar[bool], value: bool) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def no_grad() -> contextlib.AbstractContextManager[None]:
    """Inside this block, ops keep nothing for backward."""
    return setting(recording, False)


Parts: TypeAlias = dict[Sharding, Array]  # the terms of a gradient, by how they lie


class Gradient(NamedTuple):
    local: Array
    sharding: Sharding


class Leaf:
    """A tensor that no op made. Its gradients add up in `grad`."""

    def __init__(self, sharding: Sharding, is_weight: bool = True) -> None:
        self.sharding, self.is_weight = sharding, is_weight
        self.grad: Gradient | None = None

    def receive(self, gradient: Gradient, mesh: Mesh) -> None:
        if self.grad is None and not self.is_weight:
            self.grad = gradient  # a layer's input: pass it on as it is, to the layer before
            return
        parts = {} if self.grad is None else {self.grad.sharding: self.grad.local}
        _add(parts, *gradient)
        target = unsummed(self.sharding, tuple(parts))
        total = _total(parts, target, mesh)
        # One array may be the gradient of several leaves, and users write to `grad`.
        self.grad = Gradient(total.copy() if self.grad is None else total, target)

    def take(self) -> Gradient | None:
        grad, self.grad = self.grad, None
        return grad


@dataclass(slots=True, weakref_slot=True)
class Edge:
    """How the gradient of an op's result becomes that of one operand."""

    source: "Origin"
    sharding: Sharding  # of the operand's gradient
    function: Callable[[Array, dict[str, Any]], Array]
    saved: dict[str, Any]  # the values that `function` needs, and no others


class Node:
    """One op on the tape. `is_weight` marks a mere view, cast or multiple of a weight."""

    __slots__ = ("edges", "is_weight", "sharding", "time")

    def __init__(self, sharding: Sharding, edges: list[Edge], is_weight: bool) -> None:
        self.sharding, self.is_weight, self.time = sharding, is_weight, next(_clock)
        self.edges: list[Edge] | None = edges


Origin: TypeAlias = Leaf | Node


class Backward:
    """One backward pass, which can stop halfway: first activations' gradients, then weights'."""

    def __init__(self, root: Origin, gradient: Gradient, mesh: Mesh) -> None:
        self._mesh = mesh
        self._arrived: dict[Node, Parts] = {}
        self._ready: list[tuple[int, Node]] = []  # a heap, the latest op first
        self.postponed: list[tuple[Edge, Array]] = []
        self._deliver(root, *gradient)

    def run(self, postpone_weights: bool = False) -> None:
        """Run to the end; or, with `postpone_weights`, leave the weights to a second call."""
        self.postponed.reverse()
        while self.postponed:
            self._follow(*self.postponed.pop())
        while self._ready:
            _, node = heapq.heappop(self._ready)
            parts, target = self._arrived.pop(node), summed(node.sharding)
            if node.is_weight:
                target = unsummed(node.sharding, tuple(parts))
            g = _total(parts, target, self._mesh)
            edges, node.edges = node.edges or [], None
            del parts
            while edges:
                edge = edges.pop()
                if node.is_weight:  # backward is linear, so a pending sum stays pending
                    edge.sharding = _still_pending(edge.sharding, target)
                # A bias's gradient is too quick to be worth keeping `g` for.
                if postpone_weights and edge.source.is_weight and len(edge.sharding.shape) > 1:
                    self.postponed.append((edge, g))
                else:
                    self._follow(edge, g)

    def _follow(self, edge: Edge, g: Array) -> None:
        self._deliver(edge.source, edge.function(g, edge.saved), edge.sharding)

    def _deliver(self, origin: Origin, local: Array, sharding: Sharding) -> None:
        if isinstance(origin, Leaf):
            origin.receive(Gradient(local, sharding), self._mesh)
            return
        if origin.edges is None:
            raise UsageError(
                "backward has already run through this tensor, and freed what it needed; "
                "compute the tensor again, or add the losses up and call backward once"
            )
        if origin not in self._arrived:
            self._arrived[origin] = {}
            heapq.heappush(self._ready, (-origin.time, origin))
        _add(self._arrived[origin], local, sharding)


def tape(root: Origin | None) -> list[Edge]:
    """Every edge that a backward pass from `root` would follow."""
    edges, seen = list(getattr(root, "edges", None) or ()), {root}
    for edge in edges:  # which grows meanwhile
        if type(node := edge.source) is Node and node not in seen:
            seen.add(node)
            edges += node.edges or ()
    return edges


def _add(parts: Parts, local: Array, sharding: Sharding) -> None:
    parts[sharding] = parts[sharding] + local if sharding in parts else local


def _total(parts: Parts, target: Sharding, mesh: Mesh) -> Array:
    why, total = "the next step of backward needs this gradient laid out like its tensor", None
    for sharding, local in parts.items():
        if sharding is not target:
            local = redistribute(local, sharding, target, mesh, why, "gradient")
        total = local if total is None else total + local
    return mesh.xp.asarray(total)


@lru_cache(maxsize=16384)
def gradient_sharding(operand: Sharding, result: Sharding) -> Sharding:
    """The table above."""

    def rule(own: Placement, of_result: Placement) -> Placement:
        if isinstance(own, Shard):
            return own
        return Replicate() if Partial() == own or Replicate() == of_result else Partial()

    return operand.with_placements(map(rule, operand.placements, result.placements))


@lru_cache(maxsize=16384)
def summed(sharding: Sharding) -> Sharding:
    """The gradient that an op needs for a result with this sharding: nothing is left Partial."""
    return sharding.with_placements(
        Replicate() if p == Partial() else p for p in sharding.placements
    )


@lru_cache(maxsize=16384)
def unsummed(weight: Sharding, arrivals: tuple[Sharding, ...]) -> Sharding:
    """The sharding in which a weight's gradients collect with the least communication."""
    return weight.with_placements(
        Partial()
        if own == Replicate() and any(each.placements[axis] != own for each in arrivals)
        else p
        for axis, (own, p) in enumerate(zip(weight.placements, summed(weight).placements))
    )


@lru_cache(maxsize=16384)
def _still_pending(gradient: Sharding, incoming: Sharding) -> Sharding:
    return gradient.with_placements(
        pending if pending == Partial() else own
        for own, pending in zip(gradient.placements, incoming.placements)
    )
