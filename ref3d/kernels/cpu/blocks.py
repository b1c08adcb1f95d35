"""Cache blocking.

NumPy makes one pass over an array for each operation. On a large array, every pass of a formula
then comes from main memory. Taking a few rows through the whole formula, and then the next few,
lets all passes but the first find their input in the cache.
"""

import math
from collections.abc import Iterator

import numpy as np

# A few arrays of this many float32 values fit in a core's own cache together.
CACHE_BLOCK = 32 * 1024


def row_blocks(x: np.ndarray) -> Iterator[slice]:
    """Cut `x`'s first dim into blocks of about CACHE_BLOCK values, and at least one row."""
    row_size = max(1, math.prod(x.shape[1:]))
    rows = max(1, CACHE_BLOCK // row_size)
    for start in range(0, len(x), rows):
        yield slice(start, start + rows)
