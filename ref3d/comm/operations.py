"""Each communicator call as a task: agree on the call, make room, move the payloads."""

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from ref3d.arrays import Array, Shape, is_half, namespace
from ref3d.comm import direct
from ref3d.comm.algorithms import Algorithm
from ref3d.comm.calls import decode, encode
from ref3d.comm.link import Link
from ref3d.comm.transport import Task
from ref3d.errors import UsageError
from ref3d.sharding.placements import consecutive


def cut(x: Array, dim: int, sizes: Sequence[int]) -> list[Array]:
    return [x[(slice(None),) * dim + (piece,)] for piece in consecutive(sizes)]


def _room(xp: Any, shape: Shape, dtype: np.dtype, out: Array, x: Array = None) -> Array:
    """A contiguous array for a result: `out` itself, when writing there cannot spoil `x`."""
    if out is None:
        return xp.empty(shape, dtype)
    if not isinstance(out, xp.ndarray) or out.shape != shape or out.dtype != dtype:
        found = f" of {out.dtype} {out.shape}" if hasattr(out, "shape") else ""
        raise UsageError(
            f"out must be a {xp.__name__} array of {dtype} {shape}, like the result, "
            f"not a {type(out).__module__}.{type(out).__name__}{found}"
        )
    if not getattr(out.flags, "writeable", True):
        raise UsageError("out is read-only; pass an array that can be written")
    usable = out.flags.c_contiguous and (x is None or x is out or not xp.may_share_memory(x, out))
    return out if usable else xp.empty(shape, dtype)


def _deliver(result: Array, out: Array) -> Array:
    if out is None or out is result:
        return result
    out[...] = result
    return out


def _prepare(x: Array, op: str, ranks: int) -> Array:
    """An average is a sum that is divided. Where that sum could overflow, divide first."""
    return (x.astype(np.float32) / ranks).astype(x.dtype) if op == "avg" and is_half(x.dtype) else x


def _conclude(total: Array, op: str, ranks: int) -> Array:
    if op == "avg" and not is_half(total.dtype):
        total /= ranks
    return total


def all_reduce(link: Link, algorithm: Algorithm, x: Array, op: str, out: Array) -> Task[Array]:
    result = _room(namespace(x), x.shape, x.dtype, out, x)
    yield from algorithm.all_reduce(link, _prepare(x, op, link.size).ravel(), op, result.ravel())
    return _deliver(_conclude(result, op, link.size), out)


def reduce_scatter(
    link: Link, algorithm: Algorithm, x: Array, dim: int, sizes: Sequence[int], op: str, out: Array
) -> Task[Array]:
    pieces = cut(_prepare(x, op, link.size), dim, sizes)
    result = _room(namespace(x), pieces[link.rank].shape, x.dtype, out, x)
    yield from algorithm.reduce_scatter(link, pieces, op, result)
    return _deliver(_conclude(result, op, link.size), out)


def gather(
    link: Link, algorithm: Algorithm, x: Array, dim: int, root: int | None, out: Array
) -> Task[Array]:
    """Concatenate the ranks' arrays on `root`, or on every rank if there is none."""
    calls = yield from link.agree()
    if root is not None and root != link.rank:
        yield from link.exchange({root: x}, {})
        return None
    xp, sizes = namespace(x), [call.shape[dim] for call in calls if call.shape]
    result = _room(xp, (*x.shape[:dim], sum(sizes), *x.shape[dim + 1 :]), x.dtype, out)
    places = cut(result, dim, sizes)
    pieces = [p if p.flags.c_contiguous else xp.empty(p.shape, p.dtype) for p in places]
    pieces[link.rank][...] = x
    if root is None:
        yield from algorithm.all_gather(link, pieces)
    else:
        yield from link.exchange({}, {peer: pieces[peer] for peer in link.others})
    for piece, place in zip(pieces, places):
        _deliver(piece, place)
    return _deliver(result, out)


def scatter(link: Link, pieces: Sequence[Array], root: int, out: Array) -> Task[Array]:
    """Give rank r the root's `pieces[r]`. A broadcast is a scatter of equal pieces."""
    calls = yield from link.agree()
    dtype, shapes, on_device = calls[root].own
    result = _room(link.endpoint.device.xp if on_device else np, shapes[link.rank], dtype, out)
    if link.rank == root:
        yield from link.exchange({peer: pieces[peer] for peer in link.others}, {})
        result[...] = pieces[root]
    else:
        yield from link.exchange({}, {root: result})
    return _deliver(result, out)


def all_to_all(link: Link, pieces: Sequence[Array]) -> Task[list[Array]]:
    calls = yield from link.agree()
    mine = pieces[link.rank]
    received = [namespace(mine).empty(call.own[link.rank], mine.dtype) for call in calls]
    received[link.rank][...] = mine
    yield from direct.all_to_all(link, pieces, received)
    return received


def concatenate(pieces: Sequence[Array], dim: int, out: Array) -> Array:
    xp = namespace(pieces[0])
    result = xp.concatenate(pieces, dim, dtype=pieces[0].dtype)
    _room(xp, result.shape, result.dtype, out)
    return _deliver(result, out)


def send(link: Link, x: Array, dst: int, note: Any) -> Task[None]:
    """The payload leaves at once, but the call ends only when `dst` has asked for it.

    So a program that relies on buffering, and would hang on GPUs, fails on every backend.
    """
    transport, peer, (context, number) = link.endpoint.transport, link.members[dst], link.tag
    header = transport.send(peer, link.tag, pickle.dumps((encode(link.call), note)))
    asked = transport.recv(peer, (context, number + 1))
    if link.call.on_device and link.endpoint.device.has_collectives:
        yield [header, asked]  # there, a send that nobody has asked for would block the rest
    yield from link.exchange({dst: x}, {})
    del x
    yield [header, asked]


def recv(link: Link, src: int, out: Array) -> Task[tuple[Array, Any]]:
    """Return the array and the note that came with it."""
    transport, peer, (context, number) = link.endpoint.transport, link.members[src], link.tag
    header = transport.recv(peer, link.tag)
    yield [transport.send(peer, (context, number + 1), b""), header]
    encoded, note = pickle.loads(header.take())
    call = decode(encoded)
    assert call.shape is not None and call.dtype is not None
    result = _room(link.endpoint.device.xp if call.on_device else np, call.shape, call.dtype, out)
    yield from link.exchange({}, {src: result})
    return _deliver(result, out), note
