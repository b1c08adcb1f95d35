"""Write a folder so that a reader finds it whole or not at all, whenever the writer is killed.

Its files go into a draft beside it and are forced onto the disk. Then one rename commits them all.

An empty folder that exists already may be a mount point, which no rename can replace. So its draft
is inside it, and the files move up one by one. Last goes the one by which readers know the folder.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from ref3d.errors import FileError, UsageError
from ref3d.files.locks import locked
from ref3d.files.termination import unwinding
from ref3d.files.writing import reporting

INNER_DRAFT = ".ref3d.partial"
NO_CONTENT = {INNER_DRAFT, "lost+found"}  # a newly made file system has the second


def draft_of(folder: Path) -> Path:
    return folder / INNER_DRAFT if folder.is_dir() else folder.with_name(f".{folder.name}.partial")


@contextlib.contextmanager
def drafting(folder: Path, last: str) -> Iterator[Path]:
    """An empty draft, which becomes `folder` if the block succeeds, and is removed if not."""
    with unwinding(), writing(folder):
        if folder.exists() and (not folder.is_dir() or set(os.listdir(folder)) - NO_CONTENT):
            raise UsageError(f"{folder} exists already; remove it, or choose another place")
        draft = draft_of(folder)
        if not discard(draft):
            raise UsageError(f"another run is writing {folder}; choose another place")
        draft.mkdir(parents=True)
        try:
            with locked(draft):
                yield draft
                commit(draft, folder, last)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def discard(draft: Path) -> bool:
    """Remove what a killed writer has left. Return False if the writer is still at work."""
    if not draft.is_dir():
        return True
    with locked(draft) as is_abandoned:
        if is_abandoned:
            shutil.rmtree(draft, ignore_errors=True)
        return is_abandoned


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Like `reporting`, for safetensors too, whose errors have the system's only in their text."""
    from safetensors import SafetensorError

    with reporting(folder):
        try:
            yield
        except SafetensorError as error:
            if found := re.search(r"\(os error (\d+)\)|Os \{ code: (\d+)", str(error)):
                number = int(found[1] or found[2])
                raise OSError(number, os.strerror(number)) from None
            raise FileError(f"cannot write {folder}: {error}; choose another place") from None


def finish_file(path: Path) -> None:
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private
    _force_to_disk(path)


def commit(draft: Path, folder: Path, last: str) -> None:
    _force_to_disk(draft)
    if draft.parent != folder:
        draft.rename(folder)
        _force_to_disk(folder.parent)
        return
    with contextlib.ExitStack() as undo:
        for name in sorted(os.listdir(draft), key=lambda name: name == last):
            (draft / name).rename(folder / name)
            undo.callback((folder / name).unlink)
            _force_to_disk(folder)
        undo.pop_all()


def _force_to_disk(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
