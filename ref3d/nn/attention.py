"""Causal self-attention, parallel over heads, as in Megatron-LM (Shoeybi et al. 2019).

    x                    [batch seq width]
    column parallel  ->  [batch seq kv_heads/tp group+2 d]     f: all-reduce in backward
    attention        ->  [batch seq kv_heads/tp group×d]       nothing is sent
    row parallel     ->  [batch seq width]                     g: all-reduce in forward

Heads never interact, so a rank that holds whole heads computes their attention alone, by the
formula in `dot_product.py`. To keep heads whole, the fused projection gives each key-value head
`group + 2` *slots*: the `group` queries that share it, then its key, then its value. In multi-head
attention the group is 1; more is grouped-query attention (Ainslie et al. 2023).
"""

import math
from typing import Any

import numpy as np

from ref3d.arrays import Array, Shape, namespace
from ref3d.errors import UsageError, check_number, whole_number
from ref3d.nn.cache import KVCache
from ref3d.nn.dot_product import CausalMask, attention, attention_backward
from ref3d.nn.dropout import Dropout, DropoutMask
from ref3d.nn.linear import DEFAULT_AXIS, ColumnParallelLinear, RowParallelLinear, placement_like
from ref3d.nn.module import Module, choose_seed
from ref3d.nn.rotary import rotate
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.tensor.op import Context, custom_op
from ref3d.tensor.random import Field, Key

# A long prompt attends this many queries at a time (chunked prefill), so that the memory for its
# scores grows with its length, and not with the square of it.
PREFILL_CHUNK = 256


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
        axis: str = DEFAULT_AXIS,
    ) -> None:
        kv_heads, group, head_dim = head_shape(width, heads, kv_heads, head_dim, rope_theta)
        seed = choose_seed(mesh, seed)
        self.rope_theta = rope_theta
        self.dropout = Dropout(dropout)
        self.qkv = ColumnParallelLinear(
            mesh,
            width,
            (kv_heads, group + 2, head_dim),
            bias=bias,
            seed=(seed, "qkv"),
            std=std,
            dtype=dtype,
            requires_grad=requires_grad,
            axis=axis,
        )
        self.qkv.weight.matrices = f"out {group}+1+1 out in"  # the queries', keys' and values'
        self.out = RowParallelLinear(
            mesh,
            (kv_heads, group * head_dim),
            width,
            bias=bias,
            seed=(seed, "out"),
            std=out_std,
            dtype=dtype,
            requires_grad=requires_grad,
            axis=axis,
        )

    def forward(self, x: Any, cache: KVCache | None = None) -> ParallelTensor:
        qkv = self.qkv(x)  # f, and then [batch seq kv_heads/tp group+2 d]
        if qkv.ndim != 5:
            raise UsageError(f"attention takes [batch, seq, width], not {qkv.ndim - 2} dims")
        if self.rope_theta:
            positions = cache.positions if cache else np.arange(qkv.shape[1])
            qkv = rotate(qkv, positions=positions, theta=self.rope_theta)

        if cache:
            mixed = attend_with_cache(qkv, cache=cache, layer=self)
        elif self.dropout.p > 0 and self.training:
            key, start = qkv.mesh.draws.next_array(_scores_shape(qkv.shape))
            mixed = attend(qkv, drop=self.dropout.p, key=key, start=start)
        else:
            mixed = attend(qkv)  # [batch seq kv_heads/tp group×d]
        return self.out(mixed, placement_like(x, self.out.axis, token_dims=2))  # ends with g


# Sequences and heads may be sharded. Tokens may not, since each needs all the earlier ones.
@custom_op("batch seq heads slots d -> batch seq heads out", whole="seq")
def attend(
    qkv: Array, *, drop: float = 0.0, key: Key = 0, start: int = 0, ctx: Context
) -> tuple[Array, dict[str, Any]]:
    """Attention within each sequence, for this rank's sequences and heads."""
    # The probabilities take seq² memory, and are cheap to compute again. So selective activation
    # checkpointing (Korthikanti et al. 2022) does not keep them.
    kept: list[Any] | None = [] if ctx.needs_grad and not ctx.recompute else None
    q, k, v = _split(qkv)
    out, _ = attention(q, k, v, CausalMask(), _dropout_mask(drop, key, start, ctx), kept)
    return _join_heads(out), {"kept": kept}


