"""Expert parallelism: tokens travel to their experts and back (GShard; Lepikhin et al. 2020).

The ranks along `ep` hold different tokens, and different experts. Two all-to-alls bridge that:

                 rank 0: experts 0, 1     rank 1: expert 2
    tokens       a→0  b→2  c→1            d→2  e→0
    sorted       a  c │ b                 e │ d             by expert, and so by rank
    dispatch     a  c  e                  b  d              all-to-all
    regrouped    a  e │ c                 b  d              by expert again; each runs on its rows
    combine      a  c │ b                 e │ d             all-to-all, the same way back

A token that has chosen k experts travels as k copies. The pieces are as large as the routing makes
them, even empty, so no token is dropped (as in MegaBlocks; Gale et al. 2022).

This is the body of a `local_map`: it sees one rank's parts, and its backward is derived.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ref3d.arrays import Array, namespace
from ref3d.sharding.placements import consecutive
from ref3d.tensor import ParallelTensor
from ref3d.tensor.op import custom_op


def through_experts(
    mesh: Any,
    x: Any,
    chosen: ParallelTensor,
    weights: Any,
    up: ParallelTensor,
    down: ParallelTensor,
    *,
    axis: str,
    experts_of_ranks: Sequence[int],
    activation: Callable[[Any], Any],
) -> ParallelTensor:
    """x is [batch seq width], and `chosen` and `weights` are [batch seq k]."""
    group = mesh.group(axis)
    batch, seq, width = x.shape
    k = chosen.shape[-1]

    # Sort the copies by expert, and tell each rank how many are coming for each of its experts.
    expert_of_copy = chosen.to_dense().ravel()
    by_expert = np.argsort(expert_of_copy, kind="stable")
    counts = np.bincount(expert_of_copy, minlength=sum(experts_of_ranks))
    leaving = [counts[experts] for experts in consecutive(experts_of_ranks)]
    arriving = [each.to_dense() for each in group.all_to_all(leaving)]  # [ranks][own experts]

    copies = x.reshape(batch * seq, width)[by_expert // k]
    rows = _exchange(group, copies, leaving)  # dispatch

    # They have come in the order of their senders. Each expert wants its own side by side.
    expert_of_row = np.concatenate([np.repeat(np.arange(len(up)), each) for each in arriving])
    regrouped = np.argsort(expert_of_row, kind="stable")
    spans = consecutive(np.sum(arriving, axis=0).tolist())
    results = _run_experts(rows[regrouped], up, down, spans, activation)

    returned = _exchange(group, results[np.argsort(regrouped)], arriving)  # combine
    by_token = returned[np.argsort(by_expert)].reshape(batch, seq, k, width)
    return (by_token * weights[..., None]).sum(2)


def _exchange(group: Any, rows: Any, counts: list[np.ndarray]) -> Any:
    """Send each rank as many of the rows as its `counts` add up to."""
    pieces = [rows[span] for span in consecutive(int(each.sum()) for each in counts)]
    return np.concatenate(group.all_to_all(pieces))


def _run_experts(
    rows: ParallelTensor,
    up: ParallelTensor,
    down: ParallelTensor,
    spans: list[slice],
    activation: Callable[[Any], Any],
) -> Any:
    """Each expert is an MLP. `up` is [experts hidden (2) width], `down` [experts width hidden]."""
    experts, *outputs, width = up.shape
    hidden = grouped_linear(rows, up.reshape(experts, int(np.prod(outputs)), width), spans=spans)
    return grouped_linear(activation(hidden.reshape(len(rows), *outputs)), down, spans=spans)


@custom_op("rows inputs, experts outputs inputs -> rows outputs", whole="rows")
def grouped_linear(x: Array, weight: Array, *, spans: list[slice]) -> Array:
    """Expert e multiplies the rows `spans[e]`. On a GPU, this is known as a grouped GEMM."""
    xp = namespace(x)
    y = xp.empty((len(x), weight.shape[1]), xp.result_type(x, weight))
    for expert, rows in enumerate(spans):
        y[rows] = x[rows] @ weight[expert].T
    return y


@grouped_linear.gradient("x")
def _(g: Array, weight: Array, spans: list[slice]) -> Array:
    grad = namespace(g).empty((len(g), weight.shape[2]), g.dtype)
    for expert, rows in enumerate(spans):
        grad[rows] = g[rows] @ weight[expert]
    return grad


@grouped_linear.gradient("weight")
def _(g: Array, x: Array, spans: list[slice]) -> Array:
    grad = namespace(g).empty((len(spans), g.shape[1], x.shape[1]), g.dtype)
    for expert, rows in enumerate(spans):
        grad[expert] = g[rows].T @ x[rows]  # zeros, for an expert that no token has chosen
    return grad
