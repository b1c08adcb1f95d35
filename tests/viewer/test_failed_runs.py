"""A run that fails leaves its own trace, which ends with the failure."""

import os
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
from pages import Chapter

import ref3d
from ref3d import DeadlockError, MismatchError, RankError


@pytest.fixture
def failed(tmp_path, monkeypatch):
    """Runs a program over an older trace, and gives its page, and its findings by rank."""
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    path = tmp_path / "t.json"

    def run(error, program, size, backend, **options):
        ref3d.launch(lambda comm: comm.gather(np.ones(1)), 2, backend="threads", trace=path)
        with pytest.raises(error) as raised:
            ref3d.launch(program, size, backend=backend, trace=path, **options)
        assert raised.value.__notes__ == [
            f"To replay the run up to this failure: ref3d view {path}"
        ]
        assert not list(scratch.iterdir())
        assert str(Path(__file__).parent) not in path.read_text()
        page = Chapter(path)
        assert "gather" not in [step["title"] for step in page.steps]
        return page, {rank: row for row in page.steps[-1]["findings"] for rank in row["ranks"]}

    return run


def test_a_deadlock_shows_who_waits_for_whom(failed, backend):
    def program(comm):
        comm.all_reduce(np.ones(2))
        if comm.rank < 3:
            comm.send(np.ones(2), (comm.rank + 1) % 3)

    page, findings = failed(DeadlockError, program, 4, backend)
    summed, sends, failure = page.steps
    assert (summed["unfinished"], sends["unfinished"]) == (False, True)
    assert sorted(failure["waits"]) == [[0, 1], [1, 2], [2, 0]]
    assert findings[2]["text"] == "waits for rank 0 in send(float64 (2,), dst=0) on world"
    assert page.line(findings[2]).startswith("comm.send(")
    assert page.in_order[findings[2]["step"]] is sends
    assert findings[3]["text"] == "had returned"


def test_a_mismatch_shows_which_calls_disagree(failed, backend):
    def program(comm):
        comm.all_reduce(np.ones(4 + (comm.rank == 2)))

    page, findings = failed(MismatchError, program, 3, backend)
    assert "different shapes" in page.steps[-1]["sentence"]
    assert [findings[rank]["odd"] for rank in range(3)] == [["4"], ["4"], ["5"]]


def test_meshes_that_disagree_are_a_step_though_those_that_agree_are_none(failed):
    def program(comm):
        ref3d.Mesh(comm, tp=2)
        ref3d.Mesh(comm, **{"ab"[comm.rank]: 2})

    page, _ = failed(MismatchError, program, 2, "threads")
    assert [step["title"] for step in page.steps] == ["Mesh", "the run fails"]


def test_an_exception_shows_the_users_line(failed, backend):
    def program(comm):
        comm.barrier()
        if comm.rank == 1:
            ref3d.Mesh(comm, tp=5)
        comm.barrier()

    page, findings = failed(RankError, program, 2, backend)
    assert page.steps[-1]["sentence"].startswith("Rank 1 raised UsageError: a mesh of")
    assert page.line(findings[1]) == "ref3d.Mesh(comm, tp=5)"


@pytest.mark.posix
def test_a_killed_rank_keeps_what_it_had_done(failed):
    def program(comm):
        comm.all_reduce(np.array([comm.rank + 5]))
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        comm.barrier()

    page, findings = failed(RankError, program, 2, "shm")
    assert page.steps[0]["ranks"] == [0, 1]
    assert "SIGKILL" in findings[1]["text"]
    assert page.steps[-1]["waits"] == [[0, 1]]


def test_a_timeout_shows_who_was_still_running(failed):
    def program(comm):
        while comm.rank == 1:
            time.sleep(0.01)
        comm.barrier()

    _, findings = failed(TimeoutError, program, 2, "threads", timeout=0.1)
    assert findings[1]["text"] == "is still running"


@pytest.mark.posix
def test_ctrl_c_leaves_a_trace_too(failed):
    def program(comm):
        comm.barrier()
        while comm.rank == 0:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.5)

    page, _ = failed(KeyboardInterrupt, program, 2, "threads")
    assert [step["title"] for step in page.steps] == ["barrier", "the run fails"]


def test_while_a_run_goes_on_its_file_does_not_replay_an_older_one(tmp_path):
    path = tmp_path / "t.json"
    ref3d.launch(lambda comm: comm.barrier(), 2, backend="threads", trace=path)
    [steps] = ref3d.launch(lambda comm: Chapter(path).steps, 1, backend="threads", trace=path)
    assert [step["sentence"][:34] for step in steps] == ["This run has not written its trace"]
