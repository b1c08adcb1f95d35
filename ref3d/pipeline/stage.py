"""A stage runs its layers on one micro-batch at a time, and keeps what backward will need.

Each layer has a tape of its own, which starts at a fresh leaf for its input:

    forward     x -> [layer 0] -> x -> [layer 1] -> y
    backward    g <- [ tape 0] <- g <- [ tape 1] <- g

That makes the layer the unit of everything else, in plain code with no hooks inside autograd:
of recomputation (activation checkpointing; Chen et al. 2016), of gathering ZeRO 3's weights, and
of starting the sums of gradients.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ref3d.arrays import is_float
from ref3d.errors import UsageError, UsageTypeError
from ref3d.nn.module import Parameter
from ref3d.pipeline.activations import Activations
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.tensor.autograd import (
    Backward,
    Edge,
    Gradient,
    Leaf,
    Origin,
    no_grad,
    recording,
    tape,
    without_partial,
)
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
    share: float = 1.0  # of its loss in the step's loss, times any loss scale

    def loss_gradient(self, loss: ParallelTensor) -> ParallelTensor | None:
        """Where backward starts: the derivative of the step's loss by this one's."""
        if not loss.requires_grad:
            return None
        local = loss.mesh.xp.full(loss.local.shape, self.share, loss.dtype)
        return ParallelTensor.wrap(local, loss.mesh, without_partial(loss.sharding))


@dataclass(eq=False)
class _Run:
    """One layer's work on one micro-batch, from its forward to its last backward."""

    layer: Layer
    entry: Leaf | None = None  # where the tape starts; it collects the gradient of the input
    exit: Origin | None = None  # where the tape ends
    saved_input: ParallelTensor | None = None  # all that is kept of a layer to be recomputed
    backward: Backward | None = None  # between B and W, it holds the weights' part


@dataclass
class Stage:
    mesh: Mesh
    layers: Sequence[Layer]
    is_last: bool
    activations: Activations
    # A stage knows nothing of data parallelism. It only says when it needs a layer's weights,
    # and when it has finished with their gradients for one micro-batch.
    with_weights: Callable[[Layer], contextlib.AbstractContextManager[None]]
    gradients_done: Callable[[Layer], None]
    _runs: dict[Microbatch, list[_Run]] = field(default_factory=dict)

    def forward(self, microbatch: Microbatch, x: ParallelTensor) -> ParallelTensor:
        """The action F."""
        runs = [_Run(layer) for layer in self.layers]
        if self.is_last and microbatch.loss:
            runs.append(_Run(microbatch.loss))
        for run in runs:
            with self._traced(run, "forward"), self.with_weights(run.layer):
                if run.layer.recompute and recording.get():
                    x = self._call_and_keep_only_input(run, microbatch, x)
                else:
                    x = self._call(run, microbatch, x)
        if recording.get():
            self._runs[microbatch] = runs
            self.activations.count_microbatches(+1)
        return x

    def backward(
        self, microbatch: Microbatch, g: ParallelTensor | None, postpone_weights: bool
    ) -> ParallelTensor | None:
        """The action B: from the gradient of the stage's output, that of its input. None is 0."""
        gradient = None if g is None else Gradient(g.local, g.sharding)
        for run in reversed(self._runs[microbatch]):
            with self._traced(run, "backward"):
                gradient = self._layer_backward(run, microbatch, gradient, postpone_weights)
                if not postpone_weights:
                    self.gradients_done(run.layer)
        if not postpone_weights:
            self._forget(microbatch)
        return gradient and ParallelTensor.wrap(gradient.local, self.mesh, gradient.sharding)

    def backward_weights(self, microbatch: Microbatch) -> None:
        """The action W: the gradients of the weights, which B has postponed."""
        for run in reversed(self._runs[microbatch]):
            with self._traced(run, "backward, for its weights"):
                if run.backward:
                    run.backward.run()
                self.activations.hold(run, [])
                self.gradients_done(run.layer)
        self._forget(microbatch)

    def reset(self) -> None:
        """Drop the tapes of a step that has failed."""
        self._runs.clear()

    def _call(self, run: _Run, microbatch: Microbatch, x: ParallelTensor) -> ParallelTensor:
        """Run a layer on a tape that starts at `x`."""
        layer = run.layer
        run.entry = Leaf(x.sharding, is_weight=False) if x.requires_grad else None
        with self._random_numbers_of(microbatch, layer):
            y = layer.function(ParallelTensor.wrap(x.local, self.mesh, x.sharding, run.entry))
        if not isinstance(y, ParallelTensor):
            raise UsageTypeError(
                f"layer {layer.name} returned {type(y).__name__}; it must return one ParallelTensor"
            )
        if y.stand_in:  # a view of a gathered weight would carry all of it out of the layer
            y = ParallelTensor.wrap(y.local.copy(), self.mesh, y.sharding, y.origin)
        if recording.get():
            run.exit = y.origin
            edges = tape(y.origin)
            _check_no_hidden_weight(run, edges)
            kept = [] if run.saved_input is None else [run.saved_input.local]
            saved = [value for edge in edges for value in edge.saved.values()]
            self.activations.hold(run, [*kept, *saved])
        return y

    def _call_and_keep_only_input(
        self, run: _Run, microbatch: Microbatch, x: ParallelTensor
    ) -> ParallelTensor:
        """Activation checkpointing: keep no tape now, and run the layer again in backward."""
        run.saved_input = x.detach()
        run.saved_input.requires_grad = x.requires_grad
        self.activations.hold(run, [x.local])
        with no_grad():
            y = self._call(run, microbatch, x).detach()
        y.requires_grad = is_float(y.dtype)
        return y

    def _layer_backward(
        self, run: _Run, microbatch: Microbatch, gradient: Gradient | None, postpone_weights: bool
    ) -> Gradient | None:
        with self.with_weights(run.layer):
            if run.saved_input is not None and gradient:
                self._call(run, microbatch, run.saved_input)
            if run.exit and gradient:
                run.backward = Backward([(run.exit, gradient)], self.mesh)
                run.backward.run(postpone_weights)
        run.saved_input = None
        run.exit = None
        postponed = run.backward.postponed if run.backward else []
        self.activations.hold(run, [[g, *edge.saved.values()] for edge, g in postponed])
        return run.entry.take() if run.entry else None

    @contextlib.contextmanager
    def _random_numbers_of(self, microbatch: Microbatch, layer: Layer) -> Iterator[None]:
        """They follow from the step and the layer's name, so recomputation draws the same masks."""
        outside = self.mesh.draws
        rows = microbatch.inputs.shape[0]
        self.mesh.draws = Draws((microbatch.key, layer.name), microbatch.first_row, rows)
        try:
            yield
        finally:
            self.mesh.draws = outside

    def _traced(self, run: _Run, way: str) -> contextlib.AbstractContextManager[Any]:
        return scope(self.mesh.recorder, "layer", run.layer.name, about=way)

    def _forget(self, microbatch: Microbatch) -> None:
        del self._runs[microbatch]
        self.activations.count_microbatches(-1)


def _check_no_hidden_weight(run: _Run, edges: list[Edge]) -> None:
    leaves = {edge.source for edge in edges if isinstance(edge.source, Leaf)}
    if leaves.difference([run.entry], [weight.origin for weight in run.layer.weights]):
        raise UsageError(
            f"layer {run.layer.name} uses a weight that the trainer cannot see, and so would "
            "not train; keep that nn.Parameter in an attribute of an nn.Module, and "
            "compute anything that derives from it inside forward"
        )
