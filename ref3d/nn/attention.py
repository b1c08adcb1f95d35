"""Causal self-attention, parallel over heads.

Heads never interact, so a rank that holds whole heads needs no communication until the output
projection. To keep them whole, the fused projection's outputs are (heads, 3, head_dim), and not
one flat dim of all queries, then all keys, then all values.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ref3d.arrays import CACHE_BLOCK, Array, namespace
from ref3d.errors import UsageError, whole_number
from ref3d.nn.dropout import Dropout
from ref3d.nn.linear import ColumnParallelLinear, RowParallelLinear, same_cut
from ref3d.nn.module import Module, choose_seed
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.tensor.op import Context, custom_op
from ref3d.tensor.random import Field, Key

# Queries are taken this many at a time, with only the keys that they can see. That skips most of
# the masked half of the work, and keeps a tile of scores in the cache.
TILE = 64


Tile = tuple[slice, slice, slice]  # some sequences, some of their queries, and the keys they see


def _tiles(qkv: Array) -> list[Tile]:
    batch, seq, heads = qkv.shape[:3]
    rows, queries = max(1, batch), max(1, seq)  # a GPU takes all at once
    if isinstance(qkv, np.ndarray):
        rows, queries = max(1, 2 * CACHE_BLOCK // max(1, heads * seq * min(seq, TILE))), TILE
    return [
        (slice(row, min(batch, row + rows)), slice(start, end), slice(0, end))
        for row in range(0, batch, rows)
        for start in range(0, seq, queries)
        for end in [min(seq, start + queries)]
    ]


def _by_head(qkv: Array) -> Array:
    """[batch seq heads 3 d] as a view of shape [3 batch heads seq d]."""
    return qkv.transpose(3, 0, 2, 1, 4)


def _probabilities(qkv: Array) -> Iterator[Array]:
    """Each tile's softmax(q kᵀ / √d), as [batch heads keys queries], which is faster."""
    xp, (q, k, _) = namespace(qkv), _by_head(qkv)
    tiles = _tiles(qkv)
    most = tiles[0][1].stop if tiles else 0
    future = xp.tril(xp.full((most, most), -np.inf, qkv.dtype), -1)
    ones = xp.ones((1, qkv.shape[1]), qkv.dtype)
    for rows, queries, keys in tiles:
        count = queries.stop - queries.start
        p = k[rows, :, keys] @ (q[rows, :, queries] * qkv.shape[4] ** -0.5).mT
        p[:, :, queries] += future[:count, :count]
        p -= p.max(2, keepdims=True)
        xp.exp(p, out=p)
        p *= 1 / (ones[:, keys] @ p)
        yield p


def _masks(qkv: Array, drop: float, key: Key, start: int, ctx: Context) -> Iterator[Array]:
    """Each tile's dropout mask: its part of one global array [batch heads keys queries]."""
    (batch, seq, heads, _, _), held = ctx.shape("qkv"), ctx.slices("qkv")
    for rows, queries, keys in _tiles(qkv):
        where = slice(held[0].start + rows.start, held[0].start + rows.stop), held[2], keys, queries
        field = Field(key, (batch, heads, seq, seq), where, start)
        yield field.keep(namespace(qkv), drop) if drop else None


@custom_op("batch seq heads three d -> batch seq heads d", whole="seq d")
def attend(
    qkv: Array, *, drop: float = 0.0, key: Key = 0, start: int = 0, ctx: Context
) -> tuple[Array, dict[str, Any]]:
    """out = dropout(softmax(q kᵀ / √d + causal mask)) v, for each sequence and head."""
    xp, (_, _, v) = namespace(qkv), _by_head(qkv)
    out = xp.empty(qkv.shape[:3] + qkv.shape[4:], qkv.dtype)
    kept = []
    fresh = zip(_probabilities(qkv), _masks(qkv, drop, key, start, ctx))
    for (rows, queries, keys), (p, keep) in zip(_tiles(qkv), fresh):
        weights = p if keep is None else p * keep / (1 - drop)
        xp.matmul(weights.mT, v[rows, :, keys], out=out[rows, queries].swapaxes(1, 2))
        if ctx.recording and not ctx.frugal:
            kept.append([p, keep])
    return out, {"kept": kept}


@attend.gradient("qkv")
def _(g: Array, qkv: Array, kept: Any, drop: float, key: Key, start: int, ctx: Context) -> Array:
    """With dp = g vᵀ, the scores' gradient is ds = p (dp - Σ p dp); dq = ds k; dk = dsᵀ q."""
    xp = namespace(g)
    grad, ones = xp.zeros(qkv.shape, g.dtype), xp.ones((1, qkv.shape[1]), g.dtype)
    (q, k, v), (dq, dk, dv) = _by_head(qkv), _by_head(grad)
    kept = kept or zip(_probabilities(qkv), _masks(qkv, drop, key, start, ctx))
    for (rows, queries, keys), (p, keep) in zip(_tiles(qkv), kept):
        dout = g[rows, queries].swapaxes(1, 2)
        weights = p if keep is None else p * keep / (1 - drop)
        dv[rows, :, keys] += weights @ dout
        ds = v[rows, :, keys] @ (dout * qkv.shape[4] ** -0.5).mT
        ds *= weights
        ds -= p * (ones[:, keys] @ ds)
        xp.matmul(ds.mT, k[rows, :, keys], out=dq[rows, :, queries])
        dk[rows, :, keys] += ds @ q[rows, :, queries]
    return grad


class CausalSelfAttention(Module):
    """[batch seq width] to the same, with one all-reduce each way. Heads need not divide evenly."""

    def __init__(
        self,
        mesh: Mesh,
        width: int,
        heads: int,
        *,
        dropout: float = 0.0,
        seed: Key | None = None,
        std: float | None = None,
        out_std: float | None = None,
        dtype: Any = np.float32,
        axis: str = "tp",
    ) -> None:
        d, seed = head_dim(width, heads), choose_seed(mesh, seed)
        kind: dict[str, Any] = {"dtype": dtype, "axis": axis}
        self.qkv = ColumnParallelLinear(
            mesh, width, (heads, 3, d), seed=(seed, "qkv"), std=std, **kind
        )
        self.out = RowParallelLinear(
            mesh, (heads, d), width, seed=(seed, "out"), std=out_std, **kind
        )
        self.dropout = Dropout(dropout)

    def forward(self, x: Any) -> ParallelTensor:
        qkv = self.qkv(x)  # [batch seq heads/tp 3 d]
        options: dict[str, Any] = {}
        if self.training and self.dropout.p and qkv.ndim == 5:
            batch, seq, heads = qkv.shape[:3]
            key, start = qkv.mesh._draws.next_array((batch, heads, seq, seq))
            options = {"drop": self.dropout.p, "key": key, "start": start}
        return self.out(attend(qkv, **options), same_cut(x, self.out.axis, 2))


def head_dim(width: int, heads: int) -> int:
    if whole_number("width", width, 1) % whole_number("heads", heads, 1):
        raise UsageError(
            f"cannot split a width of {width} into {heads} heads; "
            f"use a width that is a multiple of the heads, such as {-(-width // heads) * heads}"
        )
    return width // heads
