"""What a run on paper writes down."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple


class Call(NamedTuple):
    """Some calls of one kind on one mesh axis."""

    axis: str
    kind: str  # "all_reduce", "all_gather", "reduce_scatter", "all_to_all" or "send"
    itemsize: int
    times: int
    # Those that this rank sends in all. An all-reduce is listed by itself, with its array's.
    elements: int


@dataclass
class Ledger:
    device: str  # "cpu" or "cuda", whose kernels store some things differently
    attention: str  # "plain" or "fused"
    flops: int = 0  # in matmuls, but for those of attention
    attention_flops: int = 0
    streamed: int = 0  # bytes that matmuls read or write, which they do while they compute
    touched: int = 0  # bytes that other kernels do
    probabilities: int = 0  # bytes of them that plain attention keeps
    calls: list[Call] = field(default_factory=list)
    alive: int = 0  # bytes of all arrays that exist
    most_alive: int = 0
    is_in_kernel: bool = False  # where values stay in registers, and so cost nothing

    def touch(self, count: int) -> None:
        if not self.is_in_kernel:
            self.touched += count

    def stream(self, count: int) -> None:
        if not self.is_in_kernel:
            self.streamed += count


current: ContextVar[Ledger] = ContextVar("ledger")
