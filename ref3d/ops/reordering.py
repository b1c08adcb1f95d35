"""roll, flip, tile and repeat. Each is `x[index]` along one dim, for an index that all ranks know.

NumPy itself computes the index: to roll a dim of length n, roll `arange(n)`. Since every rank knows
it, each can work out which of its rows the others will need, and sends only those. For a roll by 1:

    x        |0 1 2|3 4 5|
    result   |5 0 1|2 3 4|        rank 0 sends row 2, and rank 1 sends row 5

That is the halo exchange of a stencil or a convolution. The dim stays sharded.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ref3d.arrays import Array, as_matrix, namespace
from ref3d.errors import UsageError
from ref3d.ops.operands import along_one_dim, known_integers
from ref3d.ops.scatter import scatter_add
from ref3d.ops.views import reshaped
from ref3d.sharding.geometry import shape_of
from ref3d.sharding.placements import Replicate, consecutive, even_sizes, positive_dim
from ref3d.sharding.rules import Plan
from ref3d.tensor import ParallelTensor
from ref3d.tensor.agreement import check_same_array
from ref3d.tensor.aliases import as_view
from ref3d.tensor.arguments import check_dims
from ref3d.tensor.context import Context
from ref3d.tensor.fitting import check_may_send
from ref3d.tensor.library import implements
from ref3d.tensor.op import Op

SENDS = (
    "Along a sharded dim, one all-to-all of just those elements that change rank. It stays sharded."
)


class Routes(NamedTuple):
    """How one rank's rows travel. The lists have an entry for each rank of the group."""

    sent: list[np.ndarray]  # which of its own rows go there, each only once
    arriving: list[int]  # how many come from there
    order: np.ndarray  # where each row of its result is, among all that have arrived


def _reorder(x: Array, *, dim: int, routes: Routes, stored: np.dtype, ctx: Context) -> Array:
    xp = namespace(x)
    rows = x.swapaxes(0, dim)
    pieces = [rows[xp.asarray(sent)].astype(stored, copy=False) for sent in routes.sent]
    arrived = xp.concatenate(ctx.comm.all_to_all(pieces))
    return arrived[xp.asarray(routes.order)].swapaxes(0, dim)


def _reorder_gradient(g: Array, dim: int, routes: Routes, ctx: Context) -> Array:
    """The same routes, backwards. A row that was used several times gets the sum."""
    xp = namespace(g)
    rows = g.swapaxes(0, dim)
    shape = (sum(routes.arriving), *rows.shape[1:])
    order = xp.asarray(routes.order)
    if len(rows) == shape[0]:  # no row was used twice, and assigning is far quicker
        of_arrived = xp.zeros(shape, g.dtype)
        of_arrived[order] = rows
    else:
        of_arrived = scatter_add(as_matrix(rows, 1), order, None, shape[0]).reshape(shape)
    returned = ctx.comm.all_to_all([of_arrived[span] for span in consecutive(routes.arriving)])
    grad = xp.zeros(shape_of(ctx.slices("x")), g.dtype)
    for sent, piece in zip(routes.sent, returned):
        grad.swapaxes(0, dim)[xp.asarray(sent)] += piece
    return grad


def reorder(
    name: str, x: ParallelTensor, dim: int, index: np.ndarray, sizes: Sequence[int] | None = None
) -> ParallelTensor:
    """`x[index]` along `dim`, for the function `name`. `sizes` are the result's pieces of it."""
    held = x.sharding.pieces_along(dim)
    if sizes is None:
        sizes = _choose_pieces(index, held)
    result = x.sharding.with_pieces(dim, sizes)

    stays = all(
        _are_in(index[wanted], piece).all()
        for wanted, piece in zip(consecutive(sizes), consecutive(held))
    )
    axes = () if stays else x.sharding.axes_cutting(dim)
    if axes:
        whole = x.sharding.updated(dict.fromkeys(axes, Replicate()))
        check_may_send(name, "x", "all_to_all", x.sharding, whole)

    peers = x.mesh.peers(axes).values()
    routes = _routes(
        held=[x.sharding.slices(coords)[dim] for coords in peers],
        wanted=[index[result.slices(coords)[dim]] for coords in peers],
        rank=x.mesh.group(*axes).rank,
    )
    options = {"dim": dim, "routes": routes, "stored": x.dtype}
    return _op(name).apply(Plan((x.sharding,), result, axes), [x], options)


