"""Where a call writes its result, with or without the caller's `out=`.

Messages are received into contiguous memory. `out` serves as that where it can. Where it is
strided, or overlaps the input, the call works in a new array and copies it to `out` at the end:

    result = result_buffer(xp, shape, dtype, out)
    ...                                              # fill it
    return copy_to_out(result, out)
"""

from typing import Any

import numpy as np

from ref3d.arrays import Array, Shape
from ref3d.errors import UsageError


def result_buffer(xp: Any, shape: Shape, dtype: np.dtype, out: Array, x: Array = None) -> Array:
    """A contiguous array for a result: `out` itself, when writing there cannot spoil `x`."""
    if out is None:
        return xp.empty(shape, dtype)
    check_out(xp, shape, dtype, out)
    # The algorithms can work in place, but not on an input that is shifted against their output.
    overlaps_input = x is not None and x is not out and xp.may_share_memory(x, out)
    if overlaps_input or not out.flags.c_contiguous:
        return xp.empty(shape, dtype)
    return out


def copy_to_out(result: Array, out: Array) -> Array:
    """What the call returns: `out` if there is one, with the result in it."""
    if out is None or out is result:
        return result
    out[...] = result
    return out


def check_out(xp: Any, shape: Shape, dtype: np.dtype, out: Array) -> None:
    if not isinstance(out, xp.ndarray) or out.shape != shape or out.dtype != dtype:
        found = f" of {out.dtype} {out.shape}" if hasattr(out, "shape") else ""
        raise UsageError(
            f"out must be a {xp.__name__} array of {dtype} {shape}, like the result, "
            f"not a {type(out).__module__}.{type(out).__name__}{found}"
        )
    if not getattr(out.flags, "writeable", True):  # CuPy has no such flag
        raise UsageError("out is read-only; pass an array that can be written")
