"""The twin of the embedding's gradient, in `nn/embedding.py`."""

import numpy as np

from ref3d.arrays import Array


def scatter_add(values: Array, rows: Array, wanted: Array, length: int) -> Array:
    # NumPy's `add.at` is slow on whole rows. Sorting puts the values for one row next to each
    # other, and `reduceat` then sums all such runs in one call.
    out = np.zeros((length, values.shape[1]), values.dtype)
    if not wanted.any():
        return out
    by_row = rows[wanted].argsort(kind="stable")  # stable, so that the rounding is repeatable
    order = np.flatnonzero(wanted)[by_row]
    touched_rows, run_starts = np.unique(rows[order], return_index=True)
    out[touched_rows] = np.add.reduceat(values[order], run_starts)
    return out
