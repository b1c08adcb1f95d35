"""The mpi backend, under a real mpiexec. These need the extra `mpi` and an MPI, such as mpich.

REF3D_MPIEXEC names another MPI's mpiexec, and MPI4PY_LIBMPI then names that MPI's library.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap

import pytest
from support import ROOT, eventually, is_running, python

MPIEXEC = (
    os.environ.get("REF3D_MPIEXEC")
    or shutil.which("mpiexec", path=os.path.dirname(sys.executable))
    or shutil.which("mpiexec")
)
# Each MPI ignores the other's settings. Open MPI must be allowed more ranks than cores, and root.
SETTINGS = {
    "HYDRA_IFACE": "lo" if sys.platform == "linux" else "lo0",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
}
SMALL = "--layers 2 --heads 3 --width 12 --seq-len 8 --batch-size 256 --steps 3 --sample 3"

pytestmark = pytest.mark.mpi


def mpiexec(ranks, *args, cwd=None):
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *map(str, args)]
    environment = os.environ | SETTINGS
    return subprocess.run(
        command, capture_output=True, text=True, timeout=180, cwd=cwd, env=environment
    )


def script(ranks, source):
    return mpiexec(ranks, "-c", "import os, time, numpy as np, ref3d\n" + textwrap.dedent(source))


def without_notices(stderr):
    """Open MPI adds a notice between rules when a process fails, and sometimes a line of log."""
    stderr = re.sub(r"(?ms)^-{70,}\n.*?^-{70,}\n", "", stderr)
    return re.sub(r"(?m)^\[\S+:\d+\] PMIX ERROR.*\n", "", stderr)


def test_it_conforms():
    result = script(3, """
        from ref3d.testing import assert_backend_conforms
        assert_backend_conforms("mpi", world_sizes=[3])
        print("ok", end="")
    """)  # fmt: skip
    assert (result.returncode, result.stdout, result.stderr) == (0, "okokok", "")


def test_3d_training_gives_shms_losses_and_prints_and_writes_once(short_text, tmp_path):
    command = f"-m ref3d train {SMALL} --tp 2 --pp 2 --dp 2 --dropout 0.1".split()
    command += [short_text, "--metrics"]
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


def test_machines_that_have_different_texts_are_refused(tmp_path):
    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
        (tmp_path / str(rank) / "a.txt").write_text(f"The text of machine {rank}.\n" * 30)
    result = script(2, f"""
        from ref3d.backends import launcher
        from ref3d.cli import main
        os.chdir(os.path.join({str(tmp_path)!r}, str(launcher.detect().rank)))
        raise SystemExit(main("train a.txt {SMALL} --dp 2 --backend mpi".split()))
    """)  # fmt: skip
    assert result.returncode == 2 and "a.txt differs between the machines" in result.stderr


def test_verify_passes():
    flags = "--backend mpi --pp 2 --dp 2 --zero 3 --batch-size 4 --layers 2 --width 16"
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


def test_sigterm_to_every_process_leaves_the_trace_and_no_folder(tmp_path):
    (tmp_path / "scratch").mkdir()
    script(2, f"""
        import signal, tempfile
        os.chdir({str(tmp_path)!r})
        tempfile.tempdir = "scratch"
        def program(comm):
            for _ in range(2000):
                comm.barrier()
            signal.raise_signal(signal.SIGTERM)
        ref3d.launch(program, 2, backend="mpi", trace="t.json")
    """)  # fmt: skip
    trace = json.loads((tmp_path / "t.json").read_text())
    assert trace["otherData"]["failure"]["summary"] == "The run was stopped by SIGTERM."
    assert len(trace["traceEvents"]) > 3000 and not os.listdir(tmp_path / "scratch")


def test_a_failed_run_leaves_the_trace_of_every_rank(tmp_path):
    script(2, f"""
        def program(comm):
            comm.all_reduce(np.ones(2))
            comm.recv(1 - comm.rank)
        ref3d.launch(program, 2, backend="mpi", trace={str(tmp_path / "t.json")!r})
    """)  # fmt: skip
    trace = json.loads((tmp_path / "t.json").read_text())
    calls = [(event["pid"], event["name"]) for event in trace["traceEvents"] if event["ph"] == "X"]
    assert calls == [(0, "all_reduce"), (0, "recv"), (1, "all_reduce"), (1, "recv")]
    assert trace["otherData"]["failure"]["ranks"]["1"]["waits_for"] == [0]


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
        from mpi4py import MPI
        assert MPI.COMM_WORLD.rank == 0, "only here"
        ref3d.launch(lambda comm: None, 2, backend="mpi")
    """)  # fmt: skip
    assert result.returncode != 0
    assert "AssertionError: only here" in result.stderr


