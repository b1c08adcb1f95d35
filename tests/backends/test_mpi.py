"""The mpi backend, under a real mpiexec. These need the extra `mpi` and an MPI, such as mpich."""

import json
import os
import shutil
import subprocess
import sys
import textwrap

import pytest
from support import ROOT, eventually, is_running, python

MPIEXEC = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or shutil.which("mpiexec")
SMALL = "--layers 2 --heads 3 --width 12 --seq-len 8 --batch-size 256 --steps 3 --sample 3"

pytestmark = pytest.mark.mpi


def mpiexec(ranks, *args, cwd=None):
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *map(str, args)]
    environment = os.environ | {"HYDRA_IFACE": "lo"} if sys.platform == "linux" else None
    return subprocess.run(
        command, capture_output=True, text=True, timeout=180, cwd=cwd, env=environment
    )


def script(ranks, source):
    return mpiexec(ranks, "-c", "import os, time, numpy as np, ref3d\n" + textwrap.dedent(source))


def test_it_conforms():
    result = script(3, """
        from ref3d.testing import assert_backend_conforms
        assert_backend_conforms("mpi", world_sizes=[3])
        print("ok", end="")
    """)  # fmt: skip
    assert (result.returncode, result.stdout, result.stderr) == (0, "okokok", "")


def test_3d_training_gives_shms_losses_and_prints_and_writes_once(tmp_path):
    command = f"-m ref3d train {SMALL} --tp 2 --pp 2 --dp 2 --dropout 0.1 --metrics".split()
    on_mpi = mpiexec(8, *command, "mpi.jsonl", "--backend", "mpi", cwd=tmp_path)
    on_shm = python(*command, "shm.jsonl", cwd=tmp_path)
    assert on_mpi.returncode == 0, on_mpi.stderr
    ours, theirs = (
        [json.loads(line) | {"seconds": 0} for line in (tmp_path / name).read_text().splitlines()]
        for name in ("mpi.jsonl", "shm.jsonl")
    )
    assert ours == theirs
    assert len(ours) == on_mpi.stderr.count("\n") == 3
    assert on_mpi.stdout.count("\n") == on_shm.stdout.count("\n")


def test_verify_passes():
    flags = "--backend mpi --pp 2 --dp 2 --zero 3 --batch-size 4"
    result = mpiexec(4, "-m", "ref3d", "verify", *flags.split())
    assert (result.returncode, result.stdout.count("Equal")) == (0, 1)


def test_nccl_starts_under_mpiexec_with_a_gpu_per_local_rank(standin):
    result = script(4, f"""
        import sys
        sys.path.append({str(ROOT / "tests")!r})
        from support import TINY, check_gpt
        from ref3d.training import Layout
        check_gpt(TINY, Layout(tp=2, pp=2, schedule="zb-v"), backend="nccl")
        print(ref3d.launch(lambda comm: comm.xp.cuda.Device().id, 4, backend="nccl"), end="")
    """)  # fmt: skip
    assert result.stdout == "[0, 1, 2, 3]" * 4, result.stderr


@pytest.mark.parametrize("others", ["comm.barrier()", "time.sleep(600)"])
def test_a_failing_rank_ends_the_job_with_its_traceback(others):
    result = script(3, f"""
        def program(comm):
            print(os.getpid())
            comm.barrier()
            return 1 / 0 if comm.rank == 1 else {others}
        ref3d.launch(program, 3, backend="mpi")
    """)  # fmt: skip
    assert result.returncode != 0
    assert result.stderr.count("rank 1 raised ZeroDivisionError") == 1
    assert "in program" in result.stderr
    pids = [line.split()[-1] for line in result.stdout.splitlines() if line.startswith("[rank")]
    assert len(pids) == 3
    assert eventually(lambda: not any(map(is_running, pids)))


def test_an_exception_between_launches_ends_the_job_too():
    result = script(2, """
        ref3d.launch(lambda comm: None, 2, backend="mpi")
        assert os.environ["PMI_RANK"] == "0", "only here"
        ref3d.launch(lambda comm: None, 2, backend="mpi")
    """)  # fmt: skip
    assert result.returncode != 0
    assert "AssertionError: only here" in result.stderr


def test_a_slow_rank_is_not_accused_and_the_timeout_holds():
    result = script(3, """
        def slow(comm, seconds):
            time.sleep(seconds * (comm.rank == 2))
            return int(comm.all_reduce(1))
        print(ref3d.launch(slow, 3, args=(1.5,), backend="mpi"), end="", flush=True)
        ref3d.launch(slow, 3, args=(600,), backend="mpi", timeout=1)
    """)  # fmt: skip
    assert result.stdout.count("[3, 3, 3]") == 3
    assert "rank 2: is still running" in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dp 4", "needs 4 ranks, but MPI has started 2; start it with `mpiexec -n 4"),
        ("--dp 2 absent.txt", "cannot read absent.txt"),
        ("--dp 2 --metrics absent/m", "cannot write absent/m"),  # only the first process finds it
        ("--dp 0", "argument --dp"),
    ],
)
def test_a_mistake_exits_2_with_one_message(flags, message):
    result = mpiexec(2, *f"-m ref3d train --backend mpi {flags}".split())
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr
