"""Scaled dot-product attention (Vaswani et al. 2017), on one rank's bare arrays.

    out = softmax(q kᵀ / √d) v,   where each query takes in only the keys that the mask shows it

Nothing here is parallel. Training and decoding both call `attention`, through the layer in
`attention.py`. In grouped-query attention (Ainslie et al. 2023), a group of query heads shares
one key-value head, which is simply broadcast:

    q, out    [batch kv_heads group queries d]
    k, v      [batch kv_heads   1    keys   d]

These definitions make the whole table of scores. On a CPU, twins in `kernels/cpu` get the same
result in tiles, as FlashAttention does (Dao et al. 2022).
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ref3d.arrays import Array, namespace
from ref3d.kernels import replaceable
from ref3d.nn.dropout import DropoutMask


@dataclass(frozen=True, slots=True)
class CausalMask:
    """A token sees itself and earlier tokens.

    The first query is `offset` tokens after the first key: 0 in training, and the number of cached
    tokens in decoding. It is never negative, so every query sees at least one key.
    """

    offset: int = 0

    def visible(self, xp: Any, queries: int, keys: int) -> Array:
        """[queries keys]: whether the query sees the key."""
        query_positions = xp.arange(queries) + self.offset
        return xp.arange(keys) <= query_positions[:, None]


def _softmax_of_scores(q: Array, k: Array, mask: CausalMask) -> tuple[Array, Array]:
    """How much each query attends to each key, and the log of each query's denominator."""
    xp = namespace(q)
    scores = q @ k.mT / math.sqrt(q.shape[-1])  # [batch kv_heads group queries keys]
    visible = mask.visible(xp, *scores.shape[-2:])
    scores = xp.where(visible, scores, -np.inf)  # exp(-inf) = 0, so a hidden key gets no weight

    # Shifting a query's scores changes no probability, and keeps exp from overflowing.
    largest = scores.max(-1, keepdims=True) if scores.size else 0  # an empty shard has none
    exps = xp.exp(scores - largest)
    total = exps.sum(-1, keepdims=True)
    log_sum_exp = largest + xp.log(total)
    return exps / total, log_sum_exp[..., 0]


@replaceable
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: CausalMask,
    dropout: DropoutMask | None = None,
    kept: list[Any] | None = None,
) -> tuple[Array, Array]:
    """The output, and the log-sum-exp of each query's scores, [batch kv_heads group queries].

    With the log-sum-exp, outputs for separate blocks of keys can be merged into the output for all
    of them, which is the idea of ring attention (Liu et al. 2023).

    If `kept` is a list, what `attention_backward` would have to recompute is appended to it.
    With neither that nor dropout, the batch dim may be left out.
    """
    probabilities, log_sum_exp = _softmax_of_scores(q, k, mask)
    keep = _draw(dropout, namespace(q))
    if kept is not None:
        kept.append([probabilities, keep])
    weights = _drop(probabilities, keep, dropout)
    return weights @ v, log_sum_exp


@replaceable
def attention_backward(
    g: Array,
    q: Array,
    k: Array,
    v: Array,
    mask: CausalMask,
    dropout: DropoutMask | None,
    kept: list[Any] | None,
    out: tuple[Array, Array, Array],
) -> None:
    """Given `g`, the output's gradient, write those of q, k and v into the arrays `out`."""
    if kept:
        [[probabilities, keep]] = kept
    else:
        probabilities, _ = _softmax_of_scores(q, k, mask)
        keep = _draw(dropout, namespace(q))
    weights = _drop(probabilities, keep, dropout)

    # Back through `weights @ v`, and through dropout.
    d_probabilities = _drop(g @ v.mT, keep, dropout)
    # Back through the softmax. A hidden key has probability 0, so the mask needs no step.
    expected = (probabilities * d_probabilities).sum(-1, keepdims=True)
    d_scores = probabilities * (d_probabilities - expected) / math.sqrt(q.shape[-1])

    # k and v were broadcast over the group, so their gradients are summed over it.
    dq, dk, dv = out
    dq[...] = d_scores @ k
    dk[...] = (d_scores.mT @ q).sum(2, keepdims=True)
    dv[...] = (weights.mT @ g).sum(2, keepdims=True)


def _draw(dropout: DropoutMask | None, xp: Any) -> Array | None:
    """Which probabilities survive. The mask is drawn as [... keys queries], as tiles use it."""
    return None if dropout is None else dropout.keep(xp).mT


def _drop(x: Array, keep: Array | None, dropout: DropoutMask | None) -> Array:
    return x if dropout is None else x * keep / (1 - dropout.p)
