"""What array code needs in order to be indifferent to its array library.

Kernels never name NumPy: they ask an array for its library with `namespace`.
"""

import math
import sys
import zlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]

# A few arrays of this many float32 values fit in a core's own cache together.
CACHE_BLOCK = 32 * 1024


def namespace(x: Array) -> Any:
    """The library that `x` belongs to."""
    if isinstance(x, np.ndarray) or not hasattr(x, "__cuda_array_interface__"):
        return np
    return sys.modules[type(x).__module__.partition(".")[0]]


def to_host(x: Array) -> np.ndarray:
    return np.asarray(x) if namespace(x) is np else x.get()


def checksum(x: Array) -> int:
    return zlib.crc32(to_host(x).ravel().view(np.uint8).data)


def as_dtype(dtype: Any) -> np.dtype:
    if isinstance(dtype, str) and dtype == "bfloat16":
        import ml_dtypes  # only now: it takes longer to load than NumPy does

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(dtype)


def is_half(dtype: np.dtype) -> bool:
    return dtype.itemsize == 2 and dtype.type.__name__ in ("float16", "bfloat16")


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or is_half(dtype)


def wide_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype to compute in: 16-bit floats are only for storing and sending."""
    return np.dtype(np.float32) if is_half(dtype) else dtype


def widen(x: Array) -> Array:
    return x.astype(np.float32) if x.itemsize == 2 and is_half(x.dtype) else x


def as_matrix(x: Array, row_dims: int = -1) -> Array:
    """Flatten `x`'s first `row_dims` dims into rows, and the rest into columns.

    Both lengths are spelled out, since `reshape(-1, n)` fails on an empty shard.
    """
    return x.reshape(_matrix_shape(x.shape, row_dims))


@lru_cache(maxsize=1024)
def _matrix_shape(shape: Shape, row_dims: int) -> Shape:
    return math.prod(shape[:row_dims]), math.prod(shape[row_dims:])


def column_sums(matrix: Array) -> Array:
    """`matrix.sum(0)`, as a product, which BLAS does faster."""
    return constant(namespace(matrix), len(matrix), 1, matrix.dtype) @ matrix


def constant(xp: Any, length: int, value: float, dtype: np.dtype) -> Array:
    """A vector of one value, to be read only."""
    return _on_host(length, value, dtype) if xp is np else xp.full(length, value, dtype)


@lru_cache(maxsize=64)
def _on_host(length: int, value: float, dtype: np.dtype) -> np.ndarray:
    return np.full(length, value, dtype)


def row_blocks(x: Array) -> Iterator[slice]:
    """Cut `x`'s first dim into blocks that stay in the cache over several passes.

    A GPU gets one block: there, what costs is the number of passes that are started.
    """
    rows = CACHE_BLOCK // max(1, math.prod(x.shape[1:])) if isinstance(x, np.ndarray) else len(x)
    rows = max(1, rows)
    return (slice(start, start + rows) for start in range(0, x.shape[0], rows))
