"""How attention gets the keys and values of a sequence that is sharded."""

from contextvars import ContextVar

CP_METHODS = ("ring", "ulysses")
cp_method: ContextVar[str] = ContextVar("cp_method", default="ring")  # a trainer sets its layout's
