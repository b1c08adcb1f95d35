"""What this machine offers its ranks."""

import os


def cores() -> int:
    """The cores that this process may use, which a scheduler can make fewer than all."""
    if hasattr(os, "sched_getaffinity"):  # macOS and Windows lack it
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
