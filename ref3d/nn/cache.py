"""The keys and values of earlier tokens, so that generating a token costs one token's work.

Several sequences go through the model at once, packed end to end in one row with no padding:

    first call    a0 a1 a2 b0 b1        two prompts
    later calls   a3 b2                 one new token each

Only attention tells them apart. A rank caches its own heads of its own layers.
"""

from collections.abc import Mapping

import numpy as np

from ref3d.arrays import Array, namespace
from ref3d.sharding.placements import consecutive


class KVCache:
    def __init__(self) -> None:
        self._stored: dict[tuple[int, object], Array] = {}  # [2 kv_heads/tp room d]
        self._lengths: dict[int, int] = {}
        self.spans: dict[int, slice] = {}  # where each sequence's new tokens lie in the row
        self.positions = np.zeros(0, np.int64)  # of each new token, in its own sequence

    def advance(self, counts: Mapping[int, int]) -> None:
        """The next call brings this many tokens of each sequence. Any other is dropped."""
        self._stored = {key: kept for key, kept in self._stored.items() if key[0] in counts}
        self._lengths = {name: self._lengths.get(name, 0) + new for name, new in counts.items()}
        self.spans = dict(zip(counts, consecutive(counts.values())))
        ranges = [np.arange(end - counts[name], end) for name, end in self._lengths.items()]
        self.positions = np.concatenate(ranges)

    def extend(self, sequence: int, layer: object, new: Array) -> Array:
        """Append [2 kv_heads tokens d] keys and values, and return all of them so far."""
        end = self._lengths[sequence]
        start, kept = end - new.shape[2], self._stored.get((sequence, layer))
        if kept is None or kept.shape[2] < end:  # doubling keeps the copying in proportion
            larger = namespace(new).empty((*new.shape[:2], 2 * end, new.shape[3]), new.dtype)
            if kept is not None:
                larger[:, :, :start] = kept[:, :, :start]
            kept = self._stored[sequence, layer] = larger
        kept[:, :, start:end] = new
        return kept[:, :, :end]
