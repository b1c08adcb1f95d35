"""Where a rank's arrays live, and how they get from there to another rank.

Headers and NumPy arrays always go through the transport. A device decides only the path of its
own arrays: `Device`, the CPU, has none; `Staged` copies them through the host; nccl.py sends them
from GPU to GPU.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ref3d.arrays import Array
from ref3d.comm.transport import Task

if TYPE_CHECKING:
    from ref3d.comm.endpoint import Handle
    from ref3d.comm.link import Link


class Device:
    """The CPU. It also stands for what a device need not do."""

    xp: Any = np
    has_collectives = False  # of its own, which every rank must then start in one order

    def exchange(
        self, link: Link, sends: Mapping[int, Array], recvs: Mapping[int, Array]
    ) -> Task[None]:
        """`Link.exchange`, for arrays that are on this device."""
        return link.exchange_on_host(sends, recvs)

    def require(self, holds: Array, error: Exception) -> None:
        """Raise `error` unless `holds`: at once, or at the latest in the next `check`."""
        if not holds:
            raise error

    def check(self) -> None:
        """Raise what has gone wrong on the device. Call it when a result is read from there."""

    def joined(self) -> int:
        """How many sends and receives have met their partners, and wait to go as one group."""
        return 0

    def queue_group(self) -> None:
        """Let them go."""

    def communicating(self) -> contextlib.AbstractContextManager[Any]:
        """If it has collectives, calls make their progress inside this."""
        return contextlib.nullcontext()

    def finished(self, handle: Handle[Any], inputs: Any) -> None:
        """A call has queued all its work. `inputs` must stay alive until that has run."""

    def hand_over(self, handle: Handle[Any]) -> None:
        """Make what the program does next wait for that work."""

    def adopt(self, value: Any) -> Any:
        """`value`, or a copy on this device if it is an array on another GPU."""
        return value

    def is_busy(self) -> bool:
        """Whether calls are still running on the device. It does not wait for them."""
        return False

    def close(self, failed: bool) -> None:
        """Release the device. This may wait for other ranks, so report how the rank ended first."""


class Staged(Device):
    """CuPy arrays, whose messages pass through the host. Any number of ranks can share a GPU."""

    def __init__(self, local_rank: int) -> None:
        import cupy

        self.xp = cupy
        cupy.cuda.Device(local_rank % cupy.cuda.runtime.getDeviceCount()).use()
        self._doubts: dict[str, tuple[Array, Exception]] = {}

    def exchange(
        self, link: Link, sends: Mapping[int, Array], recvs: Mapping[int, Array]
    ) -> Task[None]:
        leaving = {id(array): array for array in sends.values() if array.size}
        fetched = {key: array.get() for key, array in leaving.items()}  # each array only once
        arriving = {peer: np.empty(b.shape, b.dtype) for peer, b in recvs.items() if b.size}
        on_host = {peer: fetched[id(array)] for peer, array in sends.items() if array.size}
        yield from link.exchange_on_host(on_host, arriving)
        for peer, array in arriving.items():
            recvs[peer].set(array)

    def require(self, holds: Array, error: Exception) -> None:
        """Reading `holds` now would make the host wait for the GPU, in the middle of a step."""
        so_far = self._doubts.get(str(error))
        self._doubts[str(error)] = holds if so_far is None else holds & so_far[0], error

    def check(self) -> None:
        doubts, self._doubts = list(self._doubts.values()), {}
        if doubts:
            for holds, (_, error) in zip(self.xp.stack([d[0] for d in doubts]).get(), doubts):
                if not holds:
                    raise error

    def adopt(self, value: Any) -> Any:
        if not isinstance(value, self.xp.ndarray) or value.device.id == self.xp.cuda.Device().id:
            return value
        return self.xp.asarray(value.get())  # through the host, which needs no link between GPUs


def gpu_problem(gpus: int = 1, nccl: bool = False) -> str | None:
    """Why this machine cannot give that many GPUs to CuPy, and what to do; None if it can."""
    install = 'install ref3d with its extra "cuda12" or "cuda13", to match the driver'
    try:
        import cupy
    except ImportError as error:
        missing = getattr(error, "name", None) == "cupy"
        return f"CuPy {'is not installed' if missing else 'cannot be loaded'}; {install}"
    try:
        found = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        return (
            f"CuPy finds no usable GPU ({error}); install an NVIDIA driver for its CUDA version, "
            "and check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    if nccl:
        from cupy.cuda import nccl as library

        if not library.available:
            return f"CuPy cannot load NCCL; {install}"
    if found < gpus:
        return (
            f"{gpus} ranks need a GPU each, and this machine has {found}; "
            "to share GPUs, use the shm backend with device cuda"
        )
    return None
