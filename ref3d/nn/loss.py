"""Cross-entropy over a vocabulary that stays sharded.

    loss = log Σ exp(z - m) - (z[target] - m),  where m = max z

Gathering the logits would send [tokens, vocab] numbers. Three per token are enough: the maximum,
and then the sum and the target's logit together. Backward sends nothing.
"""

from typing import Any

import numpy as np

from ref3d.arrays import Array, as_matrix, namespace, wide_dtype
from ref3d.errors import UsageError, UsageTypeError, check_choice
from ref3d.nn.embedding import check_ids, own_ids
from ref3d.nn.linear import as_tensor
from ref3d.sharding.placements import Replicate
from ref3d.tensor import ParallelTensor
from ref3d.tensor.op import Context, custom_op

IGNORE_INDEX = -100


@custom_op("... vocab, ... -> ...", combined="vocab")
def token_losses(
    logits: Array, targets: Array, *, ignore_index: int, dtype: np.dtype, ctx: Context
) -> tuple[Array, dict[str, Array]]:
    xp, z, flat = namespace(logits), as_matrix(logits), targets.reshape(targets.size)
    counted = flat != ignore_index
    check_ids(flat, ctx.shape("logits")[-1], "target", ctx, ignored=~counted)
    mine, columns = own_ids(flat, ctx.slices("logits")[-1])
    at_targets = xp.arange(len(z)), columns

    own_max = z.max(1) if z.size else xp.full(len(z), -np.inf, dtype)
    shifted = z - ctx.comm.all_reduce(own_max, "max")[:, None]
    terms = xp.zeros((2, len(z)), dtype)
    if z.size:
        terms[1] = xp.where(mine, shifted[at_targets], 0)
    slope = xp.exp(shifted, out=shifted)
    terms[0] = slope @ xp.ones(z.shape[1], dtype)
    total, at_target = ctx.comm.all_reduce(terms)

    if ctx.needs_grad and z.size:  # the loss's slope is softmax(z) - onehot(target)
        slope *= (1 / total)[:, None]
        slope[at_targets] -= mine
    losses = xp.where(counted, xp.log(total) - at_target, 0)
    return losses.reshape(targets.shape), {"slope": slope, "counted": counted}


@token_losses.gradient("logits")
def _(g: Array, slope: Array, counted: Array) -> Array:
    return (slope * (g.reshape(g.size) * counted)[:, None]).reshape(*g.shape, slope.shape[1])


def cross_entropy(
    logits: ParallelTensor,
    targets: Any,
    *,
    ignore_index: int = IGNORE_INDEX,
    reduction: str = "mean",
) -> ParallelTensor:
    """The loss of logits [..., vocab] against integer targets [...], however they are sharded.

    Targets that equal `ignore_index` count for nothing. "mean" divides by the number of the
    others, and is 0 if there are none. "sum" adds the losses up, and "none" returns them.
    """
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if not isinstance(logits, ParallelTensor) or logits.dtype.kind in "biuc":
        raise UsageTypeError("cross_entropy needs its logits as a ParallelTensor of floats")
    targets = as_tensor(targets, logits.mesh)
    if not logits.ndim or targets.shape != logits.shape[:-1]:
        raise UsageError(
            f"logits of shape {logits.shape} need targets of shape {logits.shape[:-1]}, "
            f"one class for each row, not {targets.shape}"
        )
    losses = token_losses(
        logits, targets, ignore_index=ignore_index, dtype=wide_dtype(logits.dtype)
    )
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    whole = targets.redistribute(dict.fromkeys(targets.mesh.shape, Replicate())).local
    count = targets.mesh.xp.maximum((whole != ignore_index).sum(), 1).astype(losses.dtype)
    return losses.sum() / count
