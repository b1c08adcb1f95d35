"""Bring an op's operand to the sharding that the op needs, and say why that had to be.

This is the one place where a tensor is sent without the code having asked for it.
"""

import contextlib
from contextvars import ContextVar
from typing import Any

from ref3d.errors import UsageError
from ref3d.sharding.geometry import Sharding
from ref3d.sharding.moves import route
from ref3d.tensor.autograd import setting

_explicit: ContextVar[bool] = ContextVar("explicit", default=False)


def explicit() -> contextlib.AbstractContextManager[None]:
    """Inside this block, an op whose operands would have to be sent somewhere raises instead."""
    return setting(_explicit, True)


def fit(op: str, name: str, x: Any, needed: Sharding | None) -> Any:
    """`x`, laid out as `needed`. It is the operand `name` of `op`."""
    if needed is None or x.sharding is needed:
        return x
    collectives = [move for move in route(x.sharding, needed) if move.communicates]
    if not collectives:
        return x.moved_to(needed, f"{op} needs its operand {name} cut like the others")
    first = collectives[0]
    check_may_send(op, name, first.kind, x.sharding, needed)
    if first.kind == "all_gather":
        why = f"{op} needs dim {first.dim} of its operand {name} whole"
    elif first.kind == "all_to_all":
        why = f"{op} needs its operand {name} cut in other places"
    else:
        why = f"{op} needs the value of its operand {name}, and not just one term of it"
    return x.moved_to(needed, why)


def check_may_send(op: str, name: str, collective: str, now: Sharding, needed: Sharding) -> None:
    if _explicit.get():
        before = now.by_axis()
        change = {axis: p for axis, p in needed.by_axis().items() if p != before[axis]}
        raise UsageError(
            f"{op} would need a hidden {collective}, which explicit() forbids. "
            f"Its operand {name}\n  is laid out as {now}\n  but must be    {needed}\n"
            f"Call .redistribute({change}) on it first."
        )
