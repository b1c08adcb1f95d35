"""`launch`: run one function on every rank."""

import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from ref3d.comm import threads
from ref3d.comm.job import UNPACKING, Job
from ref3d.comm.transport import T
from ref3d.errors import UsageError, UsageTypeError, check_choice, check_number, whole_number

MAX_RANKS = 256
BACKENDS = ("shm", "threads")
DEVICES = ("cpu",)


def launch(
    fn: Callable[..., T],
    world_size: int,
    *,
    args: Sequence[Any] = (),
    backend: str | None = None,
    device: str | None = None,
    timeout: float | None = None,
    order_seed: int | None = None,
) -> list[T]:
    """Run `fn(comm, *args)` once on each of `world_size` ranks, and return their results.

    `backend` is "shm" (a process per rank) or "threads" (one rank at a time, in this process).
    It defaults to $REF3D_BACKEND, and `device` to $REF3D_DEVICE. `timeout` limits the whole run,
    in seconds; deadlocks are found without one. `order_seed` shuffles the order in which
    "threads" lets its ranks run.

    If a rank raises or dies, the others are stopped and a `RankError` names it.
    """
    if not callable(fn):
        raise UsageTypeError(f"launch needs a function of comm as its first argument, not {fn!r}")
    if not isinstance(args, tuple | list):
        raise UsageTypeError(f"args must be a tuple, as in args=(x,), not {type(args).__name__}")
    world_size = check_world_size(world_size)
    backend = choose_backend(backend, device)
    if timeout is not None:
        check_number("timeout", timeout)
    if order_seed is not None and backend != "threads":
        raise UsageError(f"only backend='threads' has an order of ranks to seed, not {backend!r}")
    if UNPACKING in os.environ:
        raise UsageError(
            "a module that the ranks import calls launch while it is being imported; "
            "put that call in a function, or under `if __name__ == '__main__':`"
        )
    job = Job(fn, world_size, tuple(args), timeout, order_seed)
    if backend == "threads":
        return threads.run(job)
    from ref3d.comm import processes  # here, so that `import ref3d` stays quick

    return processes.run(job)


def check_world_size(world_size: int) -> int:
    if whole_number("the world size", world_size, 1) > MAX_RANKS:
        raise UsageError(f"cannot launch {world_size} ranks; the limit is {MAX_RANKS}")
    return int(world_size)


def choose_backend(backend: str | None, device: str | None) -> str:
    backend = backend or os.environ.get("REF3D_BACKEND") or "shm"
    check_choice("backend", backend, BACKENDS)
    check_choice("device", device or os.environ.get("REF3D_DEVICE") or "cpu", DEVICES)
    if backend == "shm" and not hasattr(os, "fork"):
        warnings.warn(
            "this system cannot fork, so the ranks run on the 'threads' backend, one at a time",
            stacklevel=3,
        )
        return "threads"
    return backend
