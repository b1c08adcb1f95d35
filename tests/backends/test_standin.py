"""The stand-in is evidence only as far as it is strict."""

import multiprocessing

import numpy as np
import pytest

import ref3d
from ref3d import RankError
from ref3d.backends.nccl import Nccl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("standin")]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: np.asarray(x),
        lambda x: np.exp(x),
        lambda x: x + np.ones(3),
        lambda x: np.ones(3) * x,
        lambda x: x.__setitem__(..., np.ones(3)),
        lambda x: range(x[0].astype(int)),
        lambda x: memoryview(x),
        lambda x: x.max(initial=0),
        lambda x: x.flags.writeable,
        lambda x: x[(x * 3).astype(int)],
    ],
)
def test_its_arrays_refuse(mistake):
    import cupy

    with pytest.raises((TypeError, AttributeError, IndexError)):
        mistake(cupy.ones(3))


def test_it_counts_each_wait_for_the_gpu():
    import cupy

    x = cupy.ones(3)
    (x + x).sum()
    assert cupy._gpu.counts["sync"] == 0
    float(x.sum()), bool(x[0]), x.get(), x[x > 0], str(x)
    assert cupy._gpu.counts["sync"] == 5


def raw(comm):
    """The real arguments of an NCCL call on four bytes."""
    device = comm.endpoint.device
    device._stream.synchronize()
    x = comm.xp.ones(4, np.uint8)
    x.get()
    return device._world, x, (1, 1 - comm.rank, device._stream.ptr)


def ungrouped(comm):
    nccl, x, rest = raw(comm)
    nccl.send(x.data.ptr, 4, *rest)
    nccl.recv(x.data.ptr, 4, *rest)


def unequal_counts(comm):
    nccl, x, rest = raw(comm)
    (nccl.send if comm.rank else nccl.recv)(x.data.ptr, 3 + comm.rank, *rest)


def past_the_end(comm):
    nccl, x, rest = raw(comm)
    nccl.send(x.data.ptr, 4000, *rest)


def out_of_order(comm):
    nccl, x, (kind, peer, stream) = raw(comm)
    calls = [
        lambda: nccl.allReduce(x.data.ptr, x.data.ptr, 4, kind, 0, stream),
        lambda: (nccl.send if peer else nccl.recv)(x.data.ptr, 4, kind, peer, stream),
    ]
    for call in calls[:: 1 if comm.rank else -1]:
        call()


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (ungrouped, "would hang"),
        (out_of_order, "would hang"),
        (unequal_counts, "undefined behaviour"),
        (past_the_end, "not inside a live allocation"),
    ],
)
def test_its_nccl_refuses(program, message, monkeypatch):
    monkeypatch.setenv("STANDIN_WAIT", "1")
    with pytest.raises(RankError, match=message):
        ref3d.launch(program, 2, backend="nccl")


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("order_after", lambda self, event: None),
        ("on_own_stream", lambda self: self._stream),
        ("end_call", lambda self, arrays: self._record_event()),
    ],
)
def test_it_finds_a_missing_event_and_an_input_that_is_freed_too_soon(name, fault):
    def program(comm, planted):
        if planted:
            setattr(Nccl, name, fault)
        return float((comm.iall_reduce(comm.xp.ones(1)).wait() + 1)[0])

    assert ref3d.launch(program, 2, args=(False,), backend="nccl") == [3, 3]
    with pytest.raises(RankError, match="race"):
        ref3d.launch(program, 2, args=(True,), backend="nccl")


def test_a_process_that_is_forked_after_the_gpus_first_use_cannot_use_it():
    def program(comm):
        child = multiprocessing.Process(target=comm.xp.ones, args=(1,))
        child.start()
        child.join()
        return child.exitcode

    assert ref3d.launch(program, 1, device="cuda") == [1]


def test_its_destroy_waits_for_every_rank(monkeypatch):
    def program(comm):
        if comm.rank == 0:
            comm.endpoint.device._world.destroy()
        comm.barrier()

    monkeypatch.setenv("STANDIN_WAIT", "1")
    with pytest.raises(RankError, match="would hang"):
        ref3d.launch(program, 2, backend="nccl")
