"""The memory that a rank holds for backward, counted from the arrays that are really kept."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ref3d.arrays import Array
from ref3d.nn.module import Parameter
from ref3d.tensor import ParallelTensor
from ref3d.trace.recorder import Recorder


@dataclass
class Activations:
    recorder: Recorder | None
    peak_bytes: int = 0
    peak_microbatches: int = 0  # between forward and the last backward, over all of its chunks
    _held: dict[object, int] = field(default_factory=dict)
    _bytes: int = 0
    _microbatches: int = 0

    def hold(self, holder: object, values: list[Any]) -> None:
        """Note that `holder` now keeps the arrays in `values` alive, and no others."""
        buffers = {id(buffer): buffer.nbytes for buffer in _buffers(values)}
        self._bytes += sum(buffers.values()) - self._held.pop(holder, 0)
        if buffers:
            self._held[holder] = sum(buffers.values())
        self.peak_bytes = max(self.peak_bytes, self._bytes)
        if self.recorder:
            self.recorder.memory(activations=self._bytes)

    def count_microbatches(self, change: int) -> None:
        self._microbatches += change
        self.peak_microbatches = max(self.peak_microbatches, self._microbatches)


def _buffers(values: list[Any]) -> Iterator[Array]:
    """The arrays that own the memory of those in `values`. Weights are counted elsewhere."""
    stack = list(values)
    while stack:
        value = stack.pop()
        if isinstance(value, dict):
            stack += value.values()
        elif isinstance(value, list | tuple):
            stack += value
        elif isinstance(value, ParallelTensor):
            if not isinstance(value, Parameter) and not getattr(value._origin, "is_weight", False):
                stack.append(value.local)
        elif hasattr(value, "nbytes"):
            yield value.base if hasattr(value.base, "nbytes") else value
