"""Each failure gives one error, which shows the user's line on every rank that is involved."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from support import eventually, is_running

import ref3d
from ref3d import DeadlockError, Mesh, MismatchError, ParallelTensor, RankError, Ref3dError, Shard

X = np.ones(3)


def failure(kind, program, size, backend="shm", **options):
    with pytest.raises(kind) as caught:
        ref3d.launch(program, size, backend=backend, **{"timeout": 30} | options)
    assert isinstance(caught.value, Ref3dError)
    return caught.value


def test_a_rank_that_raises_stops_the_others_and_is_named(backend):
    def program(comm):
        if comm.rank == 2:
            return {}["absent"]
        while True:
            comm.barrier()

    error = failure(RankError, program, 4, backend)
    assert error.rank == 2
    assert str(error).startswith("rank 2 raised KeyError: 'absent'")
    assert 'return {}["absent"]' in error.traceback
    assert isinstance(error.__cause__, KeyError)


def test_an_exception_that_cannot_be_rebuilt_still_gives_its_traceback():
    class Awkward(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    def program(comm):
        raise Awkward(1, 2)

    assert "Awkward: 1 and 2" in str(failure(RankError, program, 2))


def test_sys_exit_in_a_rank_is_an_error(backend):
    assert "SystemExit" in str(failure(RankError, lambda comm: sys.exit(0), 2, backend))


@pytest.mark.parametrize(
    ("odd_call", "differing", "shown"),
    [
        (lambda comm: comm.all_gather(X), "collectives", "all_gather(float64 (3,), dim=0)"),
        (lambda comm: comm.barrier(), "collectives", "barrier()"),
        (lambda comm: comm.all_reduce(X[:2]), "shapes", "all_reduce(float64 (2,), op='sum')"),
        (
            lambda comm: comm.all_reduce(X.astype("i8")),
            "dtypes",
            "all_reduce(int64 (3,), op='sum')",
        ),
        (lambda comm: comm.all_reduce(X, "max"), "arguments", "all_reduce(float64 (3,), op='max')"),
    ],
)
def test_mismatched_calls_give_a_table_of_who_called_what(backend, odd_call, differing, shown):
    def program(comm):
        return odd_call(comm) if comm.rank == 1 else comm.all_reduce(X)

    lines = str(failure(MismatchError, program, 3, backend)).splitlines()
    assert f"different {differing}" in lines[0]
    assert lines[1] == "  rank 0: all_reduce(float64 (3,), op='sum') on world"
    assert lines[3] == f"  rank 1: {shown} on world"
    assert all(__file__ in lines[row] for row in (2, 4, 6))
    assert "else comm.all_reduce(X)" in lines[2]
    assert "(lambda comm: comm." in lines[4] or "lambda comm: comm." in lines[4]


@pytest.mark.parametrize(
    ("program", "shown"),
    [
        (lambda comm: comm.broadcast(X, comm.rank), "root=1"),
        (lambda comm: comm.gather(X, comm.rank), "root=1"),
        (lambda comm: comm.all_gather(np.ones((2, comm.rank))), "(2, 1)"),
        (lambda comm: comm.using(["ring", "tree"][comm.rank]).all_reduce(X), "algorithm=tree"),
        (lambda comm: Mesh(comm, dp=1 + comm.rank, tp=2 - comm.rank), "Mesh(dp=2, tp=1)"),
    ],
)
def test_other_arguments_must_match_too(program, shown):
    assert shown in str(failure(MismatchError, program, 2, "threads"))


def test_a_cycle_of_receives_shows_who_waits_for_whom(backend):
    def program(comm):
        return comm.recv((comm.rank + 1) % 3)

    message = str(failure(DeadlockError, program, 3, backend))
    for rank, peer in [(0, 1), (1, 2), (2, 0)]:
        assert f"rank {rank}: waits for rank {peer} in recv(src={peer})" in message
    assert message.count("return comm.recv((comm.rank + 1) % 3)") == 3


def test_crossed_groups_are_a_deadlock(backend):
    def program(comm):
        mesh = Mesh(comm, dp=2, tp=2)
        for axis in ("dp", "tp") if comm.rank in (0, 3) else ("tp", "dp"):
            mesh.group(axis).all_reduce(X)

    message = str(failure(DeadlockError, program, 4, backend))
    assert "rank 0: waits for rank 2 in all_reduce(float64 (3,), op='sum') on dp" in message
    assert "rank 2: waits for rank 3 in all_reduce(float64 (3,), op='sum') on tp" in message


def test_a_rank_that_returned_early_is_named_with_the_users_line_not_ours(backend):
    def program(comm):
        x = ParallelTensor.from_dense(X, Mesh(comm, tp=2), {"tp": Shard(0)})
        return x.to_dense() if comm.rank == 0 else None

    message = str(failure(DeadlockError, program, 2, backend))
    assert "return x.to_dense() if comm.rank == 0 else None" in message
    assert "rank 1: has already returned" in message


@pytest.mark.parametrize("length", [1, 2_000_000])
def test_a_send_that_nobody_receives_is_a_deadlock(backend, length):
    def program(comm):
        return comm.send(np.ones(length), 1) if comm.rank == 0 else None

    assert "rank 0: waits for rank 1 in send" in str(failure(DeadlockError, program, 2, backend))


def test_a_deadlock_is_found_while_another_rank_is_still_busy(backend):
    def program(comm):
        while comm.rank == 2:
            time.sleep(0.01)
        return comm.recv(1) if comm.rank == 0 else comm.barrier()

    message = str(failure(DeadlockError, program, 3, backend))
    assert "rank 0: waits" in message
    assert "rank 1: waits" in message
    assert "rank 2:" not in message


def test_a_rank_that_is_only_slow_is_never_accused(backend):
    def program(comm):
        time.sleep(1.2 if comm.rank == 0 else 0)  # many rounds of the watcher
        value = comm.recv(comm.rank - 1) if comm.rank else np.array(7)
        if comm.rank < 3:
            comm.send(value, comm.rank + 1)
        return int(comm.all_reduce(value))

    assert ref3d.launch(program, 4, backend=backend) == [28] * 4


def test_the_timeout_ends_a_run_that_never_would(backend):
    def program(comm):
        while comm.rank == 1:
            time.sleep(0.01)
        comm.barrier()

    before = threading.active_count()
    message = str(failure(TimeoutError, program, 2, backend, timeout=0.5))
    assert "rank 0: waits for rank 1 in barrier" in message
    assert "rank 1: is still running" in message
    assert threading.active_count() == before


@pytest.mark.posix
@pytest.mark.parametrize(
    ("death", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "signal 9 (SIGKILL)"),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), "signal 15 (SIGTERM)"),
        (lambda: ctypes.string_at(0), "signal 11 (SIGSEGV)"),
        (lambda: os._exit(7), "exited with code 7"),
        (lambda: np.ones(2**57), "ran out of memory"),
    ],
)
def test_a_rank_that_dies_is_named_with_its_signal(death, message, tmp_path, capsys):
    def program(comm):
        (tmp_path / str(os.getpid())).touch()
        comm.barrier()
        if comm.rank == 1:
            print("last words")
            death()
        comm.barrier()

    error = failure(RankError, program, 3)
    assert error.rank == 1
    assert message in str(error)
    assert "SEGV" not in message or __file__ in str(error)
    assert "SIG" not in message or "rank 0: waits for rank 1 in barrier" in str(error)
    assert capsys.readouterr().out == "[rank 1] last words\n"
    assert not any(is_running(file.name) for file in tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "sent"),
    [("caller", "SIGINT"), ("caller", "SIGKILL"), ("host", "SIGKILL")],
)
@pytest.mark.posix
def test_nothing_outlives_an_interrupted_or_killed_launch(victim, sent, tmp_path):
    script = """if True:
        import os, ref3d
        def program(comm):
            print(os.getpid(), os.getppid())
            while comm.rank == 0:
                pass
            comm.barrier()
        ref3d.launch(program, 3)
    """
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, **options) as caller:
        ranks, hosts = zip(*(caller.stdout.readline().split()[2:] for _ in range(3)))
        if sys.platform == "linux":  # memory with no name goes with its last process
            with open(f"/proc/{ranks[0]}/maps") as maps:
                shared = [line for line in maps if line.split()[1] == "rw-s"]
            assert shared
            assert all(line.rstrip().endswith("(deleted)") for line in shared)
        os.kill(caller.pid if victim == "caller" else int(hosts[0]), signal.Signals[sent])
        errors = caller.communicate(timeout=20)[1]
    assert eventually(lambda: not any(map(is_running, [*ranks, hosts[0]])))
    assert not list(tmp_path.iterdir())
    assert errors.count("Traceback") == ((victim, sent) != ("caller", "SIGKILL"))


@pytest.mark.posix
def test_ctrl_c_stops_ranks_that_are_threads():
    def program(comm):
        if comm.rank == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        while comm.rank == 1:
            pass
        comm.barrier()

    before = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        ref3d.launch(program, 3, backend="threads")
    assert threading.active_count() == before


@pytest.mark.parametrize(
    ("x", "advice"), [({"w": X}, "one call for each array"), ([1.0, None], "np.asarray")]
)
def test_what_is_no_array_of_numbers_is_refused_with_advice(x, advice):
    assert advice in str(failure(RankError, lambda comm: comm.all_reduce(x), 2))


@pytest.mark.posix
def test_what_cannot_be_pickled_is_named():
    lock = threading.Lock()
    message = str(failure(TypeError, lambda comm: lock, 2))
    assert "_thread.lock" in message
    assert __file__ in message
    message = str(failure(TypeError, lambda comm: threading.Lock() if comm.rank else 0, 2))
    assert "result of rank 1" in message
    assert __file__ in message
    tensor = lambda comm: ParallelTensor.zeros(2, Mesh(comm, tp=2))  # noqa: E731
    assert "to_dense()" in str(failure(TypeError, tensor, 2))
