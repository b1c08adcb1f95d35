"""Read and write the schedule files of `torch.distributed.pipelining`.

A file has a row for each rank, and a cell is a stage, a letter and a micro-batch:

    there                      here
    3F1                        F1@3
    3I1                        B1@3         the gradient of the input
    3W1                        W1@3
    3B1                        B1@3 W1@3    a whole backward; only B1@3 if the file splits none
    (0F3;3B1)OVERLAP_F_B       a pair: its two actions, one after the other
    3SEND_B1, 3UNSHARD, ...    nothing, since messages follow from the actions
"""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ref3d.errors import UsageError
from ref3d.files.writing import Kind
from ref3d.pipeline.actions import Action, Schedule

COMPUTE = re.compile(r"([0-9]{1,9})([FIWB])([0-9]{1,9})")
PAIR = re.compile(r"\(([^;]*);([^;]*)\)OVERLAP_F_B")
MESSAGE = re.compile(r"[0-9]+((SEND|RECV)_[FB][0-9]+|UNSHARD|RESHARD|REDUCE_GRAD)")

# Only a file's opening is looked at, so its last cell may be cut short.
SCHEDULE_CSV = Kind(
    "a schedule as --csv writes it", rb"(\d+[FIWB]\d+(,|\r?\n))+\d*([FIWB]\d*\r?)?\Z"
)


class Entry(NamedTuple):
    """One action as the file has it. Rows and cells count from 1, as in a spreadsheet."""

    stage: int
    letter: str
    microbatch: int
    row: int
    cell: int

    def __str__(self) -> str:
        return f"{self.stage}{self.letter}{self.microbatch} (row {self.row}, cell {self.cell})"

    def actions(self, splits_backward: bool) -> list[Action]:
        whole = "BW" if splits_backward else "B"
        kinds = {"F": "F", "I": "B", "W": "W", "B": whole}[self.letter]
        return [Action(kind, self.microbatch, self.stage) for kind in kinds]


def is_csv(lines: Sequence[str]) -> bool:
    """Whether a file's first action is spelled as there, like 0F0, and not as here, like F0."""
    first = re.search(r"\b([0-9]+[A-Z]|[FBW][0-9])", "\n".join(lines), re.IGNORECASE)
    return first is not None and first[0][0].isdigit()


def from_csv(lines: Sequence[str]) -> Schedule:
    """Either of PyTorch's formats, `compute_only` or `compute_comms`."""
    rows = [row for row in _rows(lines) if row]
    entries = [entry for row in rows for entry in row]
    _check_each_i_has_its_w(entries)
    splits_backward = any(entry.letter == "W" for entry in entries)

    sources: dict[Action, list[Entry]] = defaultdict(list)
    for entry in entries:
        for action in entry.actions(splits_backward):
            sources[action].append(entry)
    row_of_stage = {entry.stage: entry.row for entry in entries}

    def name(action: Action) -> str:
        """The checker's errors then speak of the file's own cells."""
        if action not in sources:
            return f"{_spell(action, splits_backward)} (row {row_of_stage[action.stage]})"
        first, *repeats = sources[action]
        return f"{first} = {repeats[0]}" if repeats else str(first)

    ranks = ([action for entry in row for action in entry.actions(splits_backward)] for row in rows)
    return Schedule._of(ranks, name)


def as_csv(schedule: Schedule) -> str:
    """In the format `compute_only`, to which PyTorch adds the messages when it loads the file."""
    _check_losses_come_in_order(schedule)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for actions in schedule.actions:
        writer.writerow(_spell(action, schedule.splits_backward) for action in actions)
    return text.getvalue()


def _spell(action: Action, splits_backward: bool) -> str:
    letter = "I" if action.kind == "B" and splits_backward else action.kind
    return f"{action.stage}{letter}{action.microbatch}"


def _rows(lines: Sequence[str]) -> Iterator[list[Entry]]:
    # A spreadsheet may save with semicolons or tabs. The semicolon in a pair is neither.
    outside_pairs = re.sub(r"\([^()]*\)", "", "".join(lines))
    delimiter = next((mark for mark in ",;\t" if mark in outside_pairs), ",")
    for row, line in enumerate(lines, 1):
        line = line.rstrip(";")  # from a spreadsheet that took a pair's semicolon for a border
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise UsageError(f"cannot read row {row}: {error}; put commas between cells") from None
        yield [entry for cell, text in enumerate(cells, 1) for entry in _read(text, row, cell)]


def _read(text: str, row: int, cell: int) -> Iterator[Entry]:
    word = text.strip().upper()
    if not word or MESSAGE.fullmatch(word):
        return
    pair = PAIR.fullmatch(word)
    for part in pair.groups() if pair else [word]:
        match = COMPUTE.fullmatch(part.strip())
        if not match:
            raise UsageError(
                f"cannot read {text[:40]!r} in row {row}, cell {cell}; write the stage, then F, I, "
                "W or B, then the micro-batch, as in 2F0, or a pair, as in (0F3;3B1)OVERLAP_F_B. "
                "The file has a row for each rank, and no headings"
            )
        yield Entry(int(match[1]), match[2], int(match[3]), row, cell)


def _check_each_i_has_its_w(entries: Sequence[Entry]) -> None:
    """A schedule with no W at all would pass the checker, with each I as a whole backward."""
    weights = {(entry.stage, entry.microbatch) for entry in entries if entry.letter == "W"}
    for entry in entries:
        if entry.letter == "I" and (entry.stage, entry.microbatch) not in weights:
            raise UsageError(
                f"{entry} is only the gradient of the input; add {entry.stage}W{entry.microbatch} "
                f"after it, or write {entry.stage}B{entry.microbatch} for a whole backward"
            )


def _check_losses_come_in_order(schedule: Schedule) -> None:
    """PyTorch lists the losses as they are computed, and looks them up by micro-batch."""
    last = schedule.stages - 1
    own = schedule.actions[schedule.owners[last]]
    forwards = [action for action in own if action.kind == "F" and action.stage == last]
    for microbatch, action in enumerate(forwards):
        if action.microbatch != microbatch:
            raise UsageError(
                "PyTorch cannot run this schedule, since it needs the last stage's forwards in the "
                f"order of their micro-batches; put {Action('F', microbatch, last)} before {action}"
            )
