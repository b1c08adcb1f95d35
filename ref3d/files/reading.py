"""Read files that come from someone else.

Such a file may be of any size, may hold a value of any type, and may name any other file. So
each is read up to a limit, held to a schema, and kept to its own folder.
"""

import json
import os
from pathlib import Path, PureWindowsPath
from typing import Any, TypeAlias

from ref3d.errors import FileError, UsageError

PathLike: TypeAlias = str | os.PathLike[str]


def read_bytes(path: PathLike, limit: int, fix: str = "check the path") -> bytes:
    """A whole file of at most `limit` bytes. `fix` is the advice if it cannot be opened."""
    too_large = UsageError(
        f"{path} is too large: the limit for such a file is {limit // 10**6} MB; "
        "check that it is the right file"
    )
    content = bytearray()
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise too_large
            while chunk := file.read(2**20):  # a pipe tells its size only by ending
                content += chunk
                if len(content) > limit:
                    raise too_large
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}; {fix}") from None
    return bytes(content)


def read_json(path: PathLike, limit: int, fix: str = "get a whole copy") -> dict[str, Any]:
    """A file that holds one JSON object. `fix` is the advice if it does not."""
    content = read_bytes(path, limit)
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged ({error}); {fix}") from None
    if not isinstance(value, dict):
        raise UsageError(f"{path} is damaged: it should hold a JSON object; {fix}")
    return value


def check_schema(value: Any, schema: Any, origin: object, fix: str) -> Any:
    """What a file said, held to a `TypedDict`. The message names the key that does not fit."""
    import msgspec

    try:
        return msgspec.convert(value, schema)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(f"{origin}: {str(error).replace('`$.', '`')}; {fix}") from None


def member(folder: Path, name: str) -> Path:
    """The path of the file that a model's folder holds under `name`. It need not exist.

    A name must stay inside the folder. A symbolic link that stands there may lead anywhere, since
    that is how the Hub's cache shares files between revisions.
    """
    spelled = PureWindowsPath(name)  # which knows both kinds of slash, and drives too
    leaves = bool(spelled.anchor) or ".." in spelled.parts
    if leaves or not spelled.parts or not name.isprintable():
        raise UsageError(
            f"{folder} names the file {name!r}, which is not inside it; get a sound copy"
        )
    path = folder / name
    if os.path.exists(path) and not os.path.isfile(path):  # reading a pipe would never end
        raise FileError(f"{path} is not a plain file; get a sound copy")
    return path
