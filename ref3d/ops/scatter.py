"""The gradient of every lookup: each row gets the sum over all that have looked it up."""

from ref3d.arrays import Array, namespace
from ref3d.kernels import replaceable


@replaceable
def scatter_add(values: Array, rows: Array, wanted: Array | None, length: int) -> Array:
    """From `length` rows of zeros, `out[rows[i]] += values[i]` for each i, or each that is wanted.

    Ops call this and never `add.at`. On a GPU that adds in no fixed order, so two replicas would
    differ in their last bits, and drift apart. This function's twin keeps one order.
    """
    xp = namespace(values)
    out = xp.zeros((length, values.shape[1]), values.dtype)
    if wanted is not None:
        values = xp.where(wanted[:, None], values, 0)
    if out.size > 0 and len(values) > 0:
        xp.add.at(out, rows, values)  # `out[rows] += values` would count a repeated row only once
    return out
