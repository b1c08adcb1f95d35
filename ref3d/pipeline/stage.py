"""A stage runs its layers on one micro-batch at a time, and keeps what backward will need.

Each layer has a tape of its own. That makes the layer the unit of everything else: of
recomputation, of gathering weights, and of starting the gradients' synchronisation.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ref3d.errors import UsageError, UsageTypeError
from ref3d.nn.module import Parameter
from ref3d.pipeline.activations import Activations
from ref3d.sharding.placements import consecutive, even_sizes
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.tensor.autograd import Backward, Gradient, Leaf, Origin, no_grad, recording, summed, tape
from ref3d.tensor.random import Draws, Key
from ref3d.trace.recorder import scope


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    function: Callable[..., ParallelTensor]
    weights: Sequence[Parameter] = ()
    recompute: bool = False


@dataclass(frozen=True, eq=False)
class Microbatch:
    """Rows `first_row` and on of one step's batch."""

    inputs: ParallelTensor
    first_row: int
    key: Key  # of the step's random numbers
    loss: Layer | None = None  # follows the model's last layer; it knows the targets
    weight: float = 1.0  # of this micro-batch's loss in the step's

    def loss_gradient(self, loss: ParallelTensor) -> ParallelTensor | None:
        if not loss.requires_grad:
            return None
        local = loss.mesh.xp.full(loss.local.shape, self.weight, loss.dtype)
        return ParallelTensor.wrap(local, loss.mesh, summed(loss.sharding))


class WeightStore(Protocol):
    """Whoever keeps the weights is told when they are needed, and when a gradient is complete."""

    def using(self, layer: Layer) -> contextlib.AbstractContextManager[None]: ...

    def gradients_done(self, layer: Layer) -> None: ...


@dataclass(eq=False)
class _Run:
    """One layer's work on one micro-batch, between its forward and its last backward."""

    layer: Layer
    saved_input: ParallelTensor | None = None  # all that is kept of a layer to be recomputed
    entry: Leaf | None = None  # collects the gradient of the input
    exit: Origin | None = None
    backward: Backward | None = None


