"""How ranks on GPUs start and end. A test that takes `gpus` also runs for real, with `-m gpu`."""

import importlib
import sys
import time

import numpy as np
import pytest
from gpu_places import where

import ref3d
from ref3d import DeadlockError, RankError
from ref3d.backends import nccl_watchdog

pytestmark = pytest.mark.slow


def on_two_ranks(program, gpus, args=()):
    return ref3d.launch(program, 2, args=args, timeout=60, **where(gpus, 2))


def test_a_rank_that_returns_early_is_named(gpus):
    def program(comm):
        comm.all_reduce(comm.xp.ones(2))
        if comm.rank == 1:
            comm.all_reduce(comm.xp.ones(2))

    with pytest.raises(DeadlockError, match="rank 0: has already returned"):
        on_two_ranks(program, gpus)


def test_gpu_arrays_in_arguments_and_closures_arrive_on_each_ranks_own_gpu(gpus):
    import cupy

    captured = cupy.asarray(np.array([1.0, 2.0]))

    def program(comm, given):
        total = comm.all_reduce(captured + given["x"])
        return captured.device.id, given["x"].device.id, total.tolist()

    args = ({"x": cupy.asarray(np.array([10.0, 20.0]))},)
    results = on_two_ranks(program, gpus, args)
    assert results == [(rank % gpus, rank % gpus, [22, 44]) for rank in range(2)]


def test_ranks_that_share_their_arguments_get_a_gpu_array_on_their_own_gpu(gpus):
    import cupy

    def program(comm, x):
        return x.device.id, x.tolist()

    args = (cupy.asarray(np.array([1.0, 2.0])),)
    results = ref3d.launch(program, 2, args=args, backend="threads", device="cuda")
    assert results == [(rank % gpus, [1, 2]) for rank in range(2)]


def test_a_module_may_make_a_gpu_array_as_it_is_imported(gpus, tmp_path, monkeypatch):
    source = "import cupy\nTABLE = cupy.ones(2)\ndef program(comm): return TABLE.device.id\n"
    (tmp_path / "has_a_table.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    program = importlib.import_module("has_a_table").program
    try:
        assert on_two_ranks(program, gpus) == [0, 1 % gpus]
    finally:
        del sys.modules["has_a_table"]


# What only the stand-in can show.


@pytest.mark.parametrize(
    ("fault", "message"),
    [("async_error", "NCCL failed: .*network error"), ("hang", "has not finished in 0.3 s")],
)
def test_a_failed_or_stuck_operation_aborts_the_communicators(
    standin, monkeypatch, capsys, fault, message
):
    def program(comm):
        from cupy import _gpu

        comm.split(comm.rank // 2).all_reduce(comm.xp.ones(2))  # a second communicator
        _gpu.faults[fault] = comm.rank == 1
        comm.all_reduce(comm.xp.ones(2))
        while comm.rank == 1 and not _gpu.counts["abort"]:  # as if waiting for the GPU
            time.sleep(0.01)
        comm.all_reduce(comm.xp.ones(2))

    monkeypatch.setenv("REF3D_NCCL_TIMEOUT", "0.3")
    with pytest.raises(RankError, match=f"rank 1 raised CrashError: .*{message}"):
        ref3d.launch(program, 3, backend="nccl", timeout=30)


def test_an_exception_is_reported_even_if_the_abort_never_ends(standin):
    def program(comm):
        from cupy import _gpu

        nccl_watchdog.ABORT_SECONDS = 600
        _gpu.faults["endless_abort"] = True
        return 1 / 0 if comm.rank == 1 else comm.barrier()

    with pytest.raises(RankError, match="rank 1 raised ZeroDivisionError"):
        ref3d.launch(program, 2, backend="nccl", timeout=30)


def test_a_rank_is_known_to_have_returned_while_its_gpu_is_still_stuck(standin):
    def program(comm):
        from cupy import _gpu

        _gpu.faults["hang"] = comm.rank == 0
        comm.all_reduce(comm.xp.ones(2))
        if comm.rank == 1:
            comm.barrier()

    with pytest.raises(DeadlockError, match="rank 0: has already returned"):
        ref3d.launch(program, 2, backend="nccl", timeout=30)


@pytest.mark.parametrize(
    ("patience", "timeout", "message"),
    [("0.3", 30, "has not finished in 0.3 s"), ("600", 2, "rank 0: is still running")],
)
def test_a_result_does_not_count_until_the_gpu_has_finished(
    standin, monkeypatch, patience, timeout, message
):
    def program(comm):
        from cupy import _gpu

        _gpu.faults["hang"] = comm.rank == 0
        comm.all_reduce(comm.xp.ones(2))

    monkeypatch.setenv("REF3D_NCCL_TIMEOUT", patience)
    with pytest.raises(ref3d.Ref3dError, match=message):
        ref3d.launch(program, 2, backend="nccl", timeout=timeout)
