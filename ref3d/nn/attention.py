"""Causal self-attention, parallel over heads.

Heads never interact, so a rank that holds whole heads needs no communication until the output
projection. To keep them whole, the fused projection's outputs are (kv_heads, group + 2, head_dim):
for each key-value head, the `group` queries that share it, then its key, then its value. In plain
attention the group is 1; more is grouped-query attention (Ainslie et al. 2023).
"""

import itertools
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from ref3d.arrays import CACHE_BLOCK, Array, Shape, constant, namespace
from ref3d.errors import UsageError, check_number, whole_number
from ref3d.nn.cache import KVCache
from ref3d.nn.dropout import Dropout
from ref3d.nn.linear import ColumnParallelLinear, RowParallelLinear, same_cut
from ref3d.nn.module import Module, choose_seed
from ref3d.nn.rotary import rotate
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.tensor.op import Context, custom_op
from ref3d.tensor.random import Field, Key

# Queries are taken this many at a time, with only the keys that they can see. That skips most of
# the masked half of the work, and keeps a tile of scores in the cache.
TILE = 64
SAFE = 40  # exp(±40), and any sum or ratio of such, is an ordinary float32

Tile = tuple[slice, slice, slice]  # some sequences, some of their queries, and the keys they see

_RULE = "batch seq heads slots d -> batch seq heads out"


def _tiles(qkv: Array) -> list[Tile]:
    """A sequence's last queries come first, since they see all of its keys."""
    return _tiles_of(qkv.shape, isinstance(qkv, np.ndarray), TILE)