@dataclass
class Stage:
    mesh: Mesh
    layers: Sequence[Layer]
    is_last: bool
    weights: WeightStore
    activations: Activations
    _runs: dict[Microbatch, list[_Run]] = field(default_factory=dict)

    def forward(self, microbatch: Microbatch, x: ParallelTensor) -> ParallelTensor:
        loss = [microbatch.loss] if self.is_last and microbatch.loss else []
        runs = [_Run(layer) for layer in (*self.layers, *loss)]
        for run in runs:
            with self._scope(run, "forward"), self.weights.using(run.layer):
                if run.layer.recompute and recording.get():
                    run.saved_input = x.detach()._needing_grad(x.requires_grad)
                    self.activations.hold(run, [x.local])
                    with no_grad():
                        x = self._call(run, microbatch, x)
                    x.requires_grad = x.dtype.kind not in "biuc"
                else:
                    x = self._call(run, microbatch, x)
        if recording.get():
            self._runs[microbatch] = runs
            self.activations.count_microbatches(+1)
        return x

    def backward(
        self, microbatch: Microbatch, g: ParallelTensor | None, postpone_weights: bool
    ) -> ParallelTensor | None:
        """Turn the gradient of the stage's output into that of its input. None means zero."""
        gradient = None if g is None else Gradient(g.local, g.sharding)
        for run in reversed(self._runs[microbatch]):
            with self._scope(run, "backward"):
                gradient = self._layer_backward(run, microbatch, gradient, postpone_weights)
        if not postpone_weights:
            self._forget(microbatch)
        return gradient and ParallelTensor.wrap(gradient.local, self.mesh, gradient.sharding)

    def _layer_backward(
        self, run: _Run, microbatch: Microbatch, gradient: Gradient | None, postpone_weights: bool
    ) -> Gradient | None:
        with self.weights.using(run.layer):
            if run.saved_input is not None and gradient:
                self._call(run, microbatch, run.saved_input)
            if run.exit and gradient:
                run.backward = Backward(run.exit, gradient, self.mesh)
                run.backward.run(postpone_weights)
        run.saved_input = run.exit = None
        postponed = run.backward.postponed if run.backward else []
        self.activations.hold(run, [[g, *edge.saved.values()] for edge, g in postponed])
        if not postpone_weights:
            self.weights.gradients_done(run.layer)
        return run.entry.take() if run.entry else None

    def backward_weights(self, microbatch: Microbatch) -> None:
        for run in reversed(self._runs[microbatch]):
            with self._scope(run, "backward, for its weights"):
                if run.backward:
                    run.backward.run()
                self.activations.hold(run, [])
                self.weights.gradients_done(run.layer)
        self._forget(microbatch)

    def _scope(self, run: _Run, way: str) -> contextlib.AbstractContextManager[Any]:
        return scope(self.mesh.recorder, "layer", run.layer.name, about=way)

    def _forget(self, microbatch: Microbatch) -> None:
        del self._runs[microbatch]
        self.activations.count_microbatches(-1)

    def _call(self, run: _Run, microbatch: Microbatch, x: ParallelTensor) -> ParallelTensor:
        """Run a layer on a tape that starts at `x`."""
        layer = run.layer
        run.entry = Leaf(x.sharding, is_weight=False) if x.requires_grad else None
        with self._drawing(microbatch, layer):
            y = layer.function(ParallelTensor.wrap(x.local, self.mesh, x.sharding, run.entry))
        if not isinstance(y, ParallelTensor):
            raise UsageTypeError(
                f"layer {layer.name} returned {type(y).__name__}; it must return one ParallelTensor"
            )
        if recording.get():
            run.exit, edges = y.origin, tape(y.origin)
            leaves = {edge.source for edge in edges if isinstance(edge.source, Leaf)}
            if leaves.difference([run.entry], [weight.origin for weight in layer.weights]):
                raise UsageError(
                    f"layer {layer.name} uses a weight that the trainer cannot see, and so would "
                    "not train; keep that nn.Parameter in an attribute of an nn.Module, and "
                    "compute anything that derives from it inside forward"
                )
            kept = [] if run.saved_input is None else [run.saved_input.local]
            self.activations.hold(run, kept + [x for edge in edges for x in edge.saved.values()])
        return y

    @contextlib.contextmanager
    def _drawing(self, microbatch: Microbatch, layer: Layer) -> Iterator[None]:
        """A layer's random numbers follow from the step and its name: a rerun draws the same."""
        outside, rows = self.mesh.draws, microbatch.inputs.shape[0]
        self.mesh.draws = Draws((microbatch.key, layer.name), microbatch.first_row, rows)
        try:
            yield
        finally:
            self.mesh.draws = outside


def deal(functions: Sequence[Any], stages: int, pp: int) -> list[slice]:
    """Each stage's layers, as evenly as can be. One that does not count stays by its neighbour."""
    counted = [i for i, f in enumerate(functions) if getattr(f, "counts_as_layer", True)] or [0]
    firsts = [
        counted[each.start] for each in consecutive(layers_per_stage(len(counted), stages, pp))
    ]
    return [slice(a, b) for a, b in zip([0, *firsts[1:]], [*firsts[1:], len(functions)])]


def layers_per_stage(layers: int, stages: int, pp: int) -> tuple[int, ...]:
    if layers >= stages:
        return even_sizes(layers, stages)
    what, fix = f"pp={pp} stages", f"use --pp {layers} or less"
    if stages > pp:
        what = f"{stages} stages (pp={pp}, with {stages / pp:g} chunks on each rank)"
        fix = "use a smaller --pp, a schedule with fewer chunks"
    plural = "s" * (layers != 1)
    raise UsageError(f"cannot split {layers} layer{plural} over {what}; {fix}, or more --layers")
