"""A rank's calls in progress.

Each call is a generator that yields whenever it must wait. A blocking call is a non-blocking one
followed by `wait`. There is no progress thread: as in most MPI libraries, all of a rank's calls
advance whenever it is inside any of them.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any, Generic

from ref3d.comm.calls import Call, encode
from ref3d.comm.devices import Device
from ref3d.comm.transport import Request, T, Task, Transport, Wait
from ref3d.trace.recorder import Recorder


@dataclass
class CommStats:
    """What one rank has communicated. The keys are (call, group), as in ("all_reduce", "tp")."""

    calls: Counter[tuple[str, str]] = field(default_factory=Counter)
    bytes_sent: Counter[tuple[str, str]] = field(default_factory=Counter)
    communication_seconds: float = 0.0  # copying and reducing
    waiting_seconds: float = 0.0  # idle until another rank acts

    def __add__(self, other: "CommStats") -> "CommStats":
        return CommStats(*(mine + vars(other)[name] for name, mine in vars(self).items()))

    def __sub__(self, other: "CommStats") -> "CommStats":
        return CommStats(*(mine - vars(other)[name] for name, mine in vars(self).items()))


class Handle(Generic[T]):
    """A call that has started. Leave its arrays alone until `wait` has returned."""

    def __init__(self, endpoint: "Endpoint", call: Call, task: Task[T], inputs: Any) -> None:
        self.endpoint, self._call, self._task, self._inputs = endpoint, call, task, inputs
        self._needs: list[Request] = []
        self._finished = False
        self._result: Any = None
        self._error: Exception | None = None
        self._event: Any = None  # on a GPU, the point at which the result is there

    def wait(self) -> T:
        """Block until the call has finished, and return its result."""
        if not self._finished:
            self.endpoint.wait(self)
        if self._error:
            raise self._error
        self.endpoint.device.hand_over(self)
        return self._result

    def done(self) -> bool:
        """Whether `wait` would return at once."""
        if not self._finished:
            self.endpoint.transport.pause()
            self.endpoint.progress(flush=True)
        return self._finished

    def _advance(self) -> None:
        needs = self._needs
        try:
            while True:
                while needs and needs[-1].done:
                    needs.pop()
                if needs:
                    return
                needs = self._needs = next(self._task)[:]
        except StopIteration as stop:
            self._finished, self._result = True, stop.value
            self.endpoint.device.finished(self, self._inputs)
            self._inputs = None
        except Exception as error:
            self._finished, self._error = True, error
            raise


class Endpoint:
    """What all of one rank's communicators share."""

    def __init__(self, transport: Transport, device: Device, on_one_machine: bool) -> None:
        self.transport, self.device, self.on_one_machine = transport, device, on_one_machine
        self.stats = CommStats()
        self.recorder: Recorder | None = None
        self._pending: list[Handle[Any]] = []

    def start(self, call: Call, task: Task[T], inputs: Any = None) -> Handle[T]:
        ordered = self.device.has_collectives and call.is_collective and call.on_device is not False
        if ordered:
            self.settle()
        handle = Handle(self, call, task, inputs if self.device.has_collectives else None)
        self._pending.append(handle)
        self.progress(flush=False)
        if ordered:
            self.wait(handle)
        return handle

    def settle(self) -> None:
        """Where the order matters, queue the sends and receives so far, as one group."""
        while self.device.has_collectives and (ungrouped := self._device_messages()):
            self.wait(ungrouped[0])

    def _device_messages(self) -> list[Handle[Any]]:
        """The unfinished sends and receives of arrays that are, or may be, on the device."""
        calls = ((handle, handle._call) for handle in self._pending if not handle._finished)
        return [h for h, call in calls if not call.is_collective and call.on_device is not False]

    def progress(self, flush: bool) -> None:
        """Advance every call. With `flush`, a group of sends and receives that is ready goes."""
        began = perf_counter()
        try:
            self.transport.poll()
            if self.device.has_collectives:
                return self._progress_on_device(flush)
            for handle in self._pending:
                handle._advance()
        finally:
            self._pending = [handle for handle in self._pending if not handle._finished]
            self.stats.communication_seconds += perf_counter() - began

    def _progress_on_device(self, flush: bool) -> None:
        device = self.device
        with device.communicating():
            for handle in self._pending:
                handle._advance()
            if flush and device.joined() and device.joined() == len(self._device_messages()):
                device.queue_group()
                for handle in self._pending:
                    if not handle._finished:
                        handle._advance()

    def wait(self, handle: Handle[Any]) -> None:
        if self.device.joined():
            self.progress(flush=True)
        waits = partial(self._waits, handle)
        while not handle._finished:
            began = perf_counter()
            self.transport.sleep(waits)
            self.stats.waiting_seconds += perf_counter() - began
            self.progress(flush=True)

    def _waits(self, awaited: Handle[Any]) -> list[Wait]:
        """The awaited call first. Of calls that need the same peers, one is enough."""
        by_peers: dict[tuple[int, ...], Call] = {}
        for each in (awaited, *self._pending):
            peers = {request.peer for request in each._needs if not request.done}
            by_peers.setdefault(tuple(peers), each._call)
        found = [Wait(encode(call), peers) for peers, call in by_peers.items()]
        return sorted(found, key=lambda wait: wait.peers == (self.transport.rank,))

    def finish(self) -> None:
        """Complete the calls that the program never waited for: other ranks may need them."""
        while self._pending:
            self._pending[0].wait()
