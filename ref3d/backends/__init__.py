"""What another package needs in order to add a backend. docs/backends.md shows one."""

from ref3d.backends.mail import Mailbox, run_rank
from ref3d.backends.registry import Backend

__all__ = ["Backend", "Mailbox", "run_rank"]
