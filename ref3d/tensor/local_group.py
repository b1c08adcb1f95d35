"""Collectives with gradients, for code inside a `local_map`.

There, all ranks' programs together are one function, and a collective is a linear step of it. Its
backward is its transpose, which is the same messages sent the other way:

    forward            backward
    all_reduce         all_reduce
    all_gather         reduce_scatter
    reduce_scatter     all_gather
    all_to_all         all_to_all, back to where each piece came from
    sendrecv           sendrecv, with dst and src swapped
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ref3d.arrays import Array, Shape, is_float
from ref3d.comm import arguments
from ref3d.comm.communicator import Communicator
from ref3d.errors import UsageError
from ref3d.sharding.geometry import Sharding
from ref3d.sharding.placements import consecutive
from ref3d.tensor.autograd import Edge, Node, recording
from ref3d.tensor.mesh import Mesh
from ref3d.tensor.tensor import ParallelTensor

Transpose: TypeAlias = Callable[[Array], Array]  # from a result's gradient to the operand's


@dataclass
class Region:
    """One call of a `local_map`, on one rank."""

    mesh: Mesh  # of this rank alone; the tensors inside are on it
    needs_grad: bool  # whether any input does, which is the same on all ranks
    # Backward must visit these nodes even if this rank has made no use of their results, since
    # other ranks will wait for its messages. Each has its gradient's dtype.
    must_run: dict[Node, np.dtype] = field(default_factory=dict)
    transfers: list["Transfer"] = field(default_factory=list)  # those not yet waited for

    def tensor(self, local: Array, origin: Node | None = None) -> ParallelTensor:
        return ParallelTensor.wrap(local, self.mesh, whole(local.shape), origin)

    def adopt(self, x: Any) -> ParallelTensor:
        """A plain array or a number is a constant."""
        if not isinstance(x, ParallelTensor):
            return ParallelTensor.from_dense(x, self.mesh)
        if x.sharding.axes:
            raise UsageError(
                f"code inside a local_map works on local parts, but got a tensor on {x.mesh}; "
                "pass it to the function as one of its inputs"
            )
        return x


def whole(shape: Shape) -> Sharding:
    return Sharding(shape, (), ())


def _node_from(x: ParallelTensor, shape: Shape, transpose: Transpose) -> Node:
    """If `x` needs no gradient, `transpose` runs all the same, for the other ranks' sake."""
    source = x.origin or Node(x.sharding, [], is_weight=False)
    of_x = x.shape
    dtype = x.dtype
    edge = Edge(source, x.sharding, lambda g, _: transpose(g).reshape(of_x).astype(dtype), {})
    return Node(whole(shape), [edge], is_weight=False)


