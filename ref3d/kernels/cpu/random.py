"""The twin of the function that `tensor/random.py` hashes with."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ref3d.arrays import Array
from ref3d.kernels.cpu.blocks import row_blocks


def map_outer_sum(
    rows: Array, columns: Array, function: Callable[[Array], Array], dtype: Any
) -> Array:
    # The hash makes a dozen passes over 8-byte values. In blocks they stay in the cache, and a
    # mask of one byte per element never has a temporary of eight times its size.
    out = np.empty((len(rows), len(columns)), dtype)
    for block in row_blocks(out.shape):
        out[block] = function(rows[block, None] + columns)
    return out
