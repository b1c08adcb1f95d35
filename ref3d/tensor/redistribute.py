"""Carry out the moves that sharding/moves.py plans. This is where a tensor's data is sent."""

from ref3d.arrays import Array, namespace
from ref3d.sharding.geometry import Sharding, Slices, shape_of
from ref3d.sharding.moves import Move, real_moves
from ref3d.tensor.mesh import Mesh
from ref3d.trace.recorder import scope


def redistribute(
    local: Array, source: Sharding, target: Sharding, mesh: Mesh, why: str, name: str = ""
) -> Array:
    """This rank's array under `target`, given its array under `source`. The rest is for traces."""
    for move in real_moves(source, target):
        if mesh.recorder:
            local = _make_traced_move(local, move, mesh, why, name)
        else:
            local = make_move(local, move, mesh)
    return local


def make_move(local: Array, move: Move, mesh: Mesh) -> Array:
    xp = namespace(local)
    comm = mesh.group(move.axis_name)
    had = move.before.slices(mesh.position)
    gets = move.after.slices(mesh.position)
    match move.kind:
        case "all_reduce":  # Partial to Replicate
            return comm.all_reduce(local)
        case "reduce_scatter":  # Partial to Shard
            sizes = [move.after.local_shape(peer)[move.dim] for peer in move.peers(mesh.position)]
            return comm.reduce_scatter(local, move.dim, sizes=sizes)
        case "all_gather":  # Shard to Replicate
            return comm.all_gather(local, move.dim)
        case "all_to_all":  # Shard to Shard: each peer is sent its part of what this rank had
            wanted = [move.after.slices(peer) for peer in move.peers(mesh.position)]
            pieces = comm.all_to_all([local[part_of(had, each)] for each in wanted])
            return xp.concatenate(pieces, move.dim, dtype=local.dtype)
        case "slice":  # Replicate to Shard
            return local[part_of(had, gets)].copy()  # a view would keep the whole array alive
        case "keep":  # Replicate to Partial: x = x + 0 + 0
            return local if comm.rank == 0 else xp.zeros_like(local)
        case _:  # "pad", Shard to Partial: [a b] = [a 0] + [0 b]
            padded = xp.zeros(shape_of(gets), local.dtype)
            padded[part_of(gets, had)] = local
            return padded


def part_of(held: Slices, wanted: Slices) -> Slices:
    """Where, in an array that holds the global slices `held`, its share of `wanted` lies."""
    return tuple(
        slice(max(0, want.start - hold.start), max(0, want.stop - hold.start))
        for hold, want in zip(held, wanted)
    )


def _make_traced_move(local: Array, move: Move, mesh: Mesh, why: str, name: str) -> Array:
    assert mesh.recorder is not None
    before = mesh.describe(name or "before", local, move.before)
    about = {"about": move.axis_name, "why": why, "operands": [before]}
    with scope(mesh.recorder, "move", move.kind, **about) as event:
        local = make_move(local, move, mesh)
        if event is not None:  # the trace may have filled up just now
            mesh.recorder.end(event, result=mesh.describe(name or "after", local, move.after))
    return local
