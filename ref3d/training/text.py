"""Text files as tokens. The first 90% is for training, and the rest for validation."""

import codecs
import io
import mmap
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ref3d.errors import FileError, UsageError
from ref3d.models.tokenizer import Tokenizer
from ref3d.tensor.random import Field, Key

BYTES = Tokenizer()

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


@dataclass(frozen=True)
class Corpus:
    """`tokens` is read-only, so the ranks of a launch share one copy of it."""

    tokens: np.ndarray
    seq_len: int
    name: str
    tokenizer: Tokenizer

    @property
    def unit(self) -> str:
        return "bytes" if self.tokenizer.files is None else "tokens"

    def __post_init__(self) -> None:
        if len(self.validation) <= self.seq_len:
            raise UsageError(
                f"{self.name} is too short: it has {len(self.tokens)} {self.unit}, and --seq-len "
                f"{self.seq_len} needs {10 * (self.seq_len + 1)}, since a tenth is kept for "
                "validation; use more text or a smaller --seq-len"
            )

    @property
    def training(self) -> np.ndarray:
        return self.tokens[: len(self.tokens) - len(self.tokens) // 10]

    @property
    def validation(self) -> np.ndarray:
        return self.tokens[len(self.training) :]

    def batch(self, seed: Key, step: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets, from places that only the seed and the step decide."""
        places = Field((seed, "batch", step), (size,), (slice(0, size),)).uniform(np)
        return self._windows(self.training, places * (len(self.training) - self.seq_len))

    def validation_batches(self, size: int, most: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Of more than `most` tokens, evenly spaced windows are taken."""
        windows = (len(self.validation) - 1) // self.seq_len
        count = min(windows, max(1, most // self.seq_len))
        starts = np.arange(count) * windows // count * self.seq_len
        for first in range(0, count, size):
            yield self._windows(self.validation, starts[first : first + size])

    def _windows(self, tokens: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = tokens[starts.astype(np.int64)[:, None] + np.arange(self.seq_len + 1)]
        return rows[:, :-1].astype(np.int32), rows[:, 1:].astype(np.int32)


def read_corpus(
    paths: Sequence[str], seq_len: int, encoding: str | None = None, tokenizer: Tokenizer = BYTES
) -> Corpus:
    """The files' text, with "\\n" line ends; with no files, Python's own help topics."""
    dtype = np.uint8 if tokenizer.files is None else np.uint32
    # Through a nameless file, so that a large text is never all in this process's memory.
    try:
        with tempfile.TemporaryFile() as clean:
            for text in _pieces(paths, encoding):
                as_bytes = tokenizer.files is None  # which needs no list of ids
                clean.write(
                    text.encode() if as_bytes else np.array(tokenizer.encode(text), dtype).tobytes()
                )
            clean.flush()
            tokens = np.frombuffer(mmap.mmap(clean.fileno(), 0, access=mmap.ACCESS_READ), dtype)
    except FileError:
        raise
    except OSError as error:
        raise FileError(
            f"cannot copy the text to a temporary file: {error.strerror}; "
            "free some space, or set TMPDIR"
        ) from None
    name = {0: "Python's help topics", 1: "".join(paths)}.get(
        len(paths), f"the text of {len(paths)} files"
    )
    return Corpus(tokens, seq_len, name, tokenizer)


def _pieces(paths: Sequence[str], encoding: str | None) -> Iterator[str]:
    if not paths:
        from pydoc_data.topics import topics

        yield "\n".join(topics[name] for name in sorted(topics))
    last = "\n"
    for path in paths:
        if not last.endswith("\n"):
            yield "\n"
        for last in _read_text(path, encoding):
            yield last


def read_lines(path: str) -> list[str]:
    """A small file of settings. Only ASCII matters there, so a comment may be in any encoding."""
    return "".join(_read_text(path, "latin-1")).split("\n")


def _read_text(path: str, encoding: str | None) -> Iterator[str]:
    try:
        yield from _decode(path, encoding)
    except OSError as error:
        fix = "check the path"
        if isinstance(error, IsADirectoryError):
            fix = f"name the files in it, as in {os.path.join(path, '*.txt')}"
        raise FileError(f"cannot read {path}: {error.strerror}; {fix}") from None


def _decode(path: str, encoding: str | None) -> Iterator[str]:
    """One file, in pieces. A byte order mark says the encoding, and is not part of the text."""
    binary = UsageError(
        f"{path} is binary, not text: it holds NUL bytes. Give a plain text file; or, if this is "
        "UTF-16 with no byte order mark, add --encoding utf-16-le"
    )
    with open(path, "rb") as raw:
        head = raw.peek(4096)
        chosen = next((name for mark, name in _MARKS.items() if head.startswith(mark)), encoding)
        if chosen is None and b"\0" in head:
            raise binary
        blank = True
        try:
            with io.TextIOWrapper(raw, chosen or "utf-8") as text:
                piece = _some_lines(text).removeprefix("\ufeff")
                while piece:
                    if "\0" in piece:
                        raise binary
                    blank = blank and piece.isspace()
                    yield piece
                    piece = _some_lines(text)
        except LookupError:
            raise UsageError(f"unknown --encoding {chosen!r}; try cp1252, say, or gbk") from None
        except UnicodeError as error:
            raise UsageError(
                f"{path} is not {chosen or 'UTF-8'} text ({getattr(error, 'reason', error)}); name "
                "its encoding with --encoding, as in --encoding cp1252, or save it as UTF-8"
            ) from None
    if blank:
        raise UsageError(f"{path} is empty; give a file with some text in it")


def _some_lines(text: io.TextIOWrapper) -> str:
    """Up to a line's end, so that no word is cut in two before it is tokenized."""
    return text.read(2**20) + text.readline(2**20)
