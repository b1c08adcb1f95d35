"""What SIGTERM leaves of a command: its work, and nothing else."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import eventually

pytestmark = [pytest.mark.slow, pytest.mark.posix]

ENDLESS = "train a.txt --layers 1 --width 4 --seq-len 4 --dp 2 --steps 999999 --metrics m"


@contextlib.contextmanager
def started(words, sign="m"):
    """A command whose TMPDIR is `scratch`, once it has written to the file `sign`."""
    os.mkdir("scratch")
    with subprocess.Popen(
        [sys.executable, "-m", "ref3d", *words.split()],
        env=os.environ | {"TMPDIR": os.path.abspath("scratch")},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as command:
        try:
            assert eventually(lambda: os.path.exists(sign) and os.path.getsize(sign), 60)
            yield command
        finally:
            command.kill()


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT])
def test_a_request_to_stop_needs_no_temporary_folder(run, backend, sent):
    with started(f"{ENDLESS} --out run --backend {backend}") as command:
        shutil.rmtree("scratch")
        command.send_signal(sent)
        assert command.wait(60) == 128 + sent
    assert os.listdir("run") == [f"step-{len(Path('m').read_text().splitlines())}"]


def test_sigterm_keeps_the_trace_and_leaves_no_temporary_folder(run, backend):
    with started(f"{ENDLESS} --trace t.json --backend {backend}") as command:
        command.terminate()
        os.killpg(command.pid, signal.SIGTERM)  # `timeout` sends both
        assert command.communicate(timeout=60)[1] == ""
    assert command.returncode == -signal.SIGTERM
    trace = json.loads(Path("t.json").read_text())
    assert trace["otherData"]["failure"]["summary"] == "The run was stopped by SIGTERM."
    assert {each["pid"] for each in trace["traceEvents"] if each.get("cat") == "step"} == {0, 1}
    assert os.listdir("scratch") == []


@pytest.mark.torch
def test_sigterm_to_a_pytorch_script_leaves_no_temporary_folder(run):
    Path("s.py").write_text("import time; open('up', 'w').write('1'); time.sleep(600)")
    with started("run -n 2 s.py", sign="up") as command:
        command.terminate()
        assert command.wait(60) == -signal.SIGTERM
    assert not list(Path("scratch").glob("ref3d*"))


def test_a_live_run_keeps_its_metrics_file_to_itself(run):
    with started(ENDLESS):
        code, _, error = run(f"{ENDLESS} --steps 1 --backend threads")
    assert code == 2 and "another run is writing" in error
    steps = [json.loads(line)["step"] for line in Path("m").read_text().splitlines()]
    assert steps == list(range(1, len(steps) + 1))


def test_a_rank_that_is_killed_while_saving_leaves_no_draft(run, monkeypatch):
    Path("sitecustomize.py").write_text(
        "import os, safetensors.numpy\n"
        "safetensors.numpy.save_file = lambda *args: os.kill(os.getpid(), 9)\n"
    )
    monkeypatch.setenv("PYTHONPATH", os.getcwd())  # which only the ranks' new interpreter reads
    os.mkdir("run")
    code, _, error = run(f"{ENDLESS} --steps 1 --out run")
    assert code == 3 and "SIGKILL" in error
    assert os.listdir("run") == []
