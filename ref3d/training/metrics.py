"""The metrics file: a line of JSON for each step."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any

from ref3d.files.writing import Kind, reporting

METRICS = Kind("a metrics file", rb'\{"step": ?\d+, ?"loss": ?[^,]+, ?"grad_norm":')


def as_line(figures: Mapping[str, Any]) -> bytes:
    """JSON has no infinity, so the norm of an overflowed gradient is null."""
    finite = {name: value if math.isfinite(value) else None for name, value in figures.items()}
    return json.dumps(finite).encode() + b"\n"


class MetricsFile:
    """It is untouched until the first step is done, so a command that is refused leaves it be."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._length: int | None = None  # of its whole lines

    def append(self, figures: Mapping[str, Any], durable: bool) -> None:
        """A `durable` line, and all before it, will outlive a power cut."""
        line = as_line(figures)
        with reporting(self._path):
            if self._length is None:
                self._length = self._keep_steps_before(figures["step"])
            try:
                with open(self._path, "ab") as file:
                    file.write(line)
                    if durable:
                        file.flush()
                        os.fsync(file.fileno())
            except OSError:
                os.truncate(self._path, self._length)  # a full disk may have taken half the line
                raise
        self._length += len(line)

    def _keep_steps_before(self, step: int) -> int:
        """Cut the file in place: one that is written anew would lose its lines to a kill."""
        length = 0
        with open(self._path, "a+b") as file:
            file.seek(0)
            for line in file:
                if not _is_whole_and_before(line, step):
                    break
                length += len(line)
            file.truncate(length)
        return length


def _is_whole_and_before(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] < step
    except (ValueError, KeyError, TypeError):
        return False
