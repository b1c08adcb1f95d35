"""Sums as products with a vector of ones, which BLAS does faster than NumPy's `sum`."""

from functools import lru_cache

import numpy as np

from ref3d.arrays import Array


def column_sums(matrix: Array) -> Array:
    return constant(len(matrix), 1, matrix.dtype) @ matrix


@lru_cache(maxsize=64)
def constant(length: int, value: float, dtype: np.dtype) -> Array:
    """A vector of one value. All callers share it, so none may write to it."""
    return np.full(length, value, dtype)
