"""One call of a layer, on a tape of its own.

The tape has an entry for each tensor of the input, and an exit for each tensor of the output:

    x ────> entry ──> attention ──> exit ──> y
                        ^    └────> extra loss
    mask ─> entry ──────┴─────────> exit ──> mask

Backward starts from the exits and the extra losses together, and ends at the entries. Gradients
go from layer to layer as a list, with one for each leaf of the tree between them. None stands for
zero: the gradient of a mask, or of a tensor that no later layer has used.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from ref3d.arrays import is_float, wide_dtype
from ref3d.errors import UsageTypeError
from ref3d.nn.running import ExtraLoss, RunningMicrobatch, Tally
from ref3d.nn.trees import Tree, leaves, tree_map
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.tensor.autograd import Backward, Edge, Gradient, Leaf, Origin, tape, without_partial

Gradients: TypeAlias = list[ParallelTensor | None]


@dataclass(eq=False)
class LayerTape:
    mesh: Mesh
    entries: list[Leaf | None]  # each collects the gradient of an input, if that needs one
    exits: list[Origin | None]
    extra_losses: list[ExtraLoss]
    tallies: list[Tally]

    def edges(self) -> list[Edge]:
        return tape(*self.exits, *(each.per_row.origin for each in self.extra_losses))

    def start_backward(self, gradients: Gradients, row_share: float) -> Backward:
        """`gradients` are the outputs'. Each row of an extra loss has the gradient `row_share`."""
        roots = list(zip(self.exits, gradients, strict=True))
        for _, per_row in self.extra_losses:
            roots.append((per_row.origin, uniform_gradient(per_row, row_share)))
        seeds = [
            (root, Gradient(g.local, g.sharding)) for root, g in roots if root and g is not None
        ]
        return Backward(seeds, self.mesh)

    def input_gradients(self) -> Gradients:
        collected = [entry and entry.take() for entry in self.entries]
        return [
            ParallelTensor.wrap(g.local, self.mesh, g.sharding) if g else None for g in collected
        ]


def call_on_own_tape(
    name: str, layer: Callable[[Tree], Tree], x: Tree, microbatch: RunningMicrobatch
) -> tuple[Tree, LayerTape]:
    """The layer gets a tree of its own, which it may change."""
    mesh = microbatch.mesh
    entries: list[Leaf | None] = []

    def enter(tensor: ParallelTensor) -> ParallelTensor:
        entry = Leaf(tensor.sharding, is_weight=False) if tensor.requires_grad else None
        entries.append(entry)
        return ParallelTensor.wrap(tensor.local, mesh, tensor.sharding, entry)

    def leave(tensor: ParallelTensor) -> ParallelTensor:
        if not isinstance(tensor, ParallelTensor):
            raise UsageTypeError(
                f"layer {name} returned {type(tensor).__name__}; it must return a ParallelTensor, "
                "or tuples, lists and dicts of them"
            )
        if tensor.origin and tensor.origin.is_weight:
            # Outside its layer a weight is an activation, whose gradient is not put off to W.
            return tensor + 0
        if tensor.stand_in:  # a view of a gathered array would carry all of it out of the layer
            return ParallelTensor.wrap(tensor.local.copy(), mesh, tensor.sharding, tensor.origin)
        return tensor

    with microbatch.entered():
        y = layer(tree_map(enter, x))
    if y is None:
        raise UsageTypeError(f"layer {name} returned None; does its forward lack a return?")
    y = tree_map(leave, y)
    exits = [tensor.origin for tensor in leaves(y)]
    extra_losses = [each._replace(per_row=leave(each.per_row)) for each in microbatch.extra_losses]
    return y, LayerTape(mesh, entries, exits, extra_losses, microbatch.tallies)


def uniform_gradient(x: ParallelTensor, value: float) -> ParallelTensor | None:
    """Where backward starts: the gradient of `value * x.sum()`."""
    if x.origin is None:
        return None
    dtype = wide_dtype(x.dtype) if x.origin.is_wide else x.dtype
    local = x.mesh.xp.full(x.local.shape, value, dtype)
    return ParallelTensor.wrap(local, x.mesh, without_partial(x.sharding))


def detached(x: ParallelTensor, requires_grad: bool) -> ParallelTensor:
    """Off its tape, as the input of another. Only a float can require a gradient."""
    x = x.detach()
    x.requires_grad = requires_grad and is_float(x.dtype)
    return x
