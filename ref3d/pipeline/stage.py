"""A stage runs its layers on one micro-batch at a time, and keeps what backward will need.

Each layer has a tape of its own (nn/layer_tape.py). Between layers, x is a tree of tensors:

    forward     x -> [layer 0] -> x -> [layer 1] -> y
    backward    g <- [ tape 0] <- g <- [ tape 1] <- g

That makes the layer the unit of everything else, in plain code with no hooks inside autograd:
of recomputation (activation checkpointing; Chen et al. 2016), of gathering ZeRO 3's weights, and
of starting the sums of gradients.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ref3d.arrays import Array
from ref3d.errors import UsageError
from ref3d.nn.layer_tape import Gradients, LayerTape, call_on_own_tape, detached
from ref3d.nn.module import Parameter
from ref3d.nn.running import ExtraLoss, RunningMicrobatch, Tally
from ref3d.nn.trees import Tree, leaves, tree_map
from ref3d.pipeline.activations import Activations
from ref3d.pipeline.repeating import check_repeats, glimpse
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.tensor.agreement import checking
from ref3d.tensor.autograd import Backward, Edge, Leaf, recording, setting
from ref3d.tensor.random import Draws, Key
from ref3d.trace.recorder import scope


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    function: Callable[[Tree], Tree]
    weights: Sequence[Parameter] = ()
    recompute: bool = False


@dataclass(frozen=True, eq=False)
class Microbatch:
    """`rows` rows of one step's batch, from `first_row` on."""

    inputs: Tree
    first_row: int
    rows: int
    key: Key  # of the step's random numbers
    loss: Layer | None = None  # follows the model's last layer; it knows the targets
    # Backward starts from these two, which include any loss scale.
    share: float = 1.0  # of its loss in the step's loss
    row_share: float = 1.0  # of one row of an extra loss
    extra_losses: list[ExtraLoss] = field(default_factory=list)  # that this rank's F has found
    tallies: list[Tally] = field(default_factory=list)  # likewise


