"""The memory that a rank holds for backward, counted from the arrays that are really kept."""

from dataclasses import dataclass, field
from typing import Any

from ref3d.tensor.autograd import Regathered
from ref3d.trace.recorder import Recorder


@dataclass
class Activations:
    recorder: Recorder | None
    peak_bytes: int = 0
    peak_microbatches: int = 0  # between forward and the last backward, over all of its chunks
    bytes_held: int = 0
    _held: dict[object, int] = field(default_factory=dict)
    _microbatches: int = 0

    def hold(self, holder: object, values: list[Any]) -> None:
        """Note that `holder` now keeps the arrays in `values` alive, and no others."""
        held = _bytes_of(values)
        self.bytes_held += held - self._held.pop(holder, 0)
        if held:
            self._held[holder] = held
        self.peak_bytes = max(self.peak_bytes, self.bytes_held)
        if self.recorder:
            self.recorder.memory(activations=self.bytes_held)

    def reset(self) -> None:
        """Nothing is held any more. The peaks stay."""
        self._held.clear()
        self.bytes_held = 0
        self._microbatches = 0

    def count_microbatches(self, change: int) -> None:
        self._microbatches += change
        self.peak_microbatches = max(self.peak_microbatches, self._microbatches)


def _bytes_of(values: list[Any]) -> int:
    """Of the arrays that own the memory of those in `values`. Weights are counted elsewhere."""
    buffers = {}
    values = list(values)
    for value in values:  # which grows meanwhile
        kind = type(value)
        if kind is int:
            continue
        if kind is Regathered:
            values.append(value.keeps)
        elif hasattr(value, "nbytes"):
            owner = value.base if hasattr(value.base, "nbytes") else value
            buffers[id(owner)] = owner.nbytes
        elif isinstance(value, list | tuple | dict):
            values += value.values() if isinstance(value, dict) else value
    return sum(buffers.values())
