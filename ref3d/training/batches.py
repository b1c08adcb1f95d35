"""Cut a global batch into micro-batches, and each of those among the replicas.

Ten rows, for dp=2 and 2 micro-batches. Each replica gets five, though no piece is even:

    micro-batch     0                 1
    rows            0 1 2 | 3 4 5     6 7 | 8 9
    replica           0       1        0     1
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ref3d.arrays import to_host
from ref3d.errors import UsageError, UsageTypeError
from ref3d.pipeline.stage import Layer, Microbatch
from ref3d.sharding.placements import Shard, consecutive, even_sizes
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.tensor.random import Key
from ref3d.training.layout import Layout

Loss: TypeAlias = Callable[[ParallelTensor, ParallelTensor], ParallelTensor]


def as_batch(array: Any) -> np.ndarray:
    with contextlib.suppress(ValueError):
        if not (batch := to_host(array)).dtype.hasobject:
            return batch
    raise UsageTypeError(f"inputs and targets are each one array of numbers, not {array!r:.80}")


def cut_inputs(inputs: Any, mesh: Mesh, layout: Layout, key: Key) -> list[Microbatch]:
    """A small batch makes fewer micro-batches than asked for, rather than empty ones."""
    inputs = as_batch(inputs)
    if inputs.ndim < 1 + layout.sequence_parallel or not len(inputs):
        wanted = "[batch, seq, ...]" if layout.sequence_parallel else "[batch, ...]"
        raise UsageError(f"inputs must be an array {wanted} with rows, not of shape {inputs.shape}")
    count = layout.make_schedule().microbatches
    by_replica = [even_sizes(rows, count) for rows in even_sizes(len(inputs), layout.dp)]
    by_microbatch = [sizes for sizes in zip(*by_replica) if any(sizes)]
    sequence = {"tp": Shard(1)} if layout.sequence_parallel else {}
    return [
        Microbatch(
            ParallelTensor.from_dense(inputs[rows], mesh, {"dp": Shard(0, sizes), **sequence}),
            rows.start,
            key,
        )
        for sizes, rows in zip(by_microbatch, consecutive(map(sum, by_microbatch)))
    ]


def attach_losses(
    microbatches: list[Microbatch], targets: Any, loss: Loss, ignore_index: int | None, scale: float
) -> Iterator[Microbatch]:
    """Weigh each micro-batch's mean by its share of the targets: a mean of means is wrong."""
    targets, rows = as_batch(targets), consecutive(each.inputs.shape[0] for each in microbatches)
    if targets.shape[:1] != (rows[-1].stop,):
        raise UsageError(
            f"the inputs have {rows[-1].stop} rows, so the targets must too, not {targets.shape}"
        )
    counted = np.ones(targets.shape, bool)
    if ignore_index is not None and targets.dtype.kind in "iu":
        counted = targets != ignore_index
    for each, own in zip(microbatches, rows):
        # Replicated, so that the loss can count its targets without asking the other replicas.
        own_targets = ParallelTensor.from_dense(targets[own], each.inputs.mesh)
        layer = Layer("loss", partial(_mean_loss, loss, own_targets))
        share = int(counted[own].sum()) / max(1, int(counted.sum()))
        yield Microbatch(each.inputs, each.first_row, each.key, layer, share * scale)


def _mean_loss(loss: Loss, targets: ParallelTensor, outputs: ParallelTensor) -> ParallelTensor:
    value = loss(outputs, targets)
    if not isinstance(value, ParallelTensor) or value.shape != ():
        raise UsageTypeError(
            "the loss must return a ParallelTensor of shape (), its mean over the targets, "
            f"not {value!r}"
        )
    return value
