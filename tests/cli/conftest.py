import pytest

from ref3d.cli import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("It was the [bold]best[/] of times.\n" * 30)

    def run(command):
        try:
            code = main(command.split())
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run
