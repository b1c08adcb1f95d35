"""The user's layers, dealt out to stages; and this rank's weights, packed into buckets."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ref3d.arrays import is_half, wide_dtype
from ref3d.backends.threads import solo
from ref3d.errors import TooLargeError, UsageError, UsageTypeError
from ref3d.nn.module import Parameter, named_parameters
from ref3d.pipeline.stage import Layer, deal
from ref3d.sharding.geometry import Coords, all_coords
from ref3d.sharding.placements import Replicate, even_sizes
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.training.layout import Layout
from ref3d.training.optimizers import Optimizer

Function: TypeAlias = Callable[[ParallelTensor], ParallelTensor]
Layers: TypeAlias = Sequence[Function] | Mapping[str, Function]


@dataclass(frozen=True)
class Memory:
    """Bytes on one rank. Master weights count as optimizer state."""

    weights: int
    gradients: int
    optimizer: int
    activations: int = 0  # at their peak

    @property
    def model_state(self) -> int:
        return self.weights + self.gradients + self.optimizer

    @property
    def total(self) -> int:
        return self.model_state + self.activations


class Model:
    """Who holds what. Every rank knows all of this, and none of it allocates a weight."""

    def __init__(self, make_layers: Callable[[Mesh], Layers], mesh: Mesh, layout: Layout) -> None:
        layers = self.layers = make_layers(mesh)
        if not isinstance(layers, Sequence | Mapping) or not layers:
            raise UsageTypeError(
                f"make_layers must return a list or dict of layers, not {layers!r}; "
                "for one module, return [module]"
            )
        pairs = layers.items() if isinstance(layers, Mapping) else enumerate(layers)
        self.functions = {str(name): function for name, function in pairs}
        self.layout, self.schedule = layout, layout.make_schedule()
        self.weights = named_parameters(self.functions)
        self.names = {weight: name for name, weight in self.weights.items()}
        for name, weight in self.weights.items():
            if weight.mesh is not mesh:
                raise UsageError(f"weight {name} is on another mesh; use the one make_layers gets")
            weight.name = weight.name or name
        everything = [self._layer(*pair) for pair in self.functions.items()]
        pieces = deal(list(self.functions.values()), self.schedule.stages, layout.pp)
        self.stages = [everything[piece] for piece in pieces]
        # The stage and layer of each use of a weight. A tied weight has several.
        self.uses: dict[Parameter, list[tuple[int, Layer]]] = {w: [] for w in self.weights.values()}
        for stage, members in enumerate(self.stages):
            for layer in members:
                for weight in layer.weights:
                    self.uses[weight].append((stage, layer))
        self._held: list[list[Parameter]] = [[] for _ in range(layout.pp)]
        for weight in self.weights.values():
            for rank in self.holders(weight):
                self._held[rank].append(weight)

    @staticmethod
    def on_paper(make_layers: Callable[[Mesh], Layers], layout: Layout) -> "Model":
        """The same, with no rank running."""
        return Model(make_layers, Mesh.unchecked(solo(), layout.mesh_shape), layout)

    def _layer(self, name: str, function: Function) -> Layer:
        if not callable(function):
            raise UsageTypeError(f"layer {name} is {function!r}; a layer is a module or a function")
        weights = list(named_parameters({name: function}).values())
        if any(
            w.placements.get(a, Replicate()) != Replicate() for w in weights for a in ("dp", "pp")
        ):
            raise UsageError(f"layer {name} shards a weight on dp or pp; use tp, or Layout(zero=3)")
        recompute = self.layout.recompute == "full" and getattr(function, "counts_as_layer", True)
        return Layer(name, function, weights, recompute)

    def holders(self, weight: Parameter) -> tuple[int, ...]:
        """The pipeline ranks that have a copy of `weight`."""
        return tuple(sorted({self.schedule.owners[stage] for stage, _ in self.uses[weight]}))

    def local_sizes(self, coords: Coords) -> dict[Parameter, int]:
        """The weights of the rank at (dp, pp, tp), with the number of elements in its shard."""
        return {w: math.prod(w.sharding.local_shape(coords)) for w in self._held[coords[1]]}

    def buckets(self, coords: Coords) -> list[list[Parameter]]:
        """Pack a rank's trainable weights, last first, which is the order of their gradients."""
        buckets: list[list[Parameter]] = []
        filling: dict[Any, tuple[list[Parameter], int]] = {}
        for weight, size in reversed(self.local_sizes(coords).items()):
            if not weight.requires_grad:
                continue
            # ZeRO 3 gathers a layer's weights and no others, so its buckets end with the layer.
            users = frozenset(use if self.layout.zero == 3 else use[0] for use in self.uses[weight])
            kind = weight.dtype, weight.decays, weight.placements["tp"] == Replicate(), users
            bucket, filled = filling.get(kind, ([], 0))
            if filled + size * weight.dtype.itemsize > self.layout.bucket_bytes:
                bucket, filled = [], 0
            if not bucket:
                buckets.append(bucket)
            bucket.append(weight)
            filling[kind] = bucket, filled + size * weight.dtype.itemsize
        return buckets

    def memory(self, coords: Coords, optimizer: Optimizer) -> Memory:
        """The bytes of model state that a rank will hold."""
        sizes, zero = self.local_sizes(coords), self.layout.zero
        weights = sum(size * w.dtype.itemsize for w, size in sizes.items() if not w.requires_grad)
        gradients = state = 0
        for bucket in self.buckets(coords):
            whole, dtype = sum(sizes[weight] for weight in bucket), bucket[0].dtype
            own = even_sizes(whole, self.layout.dp)[coords[0]]
            weights += (own if zero >= 3 else whole) * dtype.itemsize
            gradients += (own if zero >= 2 else whole) * dtype.itemsize
            copies = len(optimizer.state_names) + is_half(dtype)
            state += (own if zero >= 1 else whole) * copies * wide_dtype(dtype).itemsize
        return Memory(weights, gradients, state)

    def check_fits(self, optimizer: Optimizer) -> None:
        """Refuse a model whose state alone is more than the machine that all ranks share."""
        layout = self.layout
        replica = all_coords(tuple((layout.mesh_shape | {"dp": 1}).items()))
        needed = layout.dp * sum(self.memory(coords, optimizer).model_state for coords in replica)
        check_memory(needed, "its weights, gradients and optimizer state")


def physical_memory() -> int | None:
    if not hasattr(os, "sysconf"):
        return None
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_memory(needed: int, what: str) -> None:
    if (has := physical_memory()) and needed > has:
        raise TooLargeError(
            f"the model cannot fit in memory: {what} need {needed / 1e9:,.1f} GB over all ranks, "
            f"and this machine has {has / 1e9:.1f} GB; use a smaller model or batch, a smaller "
            "dp, or a higher ZeRO stage"
        )
