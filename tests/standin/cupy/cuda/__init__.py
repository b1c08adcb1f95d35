import weakref

from cupy import _gpu
from cupy.cuda import runtime

__all__ = ["Device", "Event", "MemoryPointer", "Stream", "get_current_stream", "runtime"]

_streams = weakref.WeakValueDictionary()  # by their pointers


class MemoryPointer:
    def __init__(self, _memory, _address):
        self._memory, self._address = _memory, _address

    mem = property(lambda self: self._memory)
    ptr = property(lambda self: self._address)


class Device:
    def __init__(self, device=None):
        self._id = _gpu.device() if device is None else device

    id = property(lambda self: self._id)

    def use(self):
        if not 0 <= self.id < runtime.getDeviceCount():
            raise runtime.CUDARuntimeError(101)
        _gpu.current.device = self.id


class Event:
    def __init__(self, *, disable_timing=False):
        self._clock, self._asked = None, 0

    def record(self):
        self._clock = _gpu.timeline().clock.copy()

    @property
    def done(self):
        """Not at the first few times of asking, so that code cannot count on it."""
        self._asked += 1
        if _gpu.faults.get("hang") or self._asked < 3:
            return False
        _gpu.finished |= self._clock
        return True


class Stream:
    def __init__(self, *, non_blocking=False, _timeline=None):
        self._timeline, self._outer = _timeline or _gpu.Timeline(), []
        self.ptr = id(self)
        _streams[self.ptr] = self

    def __enter__(self):
        self._outer.append(_gpu.timeline())
        _gpu.current.timeline = self._timeline
        return self

    def __exit__(self, *error):
        _gpu.current.timeline = self._outer.pop()

    def wait_event(self, event):
        self._timeline.clock |= event._clock

    def synchronize(self):
        _gpu.counts["sync"] += 1
        _gpu.wait_for_kernels()
        _gpu.finished |= self._timeline.clock


def get_current_stream():
    return Stream(_timeline=_gpu.timeline())
