"""Random numbers that do not depend on the layout.

An ordinary generator gives one number after another, so a rank would have to draw the whole array
to find its own shard. Here an element's value is a hash of a key and the element's *global* index:

    value[i] = hash(key, i)        rank 0 computes i = 0, 1, 2     rank 1 computes i = 3, 4

So a rank computes its own shard and nothing else, and the shards together are the dense array.
This is a counter-based generator (Salmon et al. 2011), as in JAX. The hash is the output function
of SplitMix64 (Steele, Lea and Flood 2014).
"""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from ref3d.arrays import Array, Shape
from ref3d.errors import UsageTypeError
from ref3d.kernels import replaceable
from ref3d.sharding.geometry import Slices, shape_of

Key: TypeAlias = int | str | tuple["Key", ...]

_STEP = 0x9E3779B97F4A7C15  # of SplitMix64's counter: 2**64 divided by the golden ratio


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

        def from_bits(bits: Array) -> Array:
            # A float64 holds 52 bits and a half exactly. The half keeps 0 out.
            return ((bits >> 12) + 0.5) * 2.0**-52

        return self._map(xp, np.float64, from_bits)

    def normal(self, xp: Any, dtype: np.dtype, std: float) -> Array:
        """Normal, by the Box-Muller transform."""

        def from_bits(bits: Array) -> Array:
            # The transform takes two uniform numbers, which are the two halves of the hash.
            uniform = ((bits >> 32) + 0.5) * 2.0**-32
            angle = (bits & 0xFFFFFFFF) * (2 * math.pi * 2.0**-32)
            radius = xp.sqrt(-2 * xp.log(uniform))
            return std * radius * xp.cos(angle)

        return self._map(xp, dtype, from_bits)

    def keep(self, xp: Any, drop: float) -> Array:
        """False with probability `drop`."""
        threshold = np.uint64(int(drop * 2**64))
        return self._map(xp, np.bool_, lambda bits: bits >= threshold)

    def part(self, index: Slices) -> "Field":
        """The field of `values[index]`, where `values` are this field's. Steps must be 1."""
        slices = []
        for held, wanted in zip(self.slices, index):
            start, stop, _ = wanted.indices(held.stop - held.start)
            slices.append(slice(held.start + start, held.start + stop))
        return Field(self.key, self.shape, tuple(slices), self.start)

    def counters(self) -> tuple[int, Shape, tuple[int, ...]]:
        """What is hashed: the first element's counter, the part's shape, and a step for each dim.

        Element i hashes the counter (seed + i × step) mod 2**64. Its flat index i is the sum of
        index × stride over the dims, so the counter too is a sum of one term for each dim.
        """
        first = _seed(self.key) + self.start * _STEP
        steps = []
        for dim, piece in enumerate(self.slices):
            stride = math.prod(self.shape[dim + 1 :])
            steps.append(stride * _STEP % 2**64)
            first += piece.start * steps[-1]
        return first % 2**64, shape_of(self.slices), tuple(steps)

    def _map(self, xp: Any, dtype: Any, from_bits: Callable[[Array], Array]) -> Array:
        """`from_bits` of each element's 64 random bits."""
        first, shape, steps = self.counters()
        terms = [xp.full(1, np.uint64(first), np.uint64)]
        for length, step in zip(shape, steps):
            terms.append(xp.arange(0, length, dtype=np.uint64) * np.uint64(step))

        # Seen as a matrix, the shard has the last dim as its columns, and all others as its rows.
        columns = terms.pop()
        rows = xp.zeros(1, np.uint64)
        for term in terms:
            rows = (rows[:, None] + term).ravel()
        values = map_outer_sum(rows, columns, lambda counters: from_bits(_hash(counters)), dtype)
        return values.reshape(shape)


@replaceable
def map_outer_sum(
    rows: Array, columns: Array, function: Callable[[Array], Array], dtype: Any
) -> Array:
    """out[i, j] = function(rows[i] + columns[j]), for a `function` that works elementwise."""
    return function(rows[:, None] + columns).astype(dtype, copy=False)


def _hash(z: Array) -> Array:
    """Scramble `z` in place, so that each of its bits affects every bit of the result."""
    z ^= z >> 30
    z *= np.uint64(0xBF58476D1CE4E5B9)
    z ^= z >> 27
    z *= np.uint64(0x94D049BB133111EB)
    z ^= z >> 31
    return z


def _seed(key: Key) -> int:
    # Python's own `hash` of a string differs between processes, so ranks would disagree.
    digest = hashlib.blake2b(_spell(key).encode(), digest_size=8).digest()
    return int.from_bytes(digest)


def check_key(key: Key) -> Key:
    _spell(key)  # which refuses what is not a key
    return key


def _spell(key: Any) -> str:
    """A key as text, which is the same for a NumPy integer as for Python's."""
    if isinstance(key, tuple):
        return f"({','.join(map(_spell, key))})"
    if isinstance(key, str):
        return repr(key)
    if isinstance(key, Integral):
        return repr(int(key))
    raise UsageTypeError(f"a seed is an int, a string, or a tuple of those, not {key!r}")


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
        elements_per_row = math.prod(shape) // self.rows
        return self.next_key(), self.first_row * elements_per_row