@attend.gradient("qkv")
def _(g: Array, qkv: Array, kept: Any, drop: float, key: Key, start: int, ctx: Context) -> Array:
    batch, seq, kv_heads, slots, head_dim = qkv.shape
    g = _heads_first(g.reshape(batch, seq, kv_heads, slots - 2, head_dim))
    q, k, v = _split(qkv)
    dropout = _dropout_mask(drop, key, start, ctx)
    # The gradient is fused as qkv is, so its three parts are written into views of it.
    grad = namespace(g).empty(qkv.shape, g.dtype)
    attention_backward(g, q, k, v, CausalMask(), dropout, kept, out=_split(grad))
    return grad


@custom_op("batch seq heads slots d -> batch seq heads out", whole="batch seq")
def attend_with_cache(qkv: Array, *, cache: KVCache, layer: object) -> Array:
    """The same, for one row of packed sequences that each go on from their cached tokens."""
    _, seq, kv_heads, slots, head_dim = qkv.shape
    out = namespace(qkv).empty((1, seq, kv_heads, slots - 2, head_dim), qkv.dtype)
    out_by_head = _heads_first(out)[0]  # [kv_heads group seq d]
    qkv_by_head = _heads_first(qkv)[0]  # [kv_heads slots seq d]
    for sequence, span in cache.spans.items():
        stored = cache.extend(sequence, layer, qkv_by_head[:, -2:, span])  # [kv_heads 2 tokens d]
        cached_before = stored.shape[2] - (span.stop - span.start)
        for start in range(span.start, span.stop, PREFILL_CHUNK):
            stop = min(span.stop, start + PREFILL_CHUNK)
            earlier = cached_before + start - span.start  # tokens of the sequence before the chunk
            seen = earlier + stop - start
            q = qkv_by_head[:, :-2, start:stop]
            k = stored[:, :1, :seen]
            v = stored[:, 1:, :seen]
            mixed, _ = attention(q, k, v, CausalMask(earlier))
            out_by_head[:, :, start:stop] = mixed
    return out.reshape(1, seq, kv_heads, (slots - 2) * head_dim)


def _heads_first(x: Array) -> Array:
    """[batch seq kv_heads slots d], as a view of shape [batch kv_heads slots seq d]."""
    return x.transpose(0, 2, 3, 1, 4)


def _split(qkv: Array) -> tuple[Array, Array, Array]:
    """Views of the queries, keys and values, in the shapes that `attention` takes."""
    by_head = _heads_first(qkv)
    return by_head[:, :, :-2], by_head[:, :, -2:-1], by_head[:, :, -1:]


def _join_heads(out: Array) -> Array:
    """[batch kv_heads group seq d] to [batch seq kv_heads group×d]."""
    batch, kv_heads, group, seq, head_dim = out.shape
    return out.transpose(0, 3, 1, 2, 4).reshape(batch, seq, kv_heads, group * head_dim)


def _scores_shape(qkv_shape: Shape) -> Shape:
    batch, seq, kv_heads, slots, _ = qkv_shape
    return batch, kv_heads, slots - 2, seq, seq


def _dropout_mask(drop: float, key: Key, start: int, ctx: Context) -> DropoutMask | None:
    """This rank's sequences and heads of one global mask, so that no layout changes it."""
    if drop == 0:
        return None
    shape = _scores_shape(ctx.shape("qkv"))
    own_sequences, tokens, own_heads, _, _ = ctx.slices("qkv")
    whole_group = slice(0, shape[2])
    shard = (own_sequences, own_heads, whole_group, tokens, tokens)
    return DropoutMask(Field(key, shape, shard, start), drop)


def head_shape(
    width: int, heads: int, kv_heads: int | None, head_dim: int | None, rope_theta: float | None
) -> tuple[int, int, int]:
    """The key-value heads, the queries that share each, and a head's size. All are checked."""
    width = whole_number("width", width, 1)
    heads = whole_number("heads", heads, 1)
    if head_dim is None and width % heads != 0:
        raise UsageError(
            f"cannot split a width of {width} into {heads} heads; use a width that is a multiple "
            f"of the heads, such as {math.ceil(width / heads) * heads}"
        )
    kv_heads = heads if kv_heads is None else whole_number("kv_heads", kv_heads, 1)
    head_dim = width // heads if head_dim is None else whole_number("head_dim", head_dim, 1)
    if heads % kv_heads != 0:
        raise UsageError(f"{heads} heads cannot share {kv_heads} key-value heads; use a divisor")
    if rope_theta is not None:
        check_number("rope_theta", rope_theta, 1)
        if head_dim % 2 != 0:
            raise UsageError(
                f"rotary positions turn pairs, so use an even head size, not {head_dim}"
            )
    return kv_heads, heads // kv_heads, head_dim
