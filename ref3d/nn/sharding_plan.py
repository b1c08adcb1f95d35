"""A model's plan: where each weight lies, and what each layer really sends."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from ref3d.comm.endpoint import CommStats
from ref3d.errors import UsageError
from ref3d.nn.layer_tape import call_on_own_tape, detached, uniform_gradient
from ref3d.nn.running import RunningMicrobatch
from ref3d.nn.trees import Tree, leaves, map_arrays
from ref3d.sharding.placements import Partial, Replicate
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.tensor.autograd import Leaf, without_partial


class PlannedLayer(NamedTuple):
    name: str
    function: Callable[[Tree], Tree]
    weights: Mapping[str, ParallelTensor]


def describe(layers: list[PlannedLayer], weights: Sequence[ParallelTensor], example: Any) -> str:
    """`weights` are all of the model's."""
    tensors = [each for each in (*leaves(example), *weights) if isinstance(each, ParallelTensor)]
    if not tensors:
        raise UsageError("a model with no weights needs its example as a ParallelTensor")
    mesh = tensors[0].mesh
    with _on_scratch_paper(weights):
        forward, backward = _count(layers, _as_tensors(example, mesh), mesh)
        lines = [f"Plan on {mesh}, with the bytes that rank {mesh.comm.rank} sends"]
        for layer, sent, sent_back in zip(layers, forward, backward):
            width = max(map(len, [*layer.weights, "backward"]))
            lines.append(layer.name)
            lines += [f"  {key:{width}}  {_weight(each)}" for key, each in layer.weights.items()]
            lines.append(f"  {'forward':{width}}  {_traffic(sent)}")
            lines.append(f"  {'backward':{width}}  {_traffic(sent_back)}")
    return "\n".join(lines)


def _as_tensors(example: Any, mesh: Mesh) -> Tree:
    def as_tensor(leaf: Any, _: str) -> ParallelTensor | None:
        return (
            leaf
            if isinstance(leaf, ParallelTensor | None)
            else ParallelTensor.from_dense(leaf, mesh)
        )

    return map_arrays(as_tensor, example, "example")


@contextlib.contextmanager
def _on_scratch_paper(weights: Sequence[ParallelTensor]) -> Iterator[None]:
    """The weights' gradients inside this block are thrown away."""
    origins = [weight.origin for weight in weights]
    for weight in weights:
        weight.origin = weight.origin and Leaf(weight.origin.sharding)
    try:
        yield
    finally:
        for weight, origin in zip(weights, origins):
            weight.origin = origin


def _count(
    layers: list[PlannedLayer], x: Tree, mesh: Mesh
) -> tuple[list[CommStats], list[CommStats]]:
    """What each layer sends in forward, and in backward."""
    rows = next((each.shape[0] for each in leaves(x) if each.ndim and each.shape[0]), 1)
    draws = replace(mesh.draws, rows=rows)  # a copy, so that the plan uses up no keys
    marks = [mesh.comm.stats()]
    tapes = []
    for layer in layers:
        if isinstance(x, ParallelTensor):  # plan for its gradient, wherever the layer may stand
            x = detached(x, requires_grad=True)
        x, tape = call_on_own_tape(layer.name, layer.function, x, RunningMicrobatch(mesh, draws))
        tapes.append(tape)
        marks.append(mesh.comm.stats())
    gradients = [uniform_gradient(each, 1) for each in leaves(x)]
    for tape in reversed(tapes):
        tape.start_backward(gradients, row_share=1).run()
        gradients = list(map(_summed, tape.input_gradients(), tape.entries))
        marks.append(mesh.comm.stats())
    sent = [after - before for before, after in pairwise(marks)]
    return sent[: len(layers)], sent[len(layers) :][::-1]


def _summed(gradient: ParallelTensor | None, entry: Leaf | None) -> ParallelTensor | None:
    """The layer that leaves a sum pending is charged for it."""
    if gradient is None or entry is None:
        return None
    return gradient.moved_to(without_partial(entry.sharding), "it is summed")


def _weight(weight: ParallelTensor) -> str:
    real = [axis for axis, size in weight.mesh.shape.items() if size > 1]
    cuts = [f"{p} on {a}" for a, p in weight.placements.items() if a in real and p != Replicate()]
    text = f"{weight.shape}, {' and '.join(cuts) or 'replicated'}"
    if weight.grad is None:
        return text + "; frozen" * (not weight.requires_grad)
    pending = [axis for axis in real if weight.grad.placements[axis] == Partial()]
    return text + f"; gradient summed once a step over {' and '.join(pending)}" * bool(pending)


def _traffic(stats: CommStats) -> str:
    parts = [
        f"{count} × {call} on {axis} ({stats.bytes_sent[call, axis]:,} B)"
        for (call, axis), count in stats.calls.items()
    ]
    return ", ".join(parts) or "no communication"