def test_a_slow_rank_is_not_accused_and_the_timeout_holds():
    result = script(3, """
        def slow(comm, seconds):
            time.sleep(seconds * (comm.rank == 2))
            return int(comm.all_reduce(1))
        print(ref3d.launch(slow, 3, args=(1.5,), backend="mpi"), flush=True)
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
    assert (result.returncode, without_notices(result.stderr).count("\n")) == (2, 1)
    assert message in result.stderr


def test_without_the_mpi_backend_the_command_refuses_to_run_as_several_jobs(tmp_path):
    result = mpiexec(4, *f"-m ref3d train {SMALL} --dp 4 --metrics m".split(), cwd=tmp_path)
    assert (result.returncode, without_notices(result.stderr).count("\n")) == (2, 1)
    assert "mpiexec has started 4 processes" in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_single_process_may_fork_its_own_ranks(short_text):
    result = mpiexec(1, *f"-m ref3d train {SMALL} --dp 2".split(), short_text)
    assert result.returncode == 0, result.stderr


def test_each_mpi_process_may_launch_on_shm():
    result = script(2, """
        ref3d.launch(lambda comm: None, 2, backend="mpi")
        print(ref3d.launch(lambda comm: int(comm.all_reduce(1)), 3), end="")
    """)  # fmt: skip
    assert result.stdout == "[3, 3, 3]" * 2, result.stderr


def test_long_messages_go_in_pieces_and_keep_their_order():
    result = script(3, """
        from ref3d.backends import mpi, mpi_mailbox
        mpi_mailbox.PIECE_BYTES = 100

        class Limited:
            "An MPI that refuses long messages, as Open MPI does from 2 GiB."
            def __init__(self, comm):
                self.comm = comm
            def __getattr__(self, name):
                return getattr(self.comm, name)
            def Issend(self, data, *where):
                assert len(data) <= 100
                return self.comm.Issend(data, *where)

        MPI, _ = mpi._start()
        mailbox = mpi_mailbox.MpiMailbox(MPI, spin=False)
        mailbox._comm = Limited(mailbox._comm)

        def mail_of(rank):
            random = np.random.default_rng(rank)
            return [bytes([rank]) + random.bytes(n - 1) for n in (101, 1, 100, 200, 8, 1234)]

        for dst in range(3):
            for message in mail_of(MPI.COMM_WORLD.rank):
                mailbox.put(dst, message)
        arrived = [mailbox.get(30) for _ in range(18)]
        for src in range(3):
            assert [message for message in arrived if message[0] == src] == mail_of(src)
        print(mailbox.close(30), end="")
    """)  # fmt: skip
    assert result.stdout == "True" * 3, result.stderr


def test_a_message_of_over_2_gib_arrives_whole():
    result = script(2, """
        from ref3d.backends import mpi, mpi_mailbox
        MPI, _ = mpi._start()
        mailbox = mpi_mailbox.MpiMailbox(MPI, spin=False)
        marked = [0, 2**30 - 1, 2**30, 2**31 - 1, 2**31, 2**31 + 4]
        if MPI.COMM_WORLD.rank == 0:
            message = np.zeros(2**31 + 5, np.uint8)  # pages that are never written take no memory
            message[marked] = [1, 2, 3, 4, 5, 6]
            mailbox.put(1, message.data)
            mailbox.get(120)
        else:
            message = np.frombuffer(mailbox.get(120), np.uint8)
            print(message.size, np.count_nonzero(message), message[marked])
            mailbox.put(0, b"received")
        mailbox.close(30)
    """)  # fmt: skip
    assert result.stdout == f"{2**31 + 5} 6 [1 2 3 4 5 6]\n", result.stderr


@pytest.mark.parametrize("early", [0, 1])
@pytest.mark.parametrize("stuck", [False, True])
def test_on_nccl_a_rank_that_returns_early_is_named(standin, early, stuck):
    result = script(2, f"""
        from cupy import _gpu
        def program(comm):
            _gpu.faults["hang"] = {stuck}
            comm.all_reduce(comm.xp.ones(2))
            if comm.rank != {early}:
                comm.barrier()
        ref3d.launch(program, 2, backend="nccl", timeout=20)
    """)  # fmt: skip
    assert result.stderr.count(f"rank {early}: has already returned") == 1


def test_on_nccl_an_exception_is_raised_everywhere_even_if_no_abort_ever_ends(standin):
    result = script(2, """
        from cupy import _gpu
        _gpu.faults["endless_abort"] = True
        try:
            ref3d.launch(lambda c: 1 / 0 if c.rank else c.barrier(), 2, backend="nccl", timeout=20)
        except ref3d.RankError as error:
            print(type(error.__cause__).__name__, end="")
    """)  # fmt: skip
    assert result.stdout == "ZeroDivisionError" * 2, result.stderr


def test_under_srun_a_rank_takes_the_gpu_of_its_local_id_or_one_of_its_own(standin):
    """MPI is started for real. Then the environment is changed to what srun would have given."""
    result = script(3, """
        from mpi4py import MPI
        from cupy import _gpu
        rank = MPI.COMM_WORLD.rank
        for name in ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"):
            os.environ.pop(name, None)
        os.environ.update(SLURM_STEP_ID="0", SLURM_NTASKS="3")
        os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(2 - rank))

        def gpus():
            return ref3d.launch(lambda c: _gpu.visible()[_gpu.device()], 3, backend="nccl")

        found = [gpus()]
        os.environ["CUDA_VISIBLE_DEVICES"] = ["4,5", "6,7", "8,9"][rank]
        found.append(gpus())
        if rank == 0:
            print(found)
    """)  # fmt: skip
    assert result.stdout == "[['2', '1', '0'], ['4', '6', '8']]\n", result.stderr


def test_processes_that_mpi_has_not_joined_are_told_so():
    srun = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_NTASKS": "2"}
    command = f"-m ref3d train {SMALL} --backend mpi"
    result = python(*command.split(), env=os.environ | SETTINGS | srun)
    assert result.returncode == 2
    assert "MPI has not joined them" in result.stderr
