"""The functions behind a tensor's methods, by NumPy's name for each where it has one.

`x + y` looks up "add" here, and ops/ registers it. So the tensor need not import the ops, which
need the tensor.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}


def implements(name: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        FUNCTIONS[name] = function
        return function

    return register
