"""The twin of the embedding's gradient, in `nn/embedding.py`.

CuPy's `add.at` uses atomics, whose order varies. Two ranks' copies of a replicated table would then
get gradients that differ in their last bits, and drift apart. Here the tokens are sorted by row,
and one thread adds up a row's tokens in their order.
"""

from ref3d.arrays import Array, namespace
from ref3d.kernels.cuda.kernel import PerElement, dense

_sum_runs = PerElement(
    "scatter_add",
    "values order starts width out",
    """
    const index_t row = i / width, column = i % width, end = starts[row + 1];
    Values total = 0;
    #pragma unroll 8
    for (index_t at = starts[row]; at < end; at++) {
      total = total + load(values + order[at] * width + column);
    }
    store(out + i, total);
    """,
)


def scatter_add(values: Array, rows: Array, wanted: Array, length: int) -> Array:
    xp = namespace(values)
    width = values.shape[1]
    if len(values) == 0 or length == 0:
        return xp.zeros((length, width), values.dtype)
    rows = xp.where(wanted, rows, length)  # the others come after the last row
    order = xp.argsort(rows, kind="stable")
    starts = xp.searchsorted(rows[order], xp.arange(length + 1))
    out = xp.empty((length, width), values.dtype)
    _sum_runs(out.size, dense(values), order, starts, width, out, run=width)
    return out
