"""Check that a recomputed layer gives what it gave in forward.

One that draws from a generator of its own does not, and backward would then give the gradient of
another function. A few values of each output are enough to tell, and a GPU need not wait for that.
"""

from ref3d.arrays import Array, is_float, widen
from ref3d.errors import UsageError
from ref3d.nn.trees import Tree, leaves
from ref3d.tensor import Mesh

VALUES = 4096
TOLERANCE = 1e-3  # it is the same arithmetic, but a GPU's atomics may add in another order


def glimpse(outputs: Tree) -> list[Array]:
    floats = [y.local.reshape(y.local.size) for y in leaves(outputs) if is_float(y.dtype)]
    return [widen(flat[:: flat.size // VALUES | 1]).copy() for flat in floats]


def check_repeats(layer: str, first: list[Array], again: list[Array], mesh: Mesh) -> None:
    error = UsageError(
        f"layer {layer} gave other values when it was recomputed, so its gradient would be wrong; "
        "have it keep no state, and draw its random numbers with nn.Dropout or bring them in the "
        'batch; or else do not use recompute="full"'
    )
    if [each.shape for each in first] != [each.shape for each in again]:
        raise error
    for a, b in zip(first, again):
        a, b = (mesh.xp.where(mesh.xp.isfinite(each), each, 0) for each in (a, b))
        is_close = abs(a - b) <= TOLERANCE * abs(a)
        # Rounding may be all there is to a few of the values.
        mesh.comm.endpoint.device.require(is_close.sum() >= 0.95 * a.size, error)
