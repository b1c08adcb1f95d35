"""What a backend is asked to run, and how each rank runs it."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ref3d.comm.communicator import Communicator
from ref3d.comm.endpoint import Endpoint
from ref3d.comm.transport import Transport
from ref3d.errors import MismatchError, RankError, Ref3dError

# Set while a job is being unpickled, when a `launch` would start processes without end.
UNPACKING = "REF3D_UNPACKING"


@dataclass(frozen=True)
class Job:
    """The checked arguments of `launch`."""

    fn: Callable[..., Any]
    world_size: int
    args: tuple[Any, ...] = ()
    timeout: float | None = None
    order_seed: int | None = None

    def describe(self) -> str:
        """The function's name, and where it is defined."""
        name, code = getattr(self.fn, "__qualname__", self.fn), getattr(self.fn, "__code__", None)
        return f"{name} ({code.co_filename}:{code.co_firstlineno})" if code else str(name)

    def run_rank(self, transport: Transport) -> Any:
        """Run one rank over `transport`. Whatever it raises comes out as a `Ref3dError`."""
        endpoint = Endpoint(transport)
        try:
            result = self.fn(Communicator(endpoint, range(transport.size)), *self.args)
            endpoint.finish()
        except BaseException as error:
            raise _blame(transport.rank, error)  # noqa: B904 (it sets its own cause)
        return result


def _blame(rank: int, error: BaseException) -> Ref3dError:
    if isinstance(error, MismatchError):  # no one rank's fault, and it names them all
        return error.with_traceback(None)
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    text = "".join(traceback.format_exception(type(error), error, frames))
    if isinstance(error, MemoryError) and not isinstance(error, Ref3dError):
        what = f"ran out of memory (MemoryError: {error})"
    else:
        what = f"raised {type(error).__name__}: {error}".removesuffix(": ")
    blamed = RankError(rank, what, text)
    blamed.__cause__ = error
    return blamed
