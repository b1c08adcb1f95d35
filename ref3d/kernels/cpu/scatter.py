"""The twin of `ops/scatter.py`."""

import numpy as np

from ref3d.arrays import Array


def scatter_add(values: Array, rows: Array, wanted: Array | None, length: int) -> Array:
    out = np.zeros((length, values.shape[1]), values.dtype)
    tokens = np.arange(len(rows)) if wanted is None else np.flatnonzero(wanted)
    if out.size == 0 or len(tokens) == 0:
        return out
    if values.shape[1] == 1:
        np.add.at(out[:, 0], rows[tokens], values[tokens, 0])
        return out
    # NumPy's `add.at` is slow on whole rows. Sorting puts the values for one row next to each
    # other, and `reduceat` then sums all such runs in one call.
    order = tokens[rows[tokens].argsort(kind="stable")]  # stable, so the rounding is repeatable
    touched_rows, run_starts = np.unique(rows[order], return_index=True)
    out[touched_rows] = np.add.reduceat(values[order], run_starts)
    return out
