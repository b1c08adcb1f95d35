"""The calls that ranks make to one another.

Calls return their result and leave the input alone, unless given `out=`. A call whose name starts
with "i" returns a `Handle` at once, as in MPI.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ref3d.arrays import Array, is_half, namespace
from ref3d.comm import operations
from ref3d.comm.algorithms import DIRECT, Algorithm
from ref3d.comm.calls import Call, call_site
from ref3d.comm.direct import REDUCTIONS
from ref3d.comm.endpoint import CommStats, Endpoint, Handle
from ref3d.comm.link import Link
from ref3d.comm.transport import T, Task
from ref3d.errors import UsageError, UsageTypeError, check_choice, whole_number
from ref3d.sharding.placements import even_sizes, positive_dim


class Communicator:
    """One rank's view of a group of ranks. `launch` makes the first; `split` makes others."""

    def __init__(
        self,
        endpoint: Endpoint,
        members: Sequence[int],
        name: str = "world",
        context: int = 0,
        algorithm: Algorithm = DIRECT,
    ) -> None:
        self._algorithm = algorithm
        self.endpoint, self.members, self.name = endpoint, tuple(members), name
        self._context = context  # keeps this group's messages apart from other groups'
        self._made: Counter[Any] = Counter()  # calls so far: collectives, and each way per peer
        self.rank = self.members.index(endpoint.transport.rank)
        self.size = len(self.members)
        self.xp = endpoint.device.xp

    def __repr__(self) -> str:
        return f"Communicator({self.name}, rank={self.rank}, size={self.size})"

    def __reduce__(self) -> Any:
        raise UsageTypeError(
            "a communicator, and any mesh, tensor or layer on it, belongs to its rank; "
            "pass on plain arrays, such as tensor.to_dense() or tensor.local"
        )

    def stats(self) -> CommStats:
        """What this rank has communicated so far, in all groups. Subtract two for an interval."""
        return self.endpoint.stats + CommStats()

    def using(self, algorithm: str, *, node_size: int | None = None) -> "Communicator":
        """This group, with its reductions and all-gathers done by another algorithm.

        The choices are "direct", "ring", "tree" and "hierarchical", which needs the number of
        ranks in a node. Meshes and groups that are made from the result inherit the choice.
        """
        return self.with_algorithm(Algorithm(algorithm, node_size))

    # Collectives

    def all_reduce(self, x: Array, op: str = "sum", *, out: Array = None) -> Array:
        """The elementwise "sum", "avg", "max" or "min" of all ranks' arrays, on every rank."""
        return self.iall_reduce(x, op, out=out).wait()

    def iall_reduce(self, x: Array, op: str = "sum", *, out: Array = None) -> Handle[Array]:
        x = _reducible(x, op)
        call = self._call("all_reduce", x, op=op)
        return self._by_algorithm(call, operations.all_reduce, _averageable(x, op), op, out)

    def reduce_scatter(
        self,
        x: Array,
        dim: int = 0,
        op: str = "sum",
        *,
        sizes: Sequence[int] | None = None,
        out: Array = None,
    ) -> Array:
        """This rank's piece of the reduction, cut along `dim` evenly or into `sizes`."""
        return self.ireduce_scatter(x, dim, op, sizes=sizes, out=out).wait()

    def ireduce_scatter(
        self,
        x: Array,
        dim: int = 0,
        op: str = "sum",
        *,
        sizes: Sequence[int] | None = None,
        out: Array = None,
    ) -> Handle[Array]:
        x = _reducible(x, op)
        dim = positive_dim(dim, x.ndim)
        sizes = self._sizes(x.shape[dim], sizes)
        call = self._call("reduce_scatter", x, dim=dim, op=op, sizes=sizes)
        x = _averageable(x, op)
        return self._by_algorithm(call, operations.reduce_scatter, x, dim, sizes, op, out)

    def all_gather(self, x: Array, dim: int = 0, *, out: Array = None) -> Array:
        """All ranks' arrays, concatenated along `dim`, in whose length they may differ."""
        return self.iall_gather(x, dim, out=out).wait()

    def iall_gather(self, x: Array, dim: int = 0, *, out: Array = None) -> Handle[Array]:
        x, dim = _joinable(x, dim)
        call = self._call("all_gather", x, dim, dim=dim)
        return self._by_algorithm(call, operations.gather, x, dim, None, out)

    def gather(self, x: Array, root: int = 0, *, dim: int = 0, out: Array = None) -> Array:
        """As `all_gather`, on `root` alone. The other ranks get None."""
        (x, dim), root = _joinable(x, dim), self._peer("root", root)
        call = self._call("gather", x, dim, root=root, dim=dim)
        return self._collective(call, operations.gather, DIRECT, x, dim, root, out).wait()

    def broadcast(self, x: Array, root: int = 0, *, out: Array = None) -> Array:
        """The root's array, on every rank. The other ranks' `x` is ignored, and may be None."""
        return self.ibroadcast(x, root, out=out).wait()

    def ibroadcast(self, x: Array, root: int = 0, *, out: Array = None) -> Handle[Array]:
        root = self._peer("root", root)
        pieces = [_array(x)] * self.size if self.rank == root else []
        return self._scatter(self._call("broadcast", root=root), pieces, root, out)

    def scatter(self, x: Array, root: int = 0, *, dim: int = 0, out: Array = None) -> Array:
        """This rank's piece of the root's `x`: a list of arrays, or one to cut along `dim`."""
        root = self._peer("root", root)
        pieces = self._pieces(x, dim) if self.rank == root else []
        return self._scatter(self._call("scatter", root=root), pieces, root, out).wait()

    def all_to_all(
        self, x: Array, split_dim: int = 0, concat_dim: int = 0, *, out: Array = None
    ) -> Array:
        """Send piece r to rank r, and get one piece from each rank.

        A list of arrays gives a list. One array is cut along `split_dim`, and the pieces that
        arrive are joined along `concat_dim`.
        """
        pieces = self._pieces(x, split_dim)
        own = tuple(piece.shape for piece in pieces)
        if isinstance(x, list | tuple):
            if out is not None or split_dim or concat_dim:
                raise UsageError("all_to_all of a list takes no dims and no out; pass one array")
            call = self._call("all_to_all", pieces[0])._replace(shape=None, own=own)
            return self._collective(call, operations.all_to_all, pieces).wait()
        split, concat = positive_dim(split_dim, x.ndim), positive_dim(concat_dim, x.ndim)
        call = self._call("all_to_all", x, concat, split_dim=split, concat_dim=concat)
        received = self._collective(call._replace(own=own), operations.all_to_all, pieces).wait()
        return operations.concatenate(received, concat, out)

    def barrier(self) -> None:
        """Wait until every rank of the group has come this far."""
        self._collective(self._call("barrier")._replace(on_device=False), Link.agree).wait()

    # Between two ranks

    def send(self, x: Array, dst: int) -> None:
        """Send to `dst`. This blocks until `dst` calls `recv`, so a ring needs `sendrecv`."""
        self.isend(x, dst).wait()

    def isend(self, x: Array, dst: int) -> Handle[None]:
        return self.isend_with_note(x, dst, None)

    def recv(self, src: int, *, out: Array = None) -> Array:
        """The next array that `src` sends to this rank."""
        return self.irecv(src, out=out).wait()

    def irecv(self, src: int, *, out: Array = None) -> Handle[Array]:
        return self.irecv_with_note(src, out, lambda array, note: array)

    def sendrecv(self, x: Array, dst: int, src: int, *, out: Array = None) -> Array:
        """Send to `dst` while receiving from `src`."""
        x, _ = _array(x), self._peer("src", src)
        sending = self.isend(x if out is None else x.copy(), dst)  # `out` may overlap `x`
        received = self.recv(src, out=out)
        sending.wait()
        return received

    # Sub-groups

    def split(self, color: int | None, key: int = 0) -> "Communicator | None":
        """Group the ranks that give one `color`, ordered by `key`. With None, join no group."""
        color = None if color is None else whole_number("color", color)
        everyone = self.share("split", (color, whole_number("key", key)))
        if color is None:
            return None
        keyed = sorted((key, rank) for rank, (same, key) in enumerate(everyone) if same == color)
        ranks = [rank for _, rank in keyed]
        name = f"group {[self.members[rank] for rank in ranks]}"
        return self.subgroup(ranks, name, self._made["collective"])

    # The rest serves ref3d's own layers above this one.

    @property
    def collectives_made(self) -> int:
        return self._made["collective"]

    def with_algorithm(self, algorithm: Algorithm) -> "Communicator":
        twin = object.__new__(Communicator)
        vars(twin).update(vars(self), _algorithm=algorithm)
        return twin

    def subgroup(self, ranks: Sequence[int], name: str, salt: Any) -> "Communicator":
        """A group of some of these ranks. They all derive one context, with no message."""
        seed = repr((self._context, tuple(ranks), name, salt)).encode()
        context = int.from_bytes(hashlib.blake2b(seed, digest_size=8).digest()) >> 1
        members = [self.members[rank] for rank in ranks]
        return Communicator(self.endpoint, members, name, context, self._algorithm)

    def share(self, name: str, own: Any, /, **agreed: Any) -> list[Any]:
        """Every rank's small, hashable `own`, in the headers alone."""
        call = self._call(name)._replace(on_device=False, own=own, options=tuple(agreed.items()))
        return [each.own for each in self._collective(call, Link.agree).wait()]

    def isend_with_note(self, x: Array, dst: int, note: Any) -> Handle[None]:
        x, dst = _array(x), self._peer("dst", dst)
        link = self._link(self._call("send", x, dst=dst), ("to", dst))
        task = link.traced(operations.send(link, x, dst, note), x, dst)
        return self.endpoint.start(link.call, task, x)

    def irecv_with_note(self, src: int, out: Array, unpack: Callable[[Array, Any], T]) -> Handle[T]:
        src = self._peer("src", src)
        link = self._link(self._call("recv", src=src), ("from", src))

        def task() -> Task[T]:
            return unpack(*(yield from operations.recv(link, src, out)))

        return self.endpoint.start(link.call, link.traced(task(), None, src), out)

    def _call(self, name: str, x: Array = None, free: int | None = None, /, **options: Any) -> Call:
        about = name, self.name, call_site(), tuple(options.items())
        if x is None:
            return Call(*about)
        return Call(*about, x.dtype, x.shape, free, on_device=not isinstance(x, np.ndarray))

    def _link(self, call: Call, series: Any) -> Link:
        """The n-th call of a series here meets the n-th there, whatever happens in between.

        Each n has three tags: a collective's, a send's, and that of the receiver's answer.
        """
        number = 3 * self._made[series] + (series != "collective")
        self._made[series] += 1
        if self.size > 1:
            self.endpoint.stats.calls[call.name, self.name] += 1
        return Link(self.endpoint, self.members, self.rank, (self._context, number), call)

    def _collective(self, call: Call, operation: Callable[..., Task[T]], *args: Any) -> Handle[T]:
        link = self._link(call, "collective")
        task = operation(link, *args)
        if self.endpoint.recorder:
            task = link.traced(task, _input_of(call, args))
        return self.endpoint.start(call, task, args)

    def _by_algorithm(self, call: Call, operation: Callable[..., Task[T]], *args: Any) -> Handle[T]:
        if self._algorithm is not DIRECT and self._algorithm != DIRECT:
            call = call._replace(options=(*call.options, ("algorithm", self._algorithm)))
        return self._collective(call, operation, self._algorithm, *args)

    def _scatter(self, call: Call, pieces: list[Array], root: int, out: Array) -> Handle[Array]:
        shapes = tuple(piece.shape for piece in pieces)
        own = (pieces[0].dtype, shapes, namespace(pieces[0]) is not np) if pieces else None
        return self._collective(call._replace(own=own), operations.scatter, pieces, root, out)

    def _peer(self, name: str, rank: int) -> int:
        if not 0 <= whole_number(name, rank) < self.size:
            raise UsageError(f"{name}={rank} is not a rank of this group; use 0 to {self.size - 1}")
        return int(rank)

    def _sizes(self, length: int, sizes: Sequence[int] | None) -> tuple[int, ...]:
        if sizes is None:
            return even_sizes(length, self.size)
        sizes = tuple(whole_number("a piece's size", size, 0) for size in sizes)
        if len(sizes) != self.size or sum(sizes) != length:
            raise UsageError(f"sizes must be {self.size} lengths that sum to {length}, not {sizes}")
        return sizes

    def _pieces(self, x: Array, dim: int) -> list[Array]:
        if not isinstance(x, list | tuple):
            x = _array(x)
            dim = positive_dim(dim, x.ndim)
            return operations.cut(x, dim, even_sizes(x.shape[dim], self.size))
        pieces = [_array(piece) for piece in x]
        if len(pieces) != self.size or len({(type(piece), piece.dtype) for piece in pieces}) > 1:
            raise UsageError(
                f"a list of pieces needs {self.size} arrays of one dtype, one per rank; "
                f"this has {[str(piece.dtype) for piece in pieces]}"
            )
        return pieces


