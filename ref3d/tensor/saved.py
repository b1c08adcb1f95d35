"""What the tape keeps of the values that a gradient function names, and how it gets them back.

It keeps a tensor's array, and not the tensor, which `+=` may give another array before backward.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ref3d.arrays import Array
from ref3d.errors import UsageError
from ref3d.tensor.agreement import checking
from ref3d.tensor.autograd import Regathered
from ref3d.tensor.tensor import ParallelTensor

Preparation: TypeAlias = Callable[[Array], Array]

NUMBERS = frozenset({bool, int, float, complex, type(None)})  # operands that stay as they are
WATCHED = 256  # of a larger array, about this many elements are watched for changes


def for_tape(value: Any) -> Any:
    if not isinstance(value, ParallelTensor):
        return list(map(for_tape, value)) if type(value) is list else value
    if value.stand_in:
        return value.stand_in
    local = value.local
    is_weight = value.is_parameter or (value.origin is not None and value.origin.is_weight)
    if checking.get() is not False and type(local) is np.ndarray:
        return Regathered(partial(_unchanged, local, _sample(local)), None if is_weight else local)
    return Regathered(lambda: local) if is_weight else local  # only an activation `keeps` memory


def from_tape(value: Any, prepare: Preparation) -> Any:
    """What was saved, as a kernel takes it: bare arrays."""
    kind = type(value)
    if kind is Regathered:
        return prepare(value.make())
    if kind in NUMBERS:
        return value
    if kind is list:
        return [from_tape(each, prepare) for each in value]
    is_array = hasattr(value, "flags") and not isinstance(value, np.dtype)
    return prepare(value) if is_array else value


def _unchanged(array: np.ndarray, before: bytes) -> np.ndarray:
    """Nothing tells a tensor that its `local` has been written to, so backward has to look."""
    if _sample(array) != before:
        raise UsageError(
            f"an array of shape {array.shape} has been written to since forward, and backward "
            "needs its old values; it is a tensor's `local`, or was given to from_local. "
            "Change the tensor itself, as by `x += y` or `x[...] = y`, or call backward first"
        )
    return array


def _sample(array: np.ndarray) -> bytes:
    if array.size <= WATCHED:
        return array.tobytes()
    elements = array.ravel("K") if array.flags.forc else array.flat  # neither copies
    return elements[:: array.size // WATCHED | 1].tobytes()  # odd, so as not to follow a column
