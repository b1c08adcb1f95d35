"""A model's plan: where each weight lies, and what each layer really sends."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from ref3d.arrays import is_float
from ref3d.comm.endpoint import CommStats
from ref3d.errors import UsageError
from ref3d.sharding.placements import Partial, Replicate
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.tensor.autograd import Backward, Gradient, Leaf, without_partial
from ref3d.tensor.redistribute import redistribute


class PlannedLayer(NamedTuple):
    name: str
    function: Callable[[ParallelTensor], ParallelTensor]
    weights: Mapping[str, ParallelTensor]


def describe(layers: list[PlannedLayer], weights: Sequence[ParallelTensor], example: Any) -> str:
    """`weights` are all of the model's."""
    if not isinstance(example, ParallelTensor):
        if not weights:
            raise UsageError("a model with no weights needs its example as a ParallelTensor")
        example = ParallelTensor.from_dense(example, weights[0].mesh)
    mesh = example.mesh
    with _on_scratch_paper(weights, mesh):
        forward, backward = _count([layer.function for layer in layers], example)
        lines = [f"Plan on {mesh}, with the bytes that rank {mesh.comm.rank} sends"]
        for layer, sent, sent_back in zip(layers, forward, backward):
            width = max(map(len, [*layer.weights, "backward"]))
            lines.append(layer.name)
            lines += [f"  {key:{width}}  {_weight(each)}" for key, each in layer.weights.items()]
            lines.append(f"  {'forward':{width}}  {_traffic(sent)}")
            lines.append(f"  {'backward':{width}}  {_traffic(sent_back)}")
    return "\n".join(lines)


@contextlib.contextmanager
def _on_scratch_paper(weights: Sequence[ParallelTensor], mesh: Mesh) -> Iterator[None]:
    """Gradients and random draws inside this block are thrown away."""
    origins = [weight.origin for weight in weights]
    draws = mesh.draws
    mesh.draws = replace(draws)
    for weight in weights:
        weight.origin = weight.origin and Leaf(weight.origin.sharding)
    try:
        yield
    finally:
        mesh.draws = draws
        for weight, origin in zip(weights, origins):
            weight.origin = origin


def _count(layers: list[Any], x: ParallelTensor) -> tuple[list[CommStats], list[CommStats]]:
    mesh, tapes = x.mesh, []
    marks = [mesh.comm.stats()]
    for layer in layers:
        entry = Leaf(x.sharding, is_weight=False) if is_float(x.dtype) else None
        x = layer(ParallelTensor.wrap(x.local, mesh, x.sharding, entry))
        tapes.append((entry, x.origin))
        marks.append(mesh.comm.stats())
    gradient: Gradient | None = Gradient(mesh.xp.ones_like(x.local), without_partial(x.sharding))
    for entry, origin in reversed(tapes):
        if origin and gradient:
            Backward([(origin, gradient)], mesh).run()
        gradient = entry.take() if entry else None
        if entry and gradient:  # the layer that leaves a sum pending is charged for it
            whole = without_partial(entry.sharding)
            gradient = Gradient(
                redistribute(gradient.local, gradient.sharding, whole, mesh, "it is summed"), whole
            )
        marks.append(mesh.comm.stats())
    sent = [after - before for before, after in pairwise(marks)]
    return sent[: len(layers)], sent[len(layers) :][::-1]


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
