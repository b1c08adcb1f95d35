"""Cut a global batch into micro-batches, and each of those among the replicas.

Ten rows, for two replicas and two micro-batches. Each replica gets five, in unequal parts:

    micro-batch     0                 1
    rows            0 1 2 | 3 4 5     6 7 | 8 9
    replica           0       1        0     1

Data parallelism is no more than this: the inputs are Shard(0). Every op keeps them so, the loss
comes out Partial, and so does each weight's gradient.
"""

import contextlib
from typing import Any

import numpy as np

from ref3d.arrays import to_host
from ref3d.errors import UsageError, UsageTypeError
from ref3d.pipeline.stage import Microbatch
from ref3d.sharding.placements import Placement, Shard, consecutive, even_sizes, join_each
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.tensor.random import Key
from ref3d.training.layout import BATCH_AXES, SEQUENCE_AXIS, Layout


def as_batch(array: Any) -> np.ndarray:
    with contextlib.suppress(ValueError):  # rows of unequal lengths
        batch = to_host(array)
        if not batch.dtype.hasobject:
            return batch
    raise UsageTypeError(f"inputs and targets are each one array of numbers, not {array!r:.80}")


def cut_inputs(inputs: Any, mesh: Mesh, layout: Layout, key: Key) -> list[Microbatch]:
    """A small batch makes fewer micro-batches than asked for, rather than empty ones."""
    inputs = as_batch(inputs)
    least_dims = 2 if layout.sequence_parallel else 1
    if inputs.ndim < least_dims or not len(inputs):
        wanted = "[batch, seq, ...]" if layout.sequence_parallel else "[batch, ...]"
        raise UsageError(f"inputs must be an array {wanted} with rows, not of shape {inputs.shape}")

    # sizes[m][r] is the number of rows that replica r has in micro-batch m.
    rows_of_replicas = even_sizes(len(inputs), layout.replicas)
    by_replica = [even_sizes(rows, layout.asked_microbatches) for rows in rows_of_replicas]
    sizes = [each for each in zip(*by_replica) if any(each)]

    microbatches = []
    for own_sizes, rows in zip(sizes, consecutive(map(sum, sizes))):
        placements = _rows_by_replica(own_sizes, mesh)
        if layout.sequence_parallel:
            placements[SEQUENCE_AXIS] = Shard(1)
        tensor = ParallelTensor.from_dense(inputs[rows], mesh, placements)
        microbatches.append(Microbatch(tensor, rows.start, key))
    return microbatches


def _rows_by_replica(sizes: tuple[int, ...], mesh: Mesh) -> dict[str, Placement]:
    """With several batch axes, a piece on an outer one is the rows of all replicas inside it."""
    placements: dict[str, Placement] = {}
    for axis in reversed([axis for axis in BATCH_AXES if axis in mesh.shape]):
        placements[axis] = Shard(0, sizes)
        sizes = join_each(sizes, mesh.shape[axis])
    return placements
