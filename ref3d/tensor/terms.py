"""Where floats break the rule that a linear op may work on each term of a pending sum.

(3 - 2) × inf is inf,  but  3 × inf - 2 × inf  is NaN
in float16, 70000 - 69999 is 1 if it is rounded last,  but  inf - inf  if each term is
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ref3d.arrays import Array
from ref3d.errors import UsageError
from ref3d.tensor.agreement import checking
from ref3d.tensor.mesh import Mesh
from ref3d.tensor.recipe import ScaledSum

TOO_LARGE_FOR_FLOAT16 = 65520  # the least that is rounded to inf


def sum_before_infinity(
    name: str, arrays: list[Any], sums: Sequence[ScaledSum], mesh: Mesh
) -> bool:
    """In `arrays`, put the whole sum in place of a term that is about to meet an infinite factor.

    The factor is replicated, so the ranks that hold the terms all decide alike. They then all have
    the whole result. To keep it a sum, all but the first must give zeros, and are told so by True.
    """
    due = [each for each in sums if any(_is_infinite(name, arrays[at]) for at in each.factors)]
    for operand, axis, _ in due:
        arrays[operand] = mesh.group(axis).all_reduce(arrays[operand])
    return any(mesh.coords[each.axis] > 0 for each in due)


def _is_infinite(name: str, factor: Any) -> bool:
    """A GPU's array is not looked at, which would make the host wait at each such op."""
    if type(factor) is np.ndarray:
        return bool((factor == 0 if name == "divide" else np.isinf(factor)).any())
    if type(factor) not in (int, float):
        return False
    return factor == 0 if name == "divide" else abs(factor) == math.inf


def check_term_fits_float16(name: str, term: Array, mesh: Mesh) -> None:
    """In a training step an overflow is no error: the step is skipped, and the loss scale falls."""
    if checking.get() is not None or mesh.move_on_paper:
        return
    size = abs(term)
    error = UsageError(
        f"one rank's term of this {name} is too large for float16, though the sum over the ranks "
        "may not be; compute it in float32, or redistribute the operands first"
    )
    overflows = (size >= TOO_LARGE_FOR_FLOAT16) & (size < np.inf)
    mesh.comm.endpoint.device.require(~overflows.any(), error)
