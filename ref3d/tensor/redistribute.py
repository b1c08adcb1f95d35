"""Carry out the moves that `layout.moves` plans."""

from ref3d.arrays import Array, namespace
from ref3d.sharding.geometry import Sharding, Slices, shape_of
from ref3d.sharding.moves import Move, route
from ref3d.tensor.mesh import Mesh
from ref3d.trace.recorder import scope


def redistribute(
    local: Array, source: Sharding, target: Sharding, mesh: Mesh, why: str, name: str = ""
) -> Array:
    """This rank's array under `target`, given its array under `source`. The rest is for traces."""
    for move in route(source, target) if source is not target else ():
        axis, ranks = source.axes[move.axis]
        if ranks > 1 and (recorder := mesh.recorder):
            before = mesh._describe(name or "before", local, move.before)
            with scope(
                recorder, "move", move.kind, about=axis, why=why, operands=[before]
            ) as event:
                local = _move(local, move, mesh)
                recorder.end(event, result=mesh._describe(name or "after", local, move.after))
        elif ranks > 1:
            local = _move(local, move, mesh)
    return local


def _move(local: Array, move: Move, mesh: Mesh) -> Array:
    xp, axis = namespace(local), move.before.axes[move.axis][0]
    comm = mesh.group(axis)
    had, gets = move.before.slices(mesh.position), move.after.slices(mesh.position)
    match move.kind:
        case "slice":
            return local[_part(had, gets)].copy()  # a view would keep the whole array alive
        case "keep":
            return local if comm.rank == 0 else xp.zeros_like(local)
        case "pad":
            padded = xp.zeros(shape_of(gets), local.dtype)
            padded[_part(gets, had)] = local
            return padded
        case "all_reduce":
            return comm.all_reduce(local)
        case "all_gather":
            return comm.all_gather(local, move.dim)
        case "reduce_scatter":
            peers = mesh._peers((axis,)).values()
            sizes = [move.after.local_shape(peer)[move.dim] for peer in peers]
            return comm.reduce_scatter(local, move.dim, sizes=sizes)
        case _:  # all_to_all: send each peer what it is to get of what this rank had
            peers = mesh._peers((axis,)).values()
            pieces = comm.all_to_all([local[_part(had, move.after.slices(p))] for p in peers])
            return xp.concatenate(pieces, move.dim, dtype=local.dtype)


def _part(held: Slices, wanted: Slices) -> Slices:
    """Where, in an array that holds the global slices `held`, its share of `wanted` lies."""
    return tuple(
        slice(max(0, want.start - hold.start), max(0, want.stop - hold.start))
        for hold, want in zip(held, wanted)
    )
