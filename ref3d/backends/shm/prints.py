"""How prints get from the ranks, and from any process that a rank forks, to the host.

They all write to one pipe, which keeps their order. No lock guards it, since a Pool kills its
workers at any moment, and one might die holding it. Instead they rely on POSIX: a write of at most
PIPE_BUF bytes is never mixed with another. A message is cut into frames of that size, and the host
puts each message, and then each writer's lines, together again.
"""

import itertools
import os
import pickle
import select
import struct
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import wait
from typing import Any

from ref3d.backends.output import LabelledLines, label_of

# A frame's header: the writer's process, its message's number, the frame's bytes, and whether the
# frame is the message's last.
HEADER = struct.Struct("qqi?")
FRAME_BYTES = select.PIPE_BUF - HEADER.size
READ_BYTES = 2**20  # all that a pipe can hold


class SharedPipe:
    """Messages of any length, from any number of forked processes to one reader."""

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        self._numbers = itertools.count()
        self._unread = bytearray()
        self._incomplete: dict[tuple[int, int], bytearray] = defaultdict(bytearray)

    def fileno(self) -> int:
        return self._reader

    def close_writer(self) -> None:
        os.close(self._writer)

    def send(self, *message: Any) -> None:
        pickled = pickle.dumps(message)
        number = next(self._numbers)
        for start in range(0, len(pickled), FRAME_BYTES):
            frame = pickled[start : start + FRAME_BYTES]
            is_last = start + FRAME_BYTES >= len(pickled)
            os.write(self._writer, HEADER.pack(os.getpid(), number, len(frame), is_last) + frame)

    def receive(self) -> list[tuple[Any, ...]]:
        """Read once, and return the messages that are now whole. EOFError: no writer is left."""
        data = os.read(self._reader, READ_BYTES)
        if not data:
            raise EOFError
        self._unread += data
        messages = []
        while len(self._unread) >= HEADER.size:
            process, number, size, is_last = HEADER.unpack_from(self._unread)
            end = HEADER.size + size
            if len(self._unread) < end:
                break
            self._incomplete[process, number] += self._unread[HEADER.size : end]
            del self._unread[:end]
            if is_last:
                messages.append(pickle.loads(self._incomplete.pop((process, number))))
        return messages


class PipedStream:
    """A rank's stream. It holds no text back, which a fork would repeat and a kill would lose."""

    def __init__(self, pipe: SharedPipe, name: str, label: str) -> None:
        self._pipe = pipe
        self._name = name
        self.label = label

    def write(self, text: str) -> None:
        if not isinstance(text, str):  # here, where it is the rank's error and not the host's
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        writer = os.getpid(), threading.get_ident()
        self._pipe.send("text", writer, self._name, self.label, str(text))

    def emit(self, text: str) -> None:
        self._pipe.send("print", self._name, text)


def piped_streams(pipe: SharedPipe, rank: int) -> dict[str, PipedStream]:
    return {name: PipedStream(pipe, name, label_of(rank)) for name in ("stdout", "stderr")}


class PrintRelay:
    """The host's end. It passes whole, labelled lines on to the caller."""

    def __init__(self, pipe: SharedPipe, to_caller: Callable[..., None]) -> None:
        self.pipe = pipe
        self._to_caller = to_caller
        self._lines: dict[tuple[Any, str], LabelledLines] = {}  # by writer and stream

    def pass_on(self) -> None:
        for message in self.pipe.receive():
            match message:
                case "text", writer, stream, label, text:
                    if (writer, stream) not in self._lines:
                        emit = partial(self._to_caller, "print", stream)
                        self._lines[writer, stream] = LabelledLines(label, emit)
                    self._lines[writer, stream].write(text)
                case _:  # a log record, which has its label already
                    self._to_caller(*message)

    def drain(self, patience: float) -> None:
        """Pass on the rest. The pipe ends with its last writer, so this also waits for them all."""
        self.pipe.close_writer()
        deadline = time.monotonic() + patience
        while (left := deadline - time.monotonic()) > 0 and wait([self.pipe.fileno()], left):
            try:
                self.pass_on()
            except EOFError:
                break
        for lines in self._lines.values():
            lines.close()
