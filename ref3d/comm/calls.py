"""What a rank says that it is doing, so that ranks that disagree get an error, not a hang."""

import linecache
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from ref3d.arrays import Shape
from ref3d.sharding.drawing import format_ranks
from ref3d.trace.recorder import PACKAGE, RANK_ENTRY

_COMM = os.path.dirname(__file__) + os.sep


class Call(NamedTuple):
    """One call on a communicator. It travels ahead of the payload, as its header."""

    name: str
    group: str  # the communicator's name
    site: tuple[str, int]  # the file and line that made the call
    options: tuple[tuple[str, Any], ...] = ()
    dtype: np.dtype | None = None
    shape: Shape | None = None
    free_dim: int | None = None  # a dim whose length may differ between ranks
    on_device: bool | None = None  # whether the array is CuPy's; None where this rank has none
    own: Any = None  # whatever else the others need to know, and need not agree with

    @property
    def is_collective(self) -> bool:
        return self.name not in ("send", "recv")

    def terms(self) -> tuple[Any, ...]:
        """What all ranks in the call must agree on."""
        shape, free = self.shape, self.free_dim
        if shape is not None and free is not None:
            shape = shape[:free] + shape[free + 1 :]
        # np.dtype("float64") == None is true, so a missing dtype needs an entry of its own.
        return self.name, self.options, self.on_device, self.dtype is None, self.dtype, shape

    def __str__(self) -> str:
        array = [] if self.dtype is None else [f"{self.dtype} {self.shape}".removesuffix(" None")]
        array = [f"{text} on the GPU" if self.on_device else text for text in array]
        options = [f"{name}={value!r}" for name, value in self.options]
        return f"{self.name}({', '.join(array + options)}) on {self.group}"


@lru_cache(maxsize=4096)
def encode(call: Call) -> bytes:
    """Its own length comes first, and it is padded, so that an array can follow it."""
    pickled = pickle.dumps(call)
    length = -(-(4 + len(pickled)) // 64) * 64
    return (length.to_bytes(4, "little") + pickled).ljust(length)


def header_of(message: bytes | memoryview) -> bytes:
    return bytes(message[: int.from_bytes(message[:4], "little")])


@lru_cache(maxsize=4096)
def decode(header: bytes) -> Call:
    return pickle.loads(header[4:])


def call_site() -> tuple[str, int]:
    """The innermost line of the user's code on the stack, or else of ref3d's above `comm`."""
    frame: FrameType | None = sys._getframe(1)
    ours = None
    while frame is not None and (file := frame.f_code.co_filename) != RANK_ENTRY:
        if not file.startswith(PACKAGE):
            return file, frame.f_lineno
        if ours is None and not file.startswith(_COMM):
            ours = frame
        frame = frame.f_back
    return (ours.f_code.co_filename, ours.f_lineno) if ours else ("<unknown>", 0)


def format_site(site: tuple[str, int]) -> str:
    file, line = site
    return f"{file}:{line}: {linecache.getline(file, line).strip()}".removesuffix(": ")


def rank_table(rows: Mapping[int, str]) -> str:
    """One entry per rank. More than eight ranks share entries where they say the same."""
    groups: dict[tuple[str, int], list[int]] = {}
    for rank, text in sorted(rows.items()):
        groups.setdefault((text, rank if len(rows) <= 8 else 0), []).append(rank)
    return "\n".join(
        f"  {format_ranks(ranks)}: " + text.replace("\n", "\n      ")
        for (text, _), ranks in groups.items()
    )


def describe_mismatch(calls: Mapping[int, Call]) -> str:
    first, *others = calls.values()
    differences: dict[str, Callable[[Call], Any]] = {
        "collectives": lambda call: call.name,
        "dtypes": lambda call: str(call.dtype),
        "shapes": lambda call: call.terms()[-1],
        "kinds of array": lambda call: call.on_device,
        "arguments": lambda call: call.options,
    }
    what = next(name for name, of in differences.items() if any(of(c) != of(first) for c in others))
    rows = {rank: f"{call}\nat {format_site(call.site)}" for rank, call in calls.items()}
    return (
        f"mismatch: the ranks of one group called with different {what}.\n{rank_table(rows)}\n"
        "Every rank of a group must make the same calls, in the same order."
    )