@cache
def _op(name: str) -> Op:
    """One op under several names, so that a trace shows the one that the code has used."""
    op = Op(_reorder, name=name)
    op.gradient("x")(_reorder_gradient)
    return op


def _choose_pieces(index: np.ndarray, held: tuple[int, ...]) -> Sequence[int]:
    if np.all(np.diff(index) >= 0):  # the rows keep their order, so each can stay where it is
        return [int(_are_in(index, piece).sum()) for piece in consecutive(held)]
    return held if len(index) == sum(held) else even_sizes(len(index), len(held))


def _routes(held: list[slice], wanted: list[np.ndarray], rank: int) -> Routes:
    """From the rows that each rank holds and those that it wants, both by their global index."""
    length = max(piece.stop for piece in held)
    is_wanted = np.zeros((len(wanted), length), bool)
    for dst, rows in enumerate(wanted):
        is_wanted[dst, rows] = True

    sent = [np.flatnonzero(theirs[held[rank]]) for theirs in is_wanted]
    arriving = [np.flatnonzero(is_wanted[rank, piece]) + piece.start for piece in held]
    arrived = np.concatenate(arriving)
    place_of_row = np.zeros(length, np.intp)
    place_of_row[arrived] = np.arange(len(arrived))
    return Routes(sent, list(map(len, arriving)), order=place_of_row[wanted[rank]])


def _are_in(index: np.ndarray, piece: slice) -> np.ndarray:
    return (piece.start <= index) & (index < piece.stop)


@implements("roll", SENDS)
def roll(a: ParallelTensor, shift: Any, axis: Any = None) -> ParallelTensor:
    if axis is None:
        return reshaped(roll(a.ravel(), shift, 0), a.shape)
    try:
        pairs = np.broadcast(known_integers("shift", shift), known_integers("axis", axis))
    except ValueError:
        raise UsageError(f"roll needs one shift for each axis, not {shift} for {axis}") from None
    for steps, each in pairs:
        dim = positive_dim(each, a.ndim)
        a = reorder("roll", a, dim, np.roll(np.arange(a.shape[dim]), steps))
    return a


@implements("flip", SENDS)
def flip(m: ParallelTensor, axis: Any = None) -> ParallelTensor:
    dims = check_dims(axis, m.ndim)
    if not m.ndim:
        return m[()]
    y = m
    for dim in dims:
        y = reorder("flip", y, dim, np.arange(m.shape[dim])[::-1])
    index = tuple(slice(None, None, -1 if dim in dims else 1) for dim in range(m.ndim))
    return as_view(y, m, index)


@implements("flipud", SENDS)
def flipud(m: ParallelTensor) -> ParallelTensor:
    return flip(m, 0)


@implements("fliplr", SENDS)
def fliplr(m: ParallelTensor) -> ParallelTensor:
    return flip(m, 1)


@implements("tile", SENDS)
def tile(A: ParallelTensor, reps: Any) -> ParallelTensor:
    counts = _counts("reps", reps).reshape(-1).tolist()
    ndim = max(A.ndim, len(counts))
    x = reshaped(A, (1,) * (ndim - A.ndim) + A.shape).copy()
    for dim, count in enumerate(counts, start=ndim - len(counts)):
        if count != 1:
            x = reorder("tile", x, dim, np.tile(np.arange(x.shape[dim]), count))
    return x


@implements("repeat", "Nothing. A rank repeats its own elements.")
def repeat(a: ParallelTensor, repeats: Any, axis: int | None = None) -> ParallelTensor:
    a, dim = along_one_dim(a, axis)
    counts = _counts("repeats", repeats)
    if counts.ndim > 1 or counts.size not in (1, a.shape[dim]):
        raise UsageError(f"repeats must be one number, or {a.shape[dim]}, not {counts.size}")
    if counts.ndim:
        check_same_array("the array of repeats", counts, a.mesh)
    return reorder("repeat", a, dim, np.repeat(np.arange(a.shape[dim]), counts))


def _counts(what: str, values: Any) -> np.ndarray:
    counts = known_integers(what, values)
    if np.any(counts < 0):
        raise UsageError(f"{what} must be 0 or more, not {values}")
    return counts
