"""Standard streams that are closed, from the start (`>&-`) or by a reader that leaves."""

import os
import sys
from typing import TextIO

from ref3d.backends.streams import send_nowhere


def replace_closed() -> bool:
    """Put the null device where a stream is missing. Return whether standard output was there.

    Otherwise the next file that we open would take the stream's number, and get what is printed.
    """
    had_output = sys.stdout is not None
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            stream = open(os.devnull, mode)  # noqa: SIM115 (it lasts as long as the process)
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)
    return had_output


def flush(stream: TextIO) -> bool:
    """Return whether that worked. If not, drop the rest, or Python would complain as it exits."""
    try:
        stream.flush()
    except OSError:
        send_nowhere(stream)
        return False
    return True
