"""The twin of `ops/scatter.py`, with no atomics: it sorts the tokens by row, and sums each run.

One row may have most of the tokens, and one thread would take long over them. So the sorted tokens
are cut into pieces. A first pass sums each run within each piece, and a second adds those sums up:

    rows      3 3 5 5 | 5 5 5 5 | 5 8 8 9
    pass 1    a . b . | c . . . | d e . f
    pass 2    out[3] = a,   out[5] = b + c + d,   out[8] = e,   out[9] = f
"""

from ref3d.arrays import Array, namespace, wide_dtype
from ref3d.kernels.cuda.kernel import PerElement, dense

PIECE = 64

_WHOSE_RUN = """
    const index_t first = i / width, column = i % width, row = rows[first];
    const bool starts_run = first == 0 || rows[first - 1] != row;
    const index_t next_piece = (first / PIECE + 1) * PIECE;
    if (row == length) return;
    Values total = 0;
"""

_sum_pieces = PerElement(
    "sum_runs_in_pieces",
    "tokens width length rows order values sums",
    _WHOSE_RUN
    + """
    if (!starts_run && first % PIECE) return;
    for (index_t at = first; at < min(tokens, next_piece) && rows[at] == row; at++) {
      total = total + load(values + order[at] * width + column);
    }
    store(sums + i, total);
    """,
)

_sum_runs = PerElement(
    "sum_runs",
    "tokens width length rows sums out",
    _WHOSE_RUN
    + """
    if (!starts_run) return;
    total = load(sums + i);
    for (index_t at = next_piece; at < tokens && rows[at] == row; at += PIECE) {
      total = total + load(sums + at * width + column);
    }
    store(out + row * width + column, total);
    """,
)


def scatter_add(values: Array, rows: Array, wanted: Array | None, length: int) -> Array:
    xp = namespace(values)
    tokens, width = values.shape
    out = xp.zeros((length, width), wide_dtype(values.dtype))
    if values.size == 0 or length == 0:
        return out
    if wanted is not None:
        rows = xp.where(wanted, rows, length)  # the others come after the last row
    order = xp.argsort(rows, kind="stable")
    sums = xp.empty(values.shape, out.dtype)
    runs = tokens, width, int(length), rows[order]
    _sum_pieces(values.size, *runs, order, dense(values), sums, run=width, PIECE=PIECE)
    _sum_runs(values.size, *runs, sums, out, run=width, PIECE=PIECE)
    return out
