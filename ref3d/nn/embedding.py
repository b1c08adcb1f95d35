"""An embedding whose table is cut by vocabulary.

A rank looks up the ids that fall in its own rows, and gives zeros for the rest. The true
embedding is the sum of these, so the result is Partial until one all-reduce.
"""

from typing import Any

import numpy as np

from ref3d.arrays import Array, as_matrix, namespace
from ref3d.errors import OutOfRangeError, UsageTypeError
from ref3d.layout.placements import Replicate, Shard
from ref3d.nn.linear import as_tensor, same_cut
from ref3d.nn.module import Module, Parameter
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.tensor.op import Context, custom_op
from ref3d.tensor.random import Key


def check_ids(ids: Array, vocab: int, what: str, fix: str) -> None:
    if ids.dtype.kind not in "iu":
        raise UsageTypeError(f"{what}s must be integers, not {ids.dtype}")
    if (strays := ids[(ids < 0) | (ids >= vocab)]).size:
        raise OutOfRangeError(f"{what} {strays[0]} is outside a vocabulary of {vocab}; {fix}")


def own_ids(ids: Array, rows: slice) -> tuple[Array, Array]:
    """The flat positions of the ids that fall in this rank's `rows`, and their local rows."""
    ids = ids.reshape(ids.size).astype(np.intp)
    (positions,) = ((ids >= rows.start) & (ids < rows.stop)).nonzero()
    return positions, ids[positions] - rows.start


@custom_op("..., vocab width -> ... width", summed="vocab")
def embed(ids: Array, table: Array, *, ctx: Context) -> Array:
    vocab = ctx.shape("table")[0]
    check_ids(ids, vocab, "token id", f"use ids from 0 to {vocab - 1}")
    positions, rows = own_ids(ids, ctx.slices("table")[0])
    out = namespace(table).zeros((ids.size, table.shape[1]), table.dtype)
    out[positions] = table[rows]
    return out.reshape(*ids.shape, table.shape[1])


@embed.gradient("table")
def _(g: Array, ids: Array, ctx: Context) -> Array:
    """`np.add.at(grad, rows, g)`, but faster: sort by row, and sum each run of equal rows."""
    xp, held = namespace(g), ctx.slices("table")[0]
    positions, rows = own_ids(ids, held)
    order = rows.argsort(kind="stable")
    touched, starts = xp.unique(rows[order], return_index=True)
    grad = xp.zeros((held.stop - held.start, g.shape[-1]), g.dtype)
    if rows.size:
        grad[touched] = xp.add.reduceat(as_matrix(g)[positions[order]], starts)
    return grad


class VocabParallelEmbedding(Module):
    """Token ids of any shape become vectors of `width`. The weight is [vocab/tp, width]."""

    def __init__(
        self,
        mesh: Mesh,
        vocab: int,
        width: int,
        *,
        seed: Key | None = None,
        std: float = 1.0,
        dtype: Any = np.float32,
        trainable: bool = True,
        axis: str = "tp",
    ) -> None:
        self.axis = axis
        self.weight = Parameter.normal(
            (vocab, width),
            mesh,
            {axis: Shard(0)},
            std=std,
            seed=seed,
            dtype=dtype,
            trainable=trainable,
        )

    def forward(self, ids: Any) -> ParallelTensor:
        ids = as_tensor(ids, self.weight.mesh)
        terms = embed(ids.redistribute({self.axis: Replicate()}), self.weight)
        return terms.redistribute({self.axis: same_cut(ids, self.axis, ids.ndim)})
