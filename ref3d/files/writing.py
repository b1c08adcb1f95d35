"""Write files without destroying any.

An output may replace only an earlier output of its own kind, so a rerun needs no cleaning up and
a slip on the command line costs nothing. It is written beside its place and then renamed, so it
is whole or absent.
"""

import contextlib
import errno
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ref3d.errors import FileError, Ref3dError, UsageError
from ref3d.files.reading import PathLike
from ref3d.files.termination import unwinding

ADVICE = {
    errno.ENOSPC: "free some space, or choose another place",
    errno.EDQUOT: "free some space, or choose another place",
    errno.EBUSY: "a mount point cannot be replaced, so mount the folder that holds it instead",
}


@dataclass(frozen=True)
class Kind:
    """A kind of output, which is known by how its files begin."""

    name: str
    opening: bytes  # a regular expression


def is_stream(path: PathLike) -> bool:
    """Whether this is a pipe or a device, which can be written to but not replaced."""
    # These stand for what the shell has opened, even where that is a file.
    is_descriptor = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return os.path.exists(path) and (is_descriptor or not os.path.isfile(path))


def check_output(path: PathLike, kind: Kind, inputs: Iterable[PathLike] = ()) -> None:
    """Refuse a place for an output before the work begins, and change nothing."""
    if not os.fspath(path) or os.path.isdir(path):
        raise FileError(f"cannot write {os.fspath(path)!r}; name a file, not a folder")
    if os.path.isfile(path):
        for each in inputs:
            if os.path.exists(each) and os.path.samefile(path, each):
                raise UsageError(
                    f"{path} is also an input, and would be overwritten; write to another file"
                )
    if is_stream(path):
        return
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        raise FileError(f"cannot write {path}; name a file in a folder that exists and is yours")
    with reporting(path), contextlib.suppress(FileNotFoundError), open(path, "r+b") as file:
        opening = file.read(4096)
        if opening and not re.match(kind.opening, opening, re.DOTALL):
            raise UsageError(
                f"{path} is not {kind.name}, and would be overwritten; "
                "write to another file, or remove this one first"
            )


def write_whole(path: PathLike, text: str, kind: Kind) -> None:
    """An earlier file at `path` survives a full disk or a kill."""
    check_output(path, kind)
    content = text.encode(errors="replace")
    if is_stream(path):
        with reporting(path), open(path, "ab") as stream:
            stream.write(content)
        return
    target = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(target), f".ref3d-{uuid.uuid4().hex}.partial")
    with unwinding(), reporting(path):
        try:
            with open(draft, "xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # some file systems say only now that they are full
            if os.path.exists(target):
                shutil.copymode(target, draft)
            os.replace(draft, target)
        finally:
            with contextlib.suppress(OSError):
                os.remove(draft)


@contextlib.contextmanager
def scratch_folder(purpose: str) -> Iterator[str]:
    """A temporary folder. In this block SIGTERM raises, so the folder goes even then."""
    with unwinding():
        try:
            folder = tempfile.mkdtemp(prefix=f"ref3d-{purpose}-")
        except OSError as error:
            raise FileError(
                f"cannot make a temporary folder: {error.strerror}; set TMPDIR to one with room"
            ) from None
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def reporting(path: PathLike) -> Iterator[None]:
    """Turn a failure to write into a message that names the file."""
    try:
        yield
    except (BrokenPipeError, Ref3dError):
        raise  # a reader that has had enough is nobody's mistake, and ours say enough already
    except OSError as error:
        advice = ADVICE.get(error.errno or 0, "choose another place")
        raise FileError(f"cannot write {path}: {error.strerror}; {advice}") from None
