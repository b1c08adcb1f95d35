"""The loss and the gradient's norm: two sums over the whole model, taken in one all-reduce.

Each rank adds up what it holds. A shard, or a term of a Partial tensor, is held by no other rank
and always counts. A replicated tensor has copies, of which only the first counts. Placements say
which is which, so every element is in the total exactly once. Extra losses are summed likewise.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ref3d.arrays import Array, widen
from ref3d.kernels import replaceable
from ref3d.pipeline.stage import Microbatch
from ref3d.tensor import Mesh, ParallelTensor


def is_first_copy(x: ParallelTensor) -> bool:
    copies = x.mesh.group(*x.sharding.copied_along())
    return copies.rank == 0


def term_of_loss(microbatches: Sequence[Microbatch], losses: Sequence[ParallelTensor]) -> Array:
    """Only the last stage has any losses. The others add 0."""
    return sum(
        microbatch.share * loss.local.astype(np.float64)
        for microbatch, loss in zip(microbatches, losses)
        if is_first_copy(loss)
    )


def terms_of_extra_losses(microbatches: Sequence[Microbatch]) -> dict[str, Array]:
    """By name, for those that this rank's layers have added. Each is a mean over all rows."""
    rows = sum(microbatch.rows for microbatch in microbatches)
    terms: dict[str, Array] = {}
    for microbatch in microbatches:
        for name, per_row in microbatch.extra_losses:
            if is_first_copy(per_row):
                terms[name] = terms.get(name, 0) + widen(per_row.local).sum(dtype=np.float64) / rows
    return terms


def term_of_squared_norm(gradients: Iterable[ParallelTensor]) -> Array:
    """The gradients must be fully summed: the square of a sum is not the sum of the squares."""
    counted = [each.local for each in gradients if is_first_copy(each)]
    return sum_of_squares(*counted) if counted else 0


@replaceable
def sum_of_squares(*arrays: Array) -> Array:
    """In float64, where the square of any float32 fits. Or else a large shard might overflow."""
    return sum((x.astype(np.float64) ** 2).sum() for x in arrays)


def sum_over_ranks(mesh: Mesh, *terms: Array) -> list[float]:
    """On a GPU, this is the one time in a step that the host waits."""
    own = mesh.xp.zeros(len(terms), np.float64)
    for index, term in enumerate(terms):
        own[index] = term
    return mesh.comm.all_reduce(mesh.to_host(own)).tolist()


def sum_by_name(mesh: Mesh, terms: Mapping[str, Array]) -> dict[str, float]:
    """A stage knows only the names that its own layers use, so the ranks first pool those."""
    names = sorted({name for own in mesh.comm.share("names", tuple(terms)) for name in own})
    return dict(zip(names, sum_over_ranks(mesh, *(terms.get(name, 0) for name in names))))
