"""Full, read-only and mounted folders. Each is a tmpfs that only one test's processes can see."""

import json
import shlex
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

REF3D = f"{shlex.quote(sys.executable)} -B -m ref3d"
TRAIN = f"{REF3D} train ../a.txt --layers 2 --seq-len 4 --batch-size 2 --sample 0"
PRIVATE = ["unshare", "--map-root-user", "--mount"]


@pytest.fixture
def shell(tmp_path):
    """Run a script that has mounts of its own, beside an empty folder `disk`."""
    (tmp_path / "work" / "disk").mkdir(parents=True)
    (tmp_path / "a.txt").write_text("It was the best of times.\n" * 30)

    def shell(script):
        options = {"cwd": tmp_path / "work", "capture_output": True, "text": True, "timeout": 120}
        return subprocess.run([*PRIVATE, "sh", "-c", script], **options)

    if not shutil.which("unshare") or shell("mount -t tmpfs none disk").returncode:
        pytest.skip("needs a private mount namespace")
    return shell


def test_export_fills_an_empty_mount_point(shell):
    result = shell(
        f"mount -t tmpfs none disk && {TRAIN} --steps 1 --out run >&2 && "
        f"{REF3D} export run disk >&2 && {REF3D} generate --model disk --prompt I >&2 && ls -A disk"
    )
    expected = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    assert result.stdout.split() == expected, result.stderr


@pytest.mark.parametrize("size", ["100k", "1m"])  # room for no rank's file, and for one rank's
def test_a_full_disk_is_named_whichever_rank_meets_it(shell, size):
    result = shell(
        f"mount -t tmpfs -o size={size} none disk; {TRAIN} --steps 1 --tp 2 --out disk >&2; "
        "echo $?; ls -A disk"
    )
    assert result.stdout == "2\n"
    assert "step-1: No space left on device; free some space" in result.stderr


def test_a_read_only_disk_is_not_called_full(shell):
    result = shell(
        f"mount -t tmpfs -o ro none disk; {TRAIN} --steps 1 --out run; {REF3D} export run disk"
    )
    assert "disk: Read-only file system; choose another place" in result.stderr


@pytest.mark.parametrize(
    ("options", "cause"), [("ro", "Read-only file system"), ("size=8k", "No space left on device")]
)
def test_a_dev_shm_that_cannot_take_the_semaphores_is_named(shell, options, cause):
    result = shell(f"mount -t tmpfs -o {options} none /dev/shm && {TRAIN} --steps 1 --tp 2")
    assert result.returncode == 2 and f"in /dev/shm: {cause}" in result.stderr


def test_a_trace_that_a_full_temporary_folder_has_cut_says_so(shell, tmp_path):
    (tmp_path / "work" / "fails.py").write_text(
        "import ref3d\n"
        "ref3d.launch(lambda comm: [comm.barrier() for _ in range(999)] / 0, 2, trace='t.json')\n"
    )
    python = shlex.quote(sys.executable)
    shell(f"mount -t tmpfs -o size=16k none disk && TMPDIR=$PWD/disk {python} fails.py")
    about = json.loads((tmp_path / "work" / "t.json").read_text())["otherData"]
    assert about["cut"] and "TypeError" in about["failure"]["summary"]