class LocalGroup:
    """What `mesh.group(axis)` is inside a `local_map`. Its calls are a `Communicator`'s."""

    def __init__(self, comm: Communicator, region: Region) -> None:
        self.rank = comm.rank
        self.size = comm.size
        self._comm = comm
        self._region = region

    def __repr__(self) -> str:
        return f"<group {self._comm.name} in a local_map, rank {self.rank} of {self.size}>"

    def all_reduce(self, x: Any, op: str = "sum") -> ParallelTensor:
        x = self._region.adopt(x)
        out = self._comm.all_reduce(x.local, op)
        if op in ("sum", "avg"):
            return self._result(x, out, lambda _: partial(self._comm.all_reduce, op=op))
        wins = x.local == out

        def of_extreme(g: Array) -> Array:
            """Ranks that tie for the maximum, or the minimum, share its gradient equally."""
            xp = self._comm.xp
            total, ties = self._comm.all_reduce(xp.stack([g, wins.astype(g.dtype)]))
            return xp.where(wins, total / ties, 0)

        return self._result(x, out, lambda _: of_extreme)

    def all_gather(self, x: Any, dim: int = 0) -> ParallelTensor:
        x = self._region.adopt(x)
        out = self._comm.all_gather(x.local, dim)

        def transpose_for(shapes: list[Shape]) -> Transpose:
            sizes = [shape[dim] if shape else 1 for shape in shapes]
            return lambda g: self._comm.reduce_scatter(g, dim, sizes=sizes)

        return self._result(x, out, transpose_for)

    def reduce_scatter(
        self, x: Any, dim: int = 0, op: str = "sum", *, sizes: Sequence[int] | None = None
    ) -> ParallelTensor:
        x = self._region.adopt(x)
        if x.requires_grad and op not in ("sum", "avg"):
            raise UsageError(f"reduce_scatter with op={op!r} has no gradient; pass x.detach()")
        out = self._comm.reduce_scatter(x.local, dim, op, sizes=sizes)
        share = 1 / self.size if op == "avg" else 1
        return self._result(x, out, lambda _: lambda g: self._comm.all_gather(g, dim) * share)

    def all_to_all(self, x: Any, split_dim: int = 0, concat_dim: int = 0) -> Any:
        """A list of pieces gives a list. One tensor is cut, and what arrives is joined."""
        if not isinstance(x, list | tuple):
            pieces = np.array_split(self._region.adopt(x), self.size, split_dim)
            return np.concatenate(self.all_to_all(pieces), concat_dim)
        if split_dim or concat_dim:
            raise UsageError("all_to_all of a list takes no dims; pass one tensor")
        sent = list(map(self._region.adopt, x))
        arrived = self._comm.all_to_all([piece.local for piece in sent])
        if not self._records():
            return list(map(self._region.tensor, arrived))

        # A node has one result, so for the tape the pieces are laid end to end.
        xp = self._comm.xp
        spans = consecutive(piece.size for piece in arrived)

        def transpose(g: Array) -> Array:
            return xp.concatenate(self._comm.all_to_all([g[span] for span in spans]))

        joined = self._result(
            np.concatenate(sent, axis=None),
            xp.concatenate([piece.ravel() for piece in arrived]),
            lambda _: transpose,
        )
        return [joined[span].reshape(piece.shape) for span, piece in zip(spans, arrived)]

    def sendrecv(self, x: Any, dst: int, src: int) -> ParallelTensor:
        """Send to `dst` while receiving from `src`."""
        return self.isendrecv(x, dst, src).wait()

    def isendrecv(self, x: Any, dst: int, src: int) -> "Transfer":
        """The same, but it returns at once, so that the rank can compute while the data travels."""
        return Transfer(self._comm, self._region, self._region.adopt(x), dst, src)

    def _records(self) -> bool:
        return self._region.needs_grad and recording.get()

    def _result(
        self, x: Any, out: Array, transpose_for: Callable[[list[Shape]], Transpose]
    ) -> ParallelTensor:
        """`out` depends on every rank's `x`, so it needs a gradient if any of them does."""
        if not self._records() or not is_float(x.dtype):
            return self._region.tensor(out)
        needs_grad, shapes = zip(*self._comm.share("requires_grad", (x.requires_grad, x.shape)))
        if not any(needs_grad):
            return self._region.tensor(out)
        node = _node_from(x, out.shape, transpose_for(list(shapes)))
        self._region.must_run[node] = out.dtype
        return self._region.tensor(out, node)


class Transfer:
    """A `sendrecv` under way. Each array travels with a note of whether it needs a gradient."""

    def __init__(
        self, comm: Communicator, region: Region, x: ParallelTensor, dst: int, src: int
    ) -> None:
        src = arguments.peer("src", src, comm.size)  # now, so that a bad one starts no send
        self._region = region
        self._result: ParallelTensor | None = None
        self._sent_needs_grad = x.requires_grad and recording.get()
        self._sending = comm.isend_with_note(x.local, dst, self._sent_needs_grad)
        self._receiving = comm.irecv_with_note(src, None, lambda array, note: (array, note))
        comm.endpoint.start_group()
        self._back = _WayBack(comm, dst, src, x.shape, receives=self._sent_needs_grad)
        # The node is made now, so that backward has the ranks' messages in one order.
        self._node = _node_from(x, (), self._back.transpose)
        region.transfers.append(self)

    def wait(self) -> ParallelTensor:
        """What `src` has sent."""
        if self._result is None:
            array, needs_grad = self._receiving.wait()
            self._sending.wait()
            self._region.transfers.remove(self)
            self._back.sends = needs_grad
            self._node.sharding = whole(array.shape)
            if needs_grad or self._sent_needs_grad:
                self._region.must_run[self._node] = array.dtype
            self._result = self._region.tensor(array, self._node if needs_grad else None)
        return self._result


@dataclass
class _WayBack:
    """The backward of a `sendrecv`. Either half is left out if its array needs no gradient."""

    comm: Communicator
    dst: int
    src: int
    shape: Shape  # of what was sent
    receives: bool
    sends: bool = False

    def transpose(self, g: Array) -> Array:
        sending = self.comm.isend(g, self.src) if self.sends else None
        grad = self.comm.recv(self.dst) if self.receives else self.comm.xp.zeros(self.shape)
        if sending:
            sending.wait()
        return grad
