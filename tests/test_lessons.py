import re

import pytest
from support import ROOT, python

pytestmark = pytest.mark.lessons

COURSE = ROOT / "tutorials"
LESSONS = sorted(path.name for path in COURSE.glob("[0-9][0-9]_*.py"))


def test_the_syllabus_lists_every_lesson():
    assert re.findall(r"\]\((\d\d_\w+\.py)\)", (COURSE / "README.md").read_text()) == LESSONS
    assert len(LESSONS) >= 10


@pytest.mark.parametrize("name", LESSONS)
def test_a_lesson_steps_through_writes_its_page_and_fails_its_own_exercise(name, tmp_path):
    result = python(COURSE / name, "--step", "--html", "page.html", cwd=tmp_path, input="\n" * 99)
    assert result.returncode == 0, result.stderr
    source = (COURSE / name).read_text()
    assert result.stdout.count("[Enter runs this]") == source.count("\nlesson.step()") > 4
    assert "Not yet: " in result.stdout
    assert "Solved." not in result.stdout
    assert '"sentence"' in (tmp_path / "page.html").read_text()
    read_next = re.findall(r"ref3d/[\w/]+\.py", source)
    assert read_next
    assert all((ROOT / path).exists() for path in read_next)


@pytest.mark.parametrize("name", LESSONS)
def test_a_solution_passes(name):
    result = python(COURSE / "solutions" / name)
    assert (result.returncode, result.stdout.splitlines()[-1:]) == (0, ["Solved."]), result.stderr


@pytest.mark.parametrize("name", LESSONS)
def test_a_lesson_runs_unedited_on_the_gpu_stand_in(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests" / "standin"))
    monkeypatch.setenv("STANDIN_DIR", str(tmp_path))
    monkeypatch.setenv("REF3D_BACKEND", "nccl")
    monkeypatch.setenv("REF3D_KERNELS", "plain")  # the stand-in cannot run CUDA source
    result = python(COURSE / name)
    assert result.returncode == 0, result.stderr
    assert "Not yet: " in result.stdout
    assert "Traceback" not in result.stdout


def test_a_lesson_runs_in_a_real_jupyter_kernel_and_shows_its_page():
    import jupytext
    import nbclient
    import nbformat

    notebook = jupytext.read(COURSE / LESSONS[1])
    ranks_print = "ref3d.launch(lambda comm: print('from', comm.rank), 2);"
    notebook.cells.append(nbformat.v4.new_code_cell(f"import ref3d; {ranks_print}"))
    nbclient.execute(notebook, cwd=str(COURSE), kernel_name="python3", timeout=120)
    *_, page, printed = (cell.outputs for cell in notebook.cells if cell.cell_type == "code")
    assert page[-1].data["text/html"].startswith("<iframe")
    lines = "".join(output.text for output in printed).splitlines()
    assert sorted(lines) == ["[rank 0] from 0", "[rank 1] from 1"]
