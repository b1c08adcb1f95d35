"""An embedding whose table is cut by vocabulary.

A rank looks up the ids that fall in its own rows, and gives zeros for the rest. The true
embedding is the sum of these, so the result is Partial until one all-reduce.
"""

from typing import Any

import numpy as np

from ref3d.arrays import Array, as_matrix, namespace
from ref3d.errors import OutOfRangeError, UsageTypeError
from ref3d.nn.linear import as_tensor, same_cut
from ref3d.nn.module import Module, Parameter
from ref3d.sharding.placements import Replicate, Shard
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.tensor.op import Context, custom_op
from ref3d.tensor.random import Key


def check_ids(ids: Array, vocab: int, what: str, ctx: Context, ignored: Array = False) -> None:
    if ids.dtype.kind not in "iu":
        raise UsageTypeError(f"{what}s must be integers, not {ids.dtype}")
    valid = ((ids >= 0) & (ids.astype(np.int64) < vocab)) | ignored
    stray = f"a {what}"
    if isinstance(ids, np.ndarray) and not valid.all():  # looking on a GPU would stall it
        stray = f"{what} {ids[~valid][0]}"
    message = f"{stray} is outside a vocabulary of {vocab}; use 0 to {vocab - 1}"
    ctx.require(valid.all(), OutOfRangeError(message))


def own_ids(ids: Array, held: slice) -> tuple[Array, Array]:
    """For each of the flat ids, whether it is in this rank's rows, and its local row or else 0."""
    rows = ids.reshape(ids.size).astype(np.int64) - held.start
    mine = (rows >= 0) & (rows < held.stop - held.start)
    return mine, rows * mine


@custom_op("..., vocab width -> ... width", summed="vocab")
def embed(ids: Array, table: Array, *, ctx: Context) -> Array:
    check_ids(ids, ctx.shape("table")[0], "token id", ctx)
    xp, shape = namespace(table), (*ids.shape, table.shape[1])
    if not len(table):
        return xp.zeros(shape, table.dtype)
    mine, rows = own_ids(ids, ctx.slices("table")[0])
    return xp.where(mine[:, None], table[rows], 0).reshape(shape)


@embed.gradient("table")
def _(g: Array, ids: Array, ctx: Context) -> Array:
    """grad[row] += g, for each of this rank's ids."""
    xp, held = namespace(g), ctx.slices("table")[0]
    grad = xp.zeros((held.stop - held.start, g.shape[-1]), g.dtype)
    (mine, rows), g = own_ids(ids, held), as_matrix(g)
    if xp is not np:
        if grad.size:
            xp.add.at(grad, rows, xp.where(mine[:, None], g, 0))
    elif mine.any():  # NumPy's `add.at` is slow, so sort by row and sum each run of equal rows
        order = np.flatnonzero(mine)[rows[mine].argsort(kind="stable")]
        touched, starts = np.unique(rows[order], return_index=True)
        grad[touched] = np.add.reduceat(g[order], starts)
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
        requires_grad: bool = True,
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
            requires_grad=requires_grad,
        )

    def forward(self, ids: Any) -> ParallelTensor:
        ids = as_tensor(ids, self.weight.mesh)
        terms = embed(ids.redistribute({self.axis: Replicate()}), self.weight)
        return terms.redistribute({self.axis: same_cut(ids, self.axis, ids.ndim)})
