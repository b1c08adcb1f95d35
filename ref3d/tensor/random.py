"""Random numbers that do not depend on the layout.

An element's value is a hash of a key and the element's *global* index. So a rank can compute its
own shard and nothing else, and the shards together are the dense array. The hash is the output
function of SplitMix64 (Steele, Lea and Flood 2014).
"""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from ref3d.arrays import Array, Shape, row_blocks
from ref3d.errors import UsageTypeError
from ref3d.sharding.geometry import Slices, shape_of

Key: TypeAlias = int | str | tuple["Key", ...]

_GOLDEN = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class Field:
    """Part of a random array: the elements `slices` of one with this key and global shape.

    `start` is the index of the array's first element, when it continues an earlier array.
    """

    key: Key
    shape: Shape
    slices: Slices
    start: int = 0

    def uniform(self, xp: Any) -> Array:
        """Uniform on (0, 1), in float64."""
        return self._map(xp, np.float64, lambda bits: ((bits >> 12) + 0.5) * 2.0**-52)

    def normal(self, xp: Any, dtype: np.dtype, std: float) -> Array:
        """Box and Muller's transform of the hash's two halves."""

        def transform(bits: Array) -> Array:
            radius = xp.sqrt(-2 * xp.log(((bits >> 32) + 0.5) * 2.0**-32))
            return std * radius * xp.cos((bits & 0xFFFFFFFF) * (2 * math.pi * 2.0**-32))

        return self._map(xp, dtype, transform)

    def keep(self, xp: Any, drop: float) -> Array:
        """False with probability `drop`."""
        return self._map(xp, np.bool_, lambda bits: bits >= np.uint64(int(drop * 2**64)))

    def _map(self, xp: Any, dtype: Any, transform: Callable[[Array], Array]) -> Array:
        # Element i hashes (seed + i * golden) mod 2**64. That is a sum of one term per dim.
        first = np.uint64((_seed(self.key) + self.start * _GOLDEN) % 2**64)
        terms = [xp.full(1, first, np.uint64)]
        for dim, piece in enumerate(self.slices):
            stride = math.prod(self.shape[dim + 1 :]) * _GOLDEN % 2**64
            terms.append(xp.arange(piece.start, piece.stop, dtype=np.uint64) * np.uint64(stride))
        columns = terms.pop()
        rows = xp.zeros(1, np.uint64)
        for term in terms:
            rows = (rows[:, None] + term).ravel()
        out = xp.empty((rows.size, columns.size), dtype)
        for block in row_blocks(out):
            out[block] = transform(_mix(rows[block, None] + columns))
        return out.reshape(shape_of(self.slices))


def _mix(z: Array) -> Array:
    z ^= z >> 30
    z *= np.uint64(0xBF58476D1CE4E5B9)
    z ^= z >> 27
    z *= np.uint64(0x94D049BB133111EB)
    z ^= z >> 31
    return z


def _seed(key: Key) -> int:
    """Python's own `hash` of a string differs between processes."""
    return int.from_bytes(hashlib.blake2b(_spell(key).encode(), digest_size=8).digest())


def check_key(key: Key) -> Key:
    _spell(key)
    return key


def _spell(key: Any) -> str:
    if isinstance(key, tuple):
        return f"({','.join(map(_spell, key))})"
    if not isinstance(key, Integral | str):
        raise UsageTypeError(f"a seed is an int, a string, or a tuple of those, not {key!r}")
    return repr(key if isinstance(key, str) else int(key))


@dataclass
class Draws:
    """A series of keys. Ranks that run the same code take the same keys from it.

    A micro-batch is `rows` rows of the batch, from `first_row` on. A random array whose first
    dim follows the batch continues where the earlier micro-batches' arrays ended, so the number
    of micro-batches does not change a dropout mask either.
    """

    key: Key
    first_row: int = 0
    rows: int = 1
    taken: int = 0

    def next_key(self) -> Key:
        self.taken += 1
        return self.key, self.taken

    def next_array(self, shape: Shape) -> tuple[Key, int]:
        """The key and the `Field.start` for a random array of this global shape."""
        return self.next_key(), self.first_row * (math.prod(shape) // self.rows)