def _input_of(call: Call, args: tuple[Any, ...]) -> Array:
    """The array that a trace shows as going in. It is an operation's first, if there is one."""
    if call.name == "broadcast":
        return next(iter(args[0]), None)
    return next((arg for arg in args[:2] if hasattr(arg, "nbytes")), None)


def _array(x: Array) -> Array:
    try:
        array = namespace(x).asarray(x)
    except ValueError as error:
        raise UsageError(f"ranks exchange arrays, and this is none: {error}") from None
    if array.dtype.hasobject:
        raise UsageTypeError(
            f"ranks exchange arrays of plain values, not {type(x).__name__} of Python objects; "
            "convert it with np.asarray(x, dtype)"
        )
    return array


def _joinable(x: Array, dim: int) -> tuple[Array, int]:
    """A scalar joins the others as a piece of length 1."""
    x = _array(x)
    return x if x.ndim else x.reshape(1), positive_dim(dim, x.ndim or 1)


def _reducible(x: Array, op: str) -> Array:
    if type(x) is np.ndarray and x.dtype.kind == "f" and op == "sum":  # nearly every call
        return x
    check_choice("op", op, REDUCTIONS)
    x = _array(x)
    if x.dtype.kind not in "biufc" and not is_half(x.dtype):
        raise UsageTypeError(f"cannot take the {op} of {x.dtype} values; reduce numbers instead")
    return x


def _averageable(x: Array, op: str) -> Array:
    """As in `np.mean`, whole numbers average to float64."""
    return x.astype(np.float64) if op == "avg" and x.dtype.kind in "biu" else x
