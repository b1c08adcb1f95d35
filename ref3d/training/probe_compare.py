"""How probe.py tells a difference from rounding, on tensors that may be sharded in any way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ref3d.arrays import Array, is_float, widen
from ref3d.comm.communicator import Communicator
from ref3d.nn.trees import Tree, leaves
from ref3d.sharding.geometry import PIPELINE_AXIS
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.tensor.autograd import without_partial

MOST_COMPARED = 2**16  # elements of a rank's array; of a larger one, a random sample is
WHY = "the rows are compared, apart and together"


class Rounding(NamedTuple):
    eps: float
    tolerance: float  # of `distance`

    @property
    def has_no_ties(self) -> bool:
        """Whether two values are, in practice, never within a rounding error by chance."""
        return self.eps < 1e-15

    @staticmethod
    def of(tree: Tree) -> "Rounding":
        """That of the narrowest floats in `tree`. Integers may have come from floats too."""
        size = min((x.dtype.itemsize for x in leaves(tree) if is_float(x.dtype)), default=4)
        if size <= 2:
            return Rounding(2**-7, 2**-6)
        return Rounding(2**-23, 1e-4) if size == 4 else Rounding(2**-52, 1e-8)


def dim_of_rows(parts: Sequence[Any], whole: ParallelTensor, rows: int) -> int | None:
    """The dim that has a place for each row, if there is one. Each part has that many `rows`."""
    for dim, length in enumerate(whole.shape):
        of_part = (*whole.shape[:dim], rows, *whole.shape[dim + 1 :])
        if length == 2 * rows and all(x is not None and x.shape == of_part for x in parts):
            return dim
    return None


def joined(parts: Sequence[Any], whole: ParallelTensor, dim: int) -> ParallelTensor:
    """The parts end to end, laid out like `whole`. No op is used, which `explicit` might forbid."""
    lies = without_partial(whole.sharding)
    borders = np.cumsum([0, *lies.pieces_along(dim)])
    arrays = []
    for part in parts:
        sizes = np.diff(borders.clip(0, part.shape[dim])).tolist()
        arrays.append(part.moved_to(lies.with_pieces(dim, sizes), WHY).local)
        borders -= part.shape[dim]
    local = whole.mesh.xp.concatenate(arrays, dim)
    return ParallelTensor.wrap(local, whole.mesh, lies).moved_to(whole.sharding, WHY)


def distance(x: ParallelTensor, y: ParallelTensor) -> float:
    """The mean relative difference of the elements that are not both 0. A stage's ranks all get it.

    A mean, since rounding may tip a choice for some token, and so change a few elements wholly.
    """
    a, b = (_sample(each) for each in (x, y))
    sizes = np.maximum(abs(a), abs(b))
    counted = sizes != 0
    a, b, sizes = a[counted], b[counted], sizes[counted]
    # An element near 0 has the rounding error of a typical one. A mask's -1e9 is not typical.
    finite = sizes[np.isfinite(sizes)]
    typical = np.sort(finite)[len(finite) // 4] if len(finite) else 0
    errors = np.nan_to_num(abs(a - b) / (sizes + typical), nan=1, posinf=1)
    errors[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
    total, count = _stage(x.mesh).all_reduce(np.array([errors.sum(), len(errors)]))
    return total / max(count, 1)


def magnitude(tensors: Sequence[ParallelTensor], mesh: Mesh) -> float:
    """About the size of the elements of those that are floats."""
    samples = [abs(_sample(x)) for x in tensors if is_float(x.dtype)]
    own = max((np.sort(each)[len(each) // 2] for each in samples if len(each)), default=0.0)
    return float(_stage(mesh).all_reduce(np.array([own]), "max")[0])


def _sample(x: ParallelTensor) -> np.ndarray:
    """Of this rank's part, in full precision. Tensors that lie alike give the same elements."""
    flat: Array = x.moved_to(without_partial(x.sharding), WHY).local.reshape(-1)
    if flat.size > MOST_COMPARED:
        places = np.random.default_rng(0).integers(flat.size, size=MOST_COMPARED)
        flat = flat[x.mesh.to_device(places)]
    values = widen(x.mesh.to_host(flat))
    return values.astype(np.result_type(values, np.float64))


def _stage(mesh: Mesh) -> Communicator:
    return mesh.group(*(axis for axis in mesh.shape if axis != PIPELINE_AXIS))
