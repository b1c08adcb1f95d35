"""Schedule files, through the command that reads and writes them."""

import argparse
from pathlib import Path

import pytest

from ref3d import Ref3dError
from ref3d.cli import main
from ref3d.cli.schedule_files import read_pipeline
from ref3d.pipeline import Schedule, make_schedule
from ref3d.pipeline.schedules import SCHEDULES

# Rank 0 has a pair and whole backwards, and rank 1 splits one of its own.
MIXED = "0F0,,(0F1;0B0)OVERLAP_F_B,0B1\n,1F0,1I0,1F1,1B1,1W0\n"
MEANING = Schedule(["F0 F1 B0 W0 B1 W1", "F0 B0 F1 B1 W1 W0"])


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content):
    Path("file").write_bytes(content.encode() if isinstance(content, str) else content)
    flags = argparse.Namespace(schedule="file", pp=None, microbatches=None, chunks=None)
    return read_pipeline(flags)["schedule"]


def command(words):
    return main(["schedule", "--json", *words.split()])


@pytest.mark.parametrize(
    "content",
    [
        MIXED,
        MIXED.strip().lower(),
        MIXED.replace("1W0", "1W0;"),
        MIXED.replace(",", " ,\t").replace(";", "; "),
        MIXED.replace("\n", ",,\r\n,,,\r\n").encode("utf-8-sig"),
        MIXED.replace(",", "\t").encode("utf-16"),
        '0F0;;"(0F1;0B0)OVERLAP_F_B";0B1;;\r;1F0;1I0;1F1;1B1;1W0\r',
        '"0F0", "(0F1;0B0)OVERLAP_F_B", "0B1"\n"1F0", "1I0", "1F1", "1B1", "1W0"',
        "# F0 first; then the rest\n\n" + MIXED.replace("\n", " # a rank\n"),
        "0UNSHARD,0F0,0SEND_F0,0F1,0SEND_F1,0RECV_B0,0B0,0RECV_B1,0B1,0REDUCE_GRAD,0RESHARD\n"
        "1RECV_F0,1F0,1I0,1SEND_B0,1RECV_F1,1F1,1B1,1SEND_B1,1W0",
        "# unlike 1F1B\nF0, F1, B0, W0, B1, W1\n  \n  f0@1 B0 F1 B1 W1 W0  # ref3d's own notation",
    ],
)
def test_a_file_means_the_same_however_it_was_saved(content):
    assert read(content) == MEANING


def test_a_file_that_splits_no_backward_gets_no_w():
    assert read("0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1") == make_schedule("1f1b", 2, 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("0F0,0B0\n\n1F0,,1X0", "cannot read '1X0' in row 3, cell 3"),
        ("0F0,0B0x", "'0B0x' in row 1, cell 2"),
        ("0F0,0B", "'0B' in row 1, cell 2"),
        ("0F0,(0F1;0B0),0B1", "row 1, cell 2"),
        ("0F0,(0F1;0SEND_F1)OVERLAP_F_B", "row 1, cell 2"),
        ("first,second\n0F0,0B0", "'first' in row 1, cell 1.*no headings"),
        pytest.param("0F0 " * 40000, "cannot read row 1", id="one endless cell"),
        ("0F0,0I0", "0I0 (row 1, cell 2) is only the gradient of the input; add 0W0"),
        ("0F0,0B0,0F0", "repeats 0F0 (row 1, cell 1) = 0F0 (row 1, cell 3)"),
        ("0F0,0B0,0W0", "repeats 0B0 (row 1, cell 2) = 0W0 (row 1, cell 3)"),
        ("0F0,0W0,0I0", "put 0I0 (row 1, cell 3) before 0W0 (row 1, cell 2)"),
        ("0F0,0B0\n1F0", "missing 1B0 (row 2)"),
        ("0F0,0B0,0F7", "missing 0F1 (row 1).* 0F7 (row 1, cell 3)"),
        ("0F0,0B0\n1F0,7B0", "missing stage 2, though it has 7B0 (row 2, cell 2)"),
        ("0F0,0B0\n1F0,0F1", "0F0 (row 1, cell 1) and 0F1 (row 2, cell 2); a stage belongs to one"),
        (
            "0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1",
            "rank 0 is at 0B0 (row 1, cell 2), and waits for 1B0 (row 2, cell 3)",
        ),
        ("F0 0B0", "cannot read the action '0B0' of rank 0"),
    ],
)
def test_a_mistake_is_named_with_its_row_and_cell(content, message):
    with pytest.raises(Ref3dError, match=r"^file: ") as error:
        read(content)
    assert error.match(message.replace("(", r"\(").replace(")", r"\)"))


def test_b_is_written_as_i_only_where_the_backward_is_split():
    assert command("--pp 2 --microbatches 1 --schedule gpipe --csv out") == 0
    assert Path("out").read_text() == "0F0,0B0\n1F0,1B0\n"
    assert command("--pp 2 --microbatches 1 --schedule zb-h1 --csv out") == 0
    assert Path("out").read_text() == "0F0,0I0,0W0\n1F0,1I0,1W0\n"


@pytest.mark.parametrize("name", SCHEDULES)
def test_what_is_written_reads_back(name):
    assert command(f"--pp 3 --microbatches 7 --schedule {name} --csv out") == 0
    assert read(Path("out").read_bytes()) == make_schedule(name, 3, 7)


def test_a_long_schedule_is_replaced_wherever_its_opening_is_cut():
    for padding in range(7):
        Path("out").write_text("0" * padding + "10F10\r\n" * 1000)
        assert command("--microbatches 1 --csv out") == 0


@pytest.mark.parametrize("content", ["step,loss\n1,2.5\n", "0F0,room 12\n", "12", "F0 B0\n", MIXED])
def test_no_other_file_is_overwritten(content, capsys):
    Path("mine").write_text(content)
    assert command("--csv mine") != 0
    assert "would be overwritten" in capsys.readouterr().err
    assert Path("mine").read_text() == content


def test_nothing_is_written_over_the_input_or_over_the_picture():
    Path("file").write_text("0F0,0B0\r\n")
    assert command("--schedule file --csv file") != 0
    assert command("--csv both --svg both") != 0
    assert list(Path().iterdir()) == [Path("file")]


def test_a_schedule_that_pytorch_would_get_wrong_is_not_written(capsys):
    Path("file").write_text("F0 F1 B0 B1\nF1 F0 B0 B1")
    assert command("--schedule file --csv out --svg picture") != 0
    assert "put F0@1 before F1@1" in capsys.readouterr().err
    assert list(Path().iterdir()) == [Path("file")]