@lru_cache(maxsize=64)
def _tiles_of(shape: Shape, on_cpu: bool, tile: int) -> list[Tile]:
    batch, seq, heads, slots, _ = shape
    rows, queries = max(1, batch), max(1, seq)  # a GPU takes all at once
    if on_cpu:
        scores = heads * (slots - 2) * seq * min(seq, tile)
        rows, queries = max(1, 2 * CACHE_BLOCK // max(1, scores)), tile
    return [
        (slice(row, min(batch, row + rows)), slice(start, end), slice(0, end))
        for row in range(0, batch, rows)
        for start in reversed(range(0, seq, queries))
        for end in [min(seq, start + queries)]
    ]


def _by_head(x: Array) -> Array:
    """[batch seq heads slots d] as a view of shape [batch heads slots seq d]."""
    return x.transpose(0, 2, 3, 1, 4)


def _split(qkv: Array) -> tuple[Array, Array, Array]:
    """Views by head. The one key and the one value broadcast over their group of queries."""
    x = _by_head(qkv)
    return x[:, :, :-2], x[:, :, -2:-1], x[:, :, -1:]


def _future(xp: Any, queries: int, dtype: np.dtype) -> Array:
    """[keys queries]: -inf where the key comes after the query, and else 0."""
    return xp.tril(xp.full((queries, queries), -np.inf, dtype), -1)


@lru_cache(maxsize=8)
def _future_on_host(queries: int, dtype: np.dtype) -> np.ndarray:
    return _future(np, queries, dtype)


def _softmax_of_scores(q: Array, k: Array) -> Array:
    """softmax(q kᵀ / √d), the queries being the last tokens. [... keys queries] is faster."""
    xp, count, p = namespace(q), q.shape[-2], k @ q.mT
    p *= q.shape[-1] ** -0.5
    # Subtracting each query's largest score only keeps exp in range, and is mostly not needed.
    in_range = xp is np and p.min(initial=0) > -SAFE and p.max(initial=0) < SAFE
    if count > 1:
        future = _future_on_host(count, p.dtype) if xp is np else _future(xp, count, p.dtype)
        p[..., -count:, :] += future
    if not in_range:
        p -= p.max(-2, keepdims=True)
    xp.exp(p, out=p)
    p *= 1 / (constant(xp, p.shape[-2], 1, p.dtype)[None] @ p)
    return p


def _probabilities(qkv: Array) -> Iterator[Array]:
    q, k, _ = _split(qkv)
    for rows, queries, keys in _tiles(qkv):
        yield _softmax_of_scores(q[rows, ..., queries, :], k[rows, ..., keys, :])


def _masks(qkv: Array, drop: float, key: Key, start: int, ctx: Context) -> Iterator[Array]:
    """Each tile's dropout mask: its part of one global array [batch heads group keys queries]."""
    if not drop:
        yield from itertools.repeat(None)
    (batch, seq, heads, slots, _), held = ctx.shape("qkv"), ctx.slices("qkv")
    for rows, queries, keys in _tiles(qkv):
        own = slice(held[0].start + rows.start, held[0].start + rows.stop)
        where = own, held[2], slice(0, slots - 2), keys, queries
        field = Field(key, (batch, heads, slots - 2, seq, seq), where, start)
        yield field.keep(namespace(qkv), drop)


def _room_for_output(qkv: Array) -> tuple[Array, Array]:
    """[batch seq heads group × d], and a view of it by head."""
    *outer, slots, d = qkv.shape
    out = namespace(qkv).empty((*outer, slots - 2, d), qkv.dtype)
    return out.reshape(*outer, (slots - 2) * d), _by_head(out)


@custom_op(_RULE, whole="seq")
def attend(
    qkv: Array, *, drop: float = 0.0, key: Key = 0, start: int = 0, ctx: Context
) -> tuple[Array, dict[str, Any]]:
    """out = dropout(softmax(q kᵀ / √d + causal mask)) v, for each sequence and head."""
    xp, (_, _, v), (out, by_head) = namespace(qkv), _split(qkv), _room_for_output(qkv)
    kept = []
    fresh = zip(_probabilities(qkv), _masks(qkv, drop, key, start, ctx))
    for (rows, queries, keys), (p, keep) in zip(_tiles(qkv), fresh):
        weights = p if keep is None else p * keep / (1 - drop)
        xp.matmul(weights.mT, v[rows, ..., keys, :], out=by_head[rows, ..., queries, :])
        if ctx.needs_grad and not ctx.recompute:
            kept.append([p, keep])
    return out, {"kept": kept}


@attend.gradient("qkv")
def _(g: Array, qkv: Array, kept: Any, drop: float, key: Key, start: int, ctx: Context) -> Array:
    """With dp = g vᵀ, the scores' gradient is ds = p (dp - Σ p dp); dq = ds k; dk = dsᵀ q."""
    xp, (*outer, slots, d) = namespace(g), qkv.shape
    grad, ones = xp.empty(qkv.shape, g.dtype), constant(xp, qkv.shape[1], 1, g.dtype)[None]
    (q, k, v), (dq, dk, dv) = _split(qkv), _split(grad)
    g, scaled_g = (_by_head(each.reshape(*outer, slots - 2, d)) for each in (g, g * d**-0.5))

    def collect(a: Array, b: Array, total: Array) -> None:
        """total += a @ b, summed over the group. A sequence's first tile finds it unwritten."""
        is_first = total.shape[-2] == qkv.shape[1]
        if is_first and slots == 3:
            xp.matmul(a, b, out=total)
            return
        term = a @ b if slots == 3 else (a @ b).sum(2, keepdims=True)
        if is_first:
            total[...] = term
        else:
            total += term

    kept = kept or zip(_probabilities(qkv), _masks(qkv, drop, key, start, ctx))
    for (rows, queries, keys), (p, keep) in zip(_tiles(qkv), kept):
        asking, seen = (rows, ..., queries, slice(None)), (rows, ..., keys, slice(None))
        weights = p if keep is None else p * keep / (1 - drop)
        collect(weights, g[asking], dv[seen])
        ds = v[seen] @ scaled_g[asking].mT
        ds *= weights
        ds -= p * (ones[:, keys] @ ds)
        xp.matmul(ds.mT, k[seen], out=dq[asking])
        collect(ds, q[asking], dk[seen])
    return grad


@custom_op(_RULE, whole="batch seq")
def attend_with_cache(qkv: Array, *, cache: KVCache, layer: object) -> Array:
    """The same, for a row of packed sequences that each go on from their cached tokens."""
    q, (out, by_head) = _by_head(qkv)[:, :, :-2], _room_for_output(qkv)
    for sequence, span in cache.spans.items():
        new = qkv[0, span, :, -2:].transpose(2, 1, 0, 3)
        keys, values = cache.extend(sequence, layer, new)[:, :, None]
        for start in range(span.start, span.stop, 4 * TILE):
            queries = slice(start, min(span.stop, start + 4 * TILE))
            seen = keys.shape[2] - (span.stop - queries.stop)
            p = _softmax_of_scores(q[0, :, :, queries], keys[:, :, :seen])
            by_head[0, :, :, queries] = p.mT @ values[:, :, :seen]
    return out


class CausalSelfAttention(Module):
    """[batch seq width] to the same, with one all-reduce each way. Heads need not divide evenly.

    `kv_heads` are what the ranks share out. `rope_theta` turns rotary positions on.
    """

    def __init__(
        self,
        mesh: Mesh,
        width: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        rope_theta: float | None = None,
        bias: bool = True,
        dropout: float = 0.0,
        seed: Key | None = None,
        std: float | None = None,
        out_std: float | None = None,
        dtype: Any = np.float32,
        requires_grad: bool = True,
        axis: str = "tp",
    ) -> None:
        kv, group, d = head_shape(width, heads, kv_heads, head_dim, rope_theta)
        seed, self.rope_theta, self.dropout = choose_seed(mesh, seed), rope_theta, Dropout(dropout)
        kind: dict[str, Any] = {"bias": bias, "dtype": dtype, "axis": axis}
        kind["requires_grad"] = requires_grad
        ins, outs = (kv, group + 2, d), (kv, group * d)
        self.qkv = ColumnParallelLinear(mesh, width, ins, seed=(seed, "qkv"), std=std, **kind)
        self.out = RowParallelLinear(mesh, outs, width, seed=(seed, "out"), std=out_std, **kind)

    def forward(self, x: Any, cache: KVCache | None = None) -> ParallelTensor:
        qkv = self.qkv(x)  # [batch seq kv_heads/tp group+2 d]
        if qkv.ndim != 5:
            raise UsageError(f"attention takes [batch, seq, width], not {qkv.ndim - 2} dims")
        batch, seq, heads, slots, _ = qkv.shape
        if self.rope_theta:
            positions = cache.positions if cache else np.arange(seq)
            qkv = rotate(qkv, positions=positions, theta=self.rope_theta)
        if cache:
            mixed = attend_with_cache(qkv, cache=cache, layer=self)
        elif self.training and self.dropout.p:
            key, start = qkv.mesh.draws.next_array((batch, heads, slots - 2, seq, seq))
            mixed = attend(qkv, drop=self.dropout.p, key=key, start=start)
        else:
            mixed = attend(qkv)
        return self.out(mixed, same_cut(x, self.out.axis, 2))


def head_shape(
    width: int, heads: int, kv_heads: int | None, head_dim: int | None, rope_theta: float | None
) -> tuple[int, int, int]:
    """The key-value heads, the queries that share each, and a head's size."""
    if whole_number("width", width, 1) % whole_number("heads", heads, 1) and head_dim is None:
        raise UsageError(
            f"cannot split a width of {width} into {heads} heads; "
            f"use a width that is a multiple of the heads, such as {-(-width // heads) * heads}"
        )
    kv = heads if kv_heads is None else whole_number("kv_heads", kv_heads, 1)
    d = width // heads if head_dim is None else whole_number("head_dim", head_dim, 1)
    if heads % kv:
        raise UsageError(f"{heads} heads cannot share {kv} key-value heads; use a divisor")
    if rope_theta is not None:
        check_number("rope_theta", rope_theta, 1)
        if d % 2:
            raise UsageError(f"rotary positions turn pairs, so use an even head size, not {d}")
    return kv, heads // kv, d
