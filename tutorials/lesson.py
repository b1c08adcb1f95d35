"""What the lessons share: their flags, their pauses, their page and their exercise.

    python tutorials/01_ranks.py                    run through
    python tutorials/01_ranks.py --step             show each cell's code, and wait for Enter
    python tutorials/01_ranks.py --html page.html   also write the page that replays its runs

In a notebook the cells speak for themselves, so `step` does nothing and `end` shows the page.
"""

import argparse
import contextlib
import re
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.markdown import Markdown
from rich.syntax import Syntax

import ref3d

IN_NOTEBOOK = "ipykernel" in sys.modules

_parser = argparse.ArgumentParser(description="A lesson of the ref3d course.")
_parser.add_argument("--step", action="store_true", help="pause at each step")
_parser.add_argument("--html", metavar="PAGE", help="write the page that replays this lesson")
_flags = _parser.parse_args([] if IN_NOTEBOOK else None)
_console = Console(width=min(100, Console().width))
_folder = tempfile.TemporaryDirectory()
_traces = {}


class Wrong(AssertionError):
    """What a checker tells the learner."""


def step():
    """Start a code cell: print the prose before it and, with --step, its code."""
    if IN_NOTEBOOK:
        return
    caller = sys._getframe(1)
    lines = Path(caller.f_code.co_filename).read_text(encoding="utf-8").splitlines()
    starts = [number for number, line in enumerate(lines) if line.startswith("# %%")]
    cells = [lines[start:stop] for start, stop in zip(starts, [*starts[1:], len(lines)])]
    here = sum(start < caller.f_lineno for start in starts) - 1
    prose = []
    for cell in reversed(cells[:here]):  # back to the step before
        if "lesson.step()" in cell:
            break
        if "[markdown]" in cell[0]:
            prose[:0] = [re.sub("^# ?", "", line) for line in cell[1:]]
    _console.print("", Markdown("\n".join(prose)), "")
    if _flags.step:
        code = "\n".join(line for line in cells[here][1:] if line != "lesson.step()")
        _console.print(Syntax(code.strip(), "python", theme="ansi_dark"), "")
        with contextlib.suppress(EOFError):
            input("[Enter runs this] ")


def launch(title, fn, world_size, args=()):
    """`ref3d.launch`, and a chapter of the lesson's page."""
    trace = None
    if _flags.html or IN_NOTEBOOK:
        trace = _traces.setdefault(title, Path(_folder.name) / f"{len(_traces)}.json")
    return ref3d.launch(fn, world_size, args=args, trace=trace)


def exercise(check, *answer):
    """Run a checker. Every learner starts with a wrong answer, so that does not stop the lesson."""
    try:
        check(*answer)
    except (AssertionError, ref3d.Ref3dError) as error:
        print(f"Not yet: {error}")
    else:
        print("Solved.")


def end():
    """Write the page if --html asked for it. A notebook shows it."""
    if not _traces:
        return None
    page = ref3d.view(_traces)
    if _flags.html:
        page.save(_flags.html)
        print(f"Wrote {_flags.html}")
    return page