@dataclass(eq=False)
class _Run:
    """One layer's work on one micro-batch, from its forward to its last backward."""

    layer: Layer
    inputs: int = 0  # how many tensors it took
    adds_loss: bool = False
    tape: LayerTape | None = None
    saved_input: Tree = None  # all that is kept of a layer to be recomputed
    glimpse: list[Array] | None = None  # of its outputs, if recomputation is to be checked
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
    _gave_one_tensor: set[Layer] = field(default_factory=set)  # one that needs a gradient
    _known_to_repeat: set[Layer] = field(default_factory=set)

    def forward(self, microbatch: Microbatch, x: Tree) -> Tree:
        """The action F."""
        runs = [_Run(layer) for layer in self.layers]
        if self.is_last and microbatch.loss:
            runs.append(_Run(microbatch.loss))
        for run in runs:
            with self._traced(run, "forward"), self.with_weights(run.layer):
                x = self._layer_forward(run, microbatch, x)
        if recording.get():
            self._runs[microbatch] = runs
            self.activations.count_microbatches(+1)
        return x

    def backward(
        self, microbatch: Microbatch, gradients: Gradients, postpone_weights: bool
    ) -> Gradients:
        """The action B: from the gradients of the stage's outputs, those of its inputs."""
        for run in reversed(self._runs[microbatch]):
            with self._traced(run, "backward"):
                gradients = self._layer_backward(run, microbatch, gradients, postpone_weights)
                if not postpone_weights:
                    self.gradients_done(run.layer)
        if not postpone_weights:
            self._forget(microbatch)
        return gradients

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

    def _layer_forward(self, run: _Run, microbatch: Microbatch, x: Tree) -> Tree:
        if not recording.get():
            return call_layer(run.layer, microbatch, x, self.mesh)[0]
        if run.layer.recompute:  # keep only the input, and run the layer again in backward
            y, tape = self._call_for_values(run.layer, microbatch, x)
            if checking.get() and run.layer not in self._known_to_repeat:
                run.glimpse = glimpse(y)
            run.saved_input = tree_map(lambda each: detached(each, each.requires_grad), x)
            self.activations.hold(run, [each.local for each in leaves(x)])
        else:
            y, tape = call_layer(run.layer, microbatch, x, self.mesh)
            self._keep(run, tape)
        run.inputs = len(tape.entries)
        run.adds_loss = bool(tape.extra_losses)
        # Their values are counted here, and so not again when the layer is recomputed.
        for name, per_row in tape.extra_losses:
            microbatch.extra_losses.append(ExtraLoss(name, per_row.detach()))
        microbatch.tallies.extend(tape.tallies)
        return y

    def _layer_backward(
        self, run: _Run, microbatch: Microbatch, gradients: Gradients, postpone_weights: bool
    ) -> Gradients:
        input_gradients: Gradients = [None] * run.inputs
        with self.with_weights(run.layer):
            if leaves(gradients) or run.adds_loss:  # or else all gradients are zero
                tape = run.tape or self._recompute(run, microbatch)
                run.backward = tape.start_backward(gradients, microbatch.row_share)
                run.backward.run(postpone_weights)
                input_gradients = tape.input_gradients()
        run.saved_input = None
        run.tape = None
        postponed = run.backward.postponed if run.backward else []
        self.activations.hold(run, [[g, *edge.saved.values()] for edge, g in postponed])
        return input_gradients

    def _call_for_values(
        self, layer: Layer, microbatch: Microbatch, x: Tree
    ) -> tuple[Tree, LayerTape]:
        """The outputs are on no tape, but still say whether they need a gradient.

        Only recording can tell: of two floats, one may be a mask. It takes time, so it is left out
        for a layer that has shown itself to be of the usual kind.
        """
        must_record = layer not in self._gave_one_tensor
        with setting(recording, must_record):
            y, tape = call_layer(layer, microbatch, x, self.mesh)
        if isinstance(y, ParallelTensor) and y.requires_grad:
            self._gave_one_tensor.add(layer)
        return tree_map(lambda each: detached(each, each.requires_grad or not must_record), y), tape

    def _recompute(self, run: _Run, microbatch: Microbatch) -> LayerTape:
        y, tape = call_layer(run.layer, microbatch, run.saved_input, self.mesh)
        if run.glimpse is not None:
            check_repeats(run.layer.name, run.glimpse, glimpse(y), self.mesh)
            self._known_to_repeat.add(run.layer)
        self._keep(run, tape)
        return tape

    def _keep(self, run: _Run, tape: LayerTape) -> None:
        run.tape = tape
        edges = tape.edges()
        _check_no_hidden_weight(run.layer, tape, edges)
        kept = [each.local for each in leaves(run.saved_input)]
        saved = [value for edge in edges for value in edge.saved.values()]
        self.activations.hold(run, [*kept, *saved])

    def _traced(self, run: _Run, way: str) -> contextlib.AbstractContextManager[Any]:
        layer = run.layer
        return scope(self.mesh.recorder, "layer", layer.name, function=layer.function, about=way)

    def _forget(self, microbatch: Microbatch) -> None:
        del self._runs[microbatch]
        self.activations.count_microbatches(-1)


def call_layer(layer: Layer, microbatch: Microbatch, x: Tree, mesh: Mesh) -> tuple[Tree, LayerTape]:
    # Keys follow from the step and the layer's name, so recomputation draws the same masks.
    draws = Draws((microbatch.key, layer.name), microbatch.first_row, microbatch.rows)
    return call_on_own_tape(layer.name, layer.function, x, RunningMicrobatch(mesh, draws))


def _check_no_hidden_weight(layer: Layer, tape: LayerTape, edges: list[Edge]) -> None:
    reached = {edge.source for edge in edges if isinstance(edge.source, Leaf)}
    if reached.difference(tape.entries, [weight.origin for weight in layer.weights]):
        raise UsageError(
            f"layer {layer.name} uses a weight that the trainer cannot see, and so would "
            "not train; keep that nn.Parameter in an attribute of an nn.Module, and "
            "compute anything that derives from it inside forward"
        )
