"""Keep two live runs out of one file or folder.

The system drops a lock when its process ends, however that happens. So none is ever stale, and
what nobody has locked belongs to nobody who is still at work.
"""

import contextlib
import importlib.util
import os
from collections.abc import Iterator

from ref3d.files.reading import PathLike


@contextlib.contextmanager
def locked(path: PathLike) -> Iterator[bool]:
    """Yield False if another holds the lock. Where there are no locks, nobody does."""
    if not importlib.util.find_spec("fcntl"):  # Windows
        yield True
        return
    import fcntl

    # NFS locks only a file that is open for writing.
    descriptor = os.open(path, os.O_RDONLY if os.path.isdir(path) else os.O_RDWR)
    try:
        is_ours = True
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_ours = False
        except OSError:
            pass  # some network file systems have no locks
        yield is_ours
    finally:
        os.close(descriptor)
