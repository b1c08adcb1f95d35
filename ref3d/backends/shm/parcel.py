"""A job on its way to a fresh process, with what that process needs to know of the caller's."""

import importlib.machinery
import io
import linecache
import logging
import marshal
import mmap
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from ref3d.arrays import as_dtype
from ref3d.backends.job import UNPACKING, Job
from ref3d.comm.communicator import Communicator
from ref3d.errors import UsageTypeError

CHUNK = 2**20


class Parcel:
    """Large read-only arrays travel outside the pickle, and the ranks share one copy of them."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._read_only: list[memoryview] = []
        file = io.BytesIO()
        pickler = _Pickler(file, protocol=5, buffer_callback=self._goes_inside)
        try:
            pickler.dump((job.fn, job.args))
        except Exception as error:
            raise UsageTypeError(
                f"cannot pickle {job.describe()} and its arguments to send them to the ranks: "
                f"{error}. Create that object inside the function, or use backend='threads'"
            ) from None
        finally:
            pickler.forget_modules()
        self._pickled = file.getvalue()

    def _goes_inside(self, buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.readonly and len(view) >= 2**16:
            self._read_only.append(view)
            return False
        return True

    def send(self, channel: Connection) -> None:
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        levels = {each.name: each.level for each in loggers if isinstance(each, logging.Logger)}
        # Notebook cells have no file, and tracebacks should still show their lines.
        sources = {name: e for name, e in list(linecache.cache.items()) if len(e) == 4 and not e[1]}
        channel.send((levels, sources, np.random.get_state(), sys.argv))
        program = _SealedProgram(self._job.describe(), self._pickled)
        sealed = replace(self._job, fn=program, args=())
        sizes = [len(view) for view in self._read_only]
        channel.send((sealed, sizes, "cupy" in sys.modules))
        for view in self._read_only:
            for start in range(0, len(view), CHUNK):
                channel.send_bytes(view[start : start + CHUNK])


def receive(channel: Connection) -> Job:
    levels, sources, random_state, sys.argv = channel.recv()
    np.random.set_state(random_state)
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    linecache.cache.update(sources)

    sealed, sizes, caller_has_cupy = channel.recv()
    program: _SealedProgram = sealed.fn
    for size in sizes:
        view = memoryview(mmap.mmap(-1, size))
        for start in range(0, size, CHUNK):
            channel.recv_bytes_into(view[start:])
        program.buffers.append(view.toreadonly())
    if b"bfloat16" in program.pickled:
        as_dtype("bfloat16")  # slow to load, so do it once rather than in every rank
    if caller_has_cupy:
        # Unpickling a CuPy array, or importing a module that makes one, starts CUDA, and a process
        # that is forked after that cannot use it. So each rank opens the program for itself.
        return sealed
    fn, args = program.open()  # once for all ranks, with the imports that it takes
    return replace(sealed, fn=fn, args=args)


@dataclass
class _SealedProgram:
    """A function and its arguments, still pickled. It can stand in for them in a `Job`."""

    description: str
    pickled: bytes
    buffers: list[memoryview] = field(default_factory=list)

    def __str__(self) -> str:
        return self.description

    def __call__(self, comm: Communicator) -> Any:
        fn, args = self.open()  # the rank has chosen its GPU by now, so arrays arrive there
        return fn(comm, *args)

    def open(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        os.environ[UNPACKING] = "1"
        try:
            return pickle.loads(self.pickled, buffers=self.buffers)
        except Exception as error:
            raise UsageTypeError(
                f"the ranks cannot unpickle the function and its arguments ({error}); what they "
                "refer to must be importable, or be defined in the launching script"
            ) from None
        finally:
            del os.environ[UNPACKING]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also sends by value whatever the ranks cannot import, and keeps code's file names."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._seen = set(cloudpickle.list_registry_pickle_by_value())
        self._by_value: list[ModuleType] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):  # cloudpickle drops the file, which our errors point into
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, FunctionType | type) and obj.__module__ not in self._seen:
            self._seen.add(obj.__module__)
            module = sys.modules.get(obj.__module__)
            if module and module.__name__ == obj.__module__ and not _importable(module):
                cloudpickle.register_pickle_by_value(module)
                self._by_value.append(module)
        return super().reducer_override(obj)

    def forget_modules(self) -> None:
        for module in self._by_value:
            cloudpickle.unregister_pickle_by_value(module)


def _importable(module: ModuleType) -> bool:
    """Whether the ranks can import `module`, and without coming to this same `launch` again."""
    spec, package = module.__spec__, module.__name__.partition(".")[0]
    if package in sys.stdlib_module_names or package in ("ref3d", "numpy", "cloudpickle"):
        return True
    if spec is None or getattr(spec, "_initializing", False):
        return False
    finders = [importlib.machinery.PathFinder, *sys.meta_path]
    return any(hasattr(each, "find_spec") and each.find_spec(package, None) for each in finders)
