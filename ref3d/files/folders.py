"""Write a folder so that it is whole or absent, whenever the writer is killed.

Its files go into a draft beside it and are forced onto the disk. Then one rename commits them all.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ref3d.errors import FileError, Ref3dError, UsageError


def draft_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


def begin(folder: Path) -> Path:
    """Make an empty draft of `folder`, which must be new or empty itself."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists already; remove it, or choose another place")
    if folder == Path.cwd():
        raise UsageError(f"{folder} is the current folder, and would be replaced; name a new one")
    draft = draft_of(folder)
    with writing(folder):
        shutil.rmtree(draft, ignore_errors=True)  # what a killed run left
        draft.mkdir(parents=True)
    return draft


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Whatever goes wrong in here, the draft is removed."""
    from safetensors import SafetensorError

    try:
        yield
    except BaseException as error:
        shutil.rmtree(draft_of(folder), ignore_errors=True)
        if isinstance(error, Ref3dError) or not isinstance(error, OSError | SafetensorError):
            raise
        why = getattr(error, "strerror", None) or error
        raise FileError(
            f"cannot write {folder}: {why}; free some space, or choose another place"
        ) from None


def finish_file(path: Path) -> None:
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private
    _force_to_disk(path)


def commit(folder: Path) -> None:
    _force_to_disk(draft_of(folder))
    draft_of(folder).rename(folder)
    _force_to_disk(folder.parent)


def _force_to_disk(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
