"""A bucket: some weights laid end to end, so that they are synchronised and updated as one.

ZeRO (Rajbhandari et al. 2020) is then a choice of which flat arrays a replica keeps whole, and of
which it keeps only its own 1/dp:

    stage   optimizer state   gradients   weights   on dp
    0       whole             whole       whole     all-reduce the gradients
    1       own part          whole       whole     reduce-scatter them; all-gather the new weights
    2       own part          own part    whole     the same, but scatter after each micro-batch
    3       own part          own part    own part  the same, but gather the weights for each use
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial

import numpy as np

from ref3d.arrays import Array, is_half, row_blocks, to_host, widen
from ref3d.comm.algorithms import IN_RANK_ORDER
from ref3d.comm.communicator import Communicator
from ref3d.comm.endpoint import Handle
from ref3d.errors import UsageError
from ref3d.nn.module import Parameter
from ref3d.sharding.geometry import Sharding
from ref3d.sharding.placements import Partial, Replicate, consecutive, even_sizes
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.tensor.autograd import Gradient, Leaf
from ref3d.tensor.redistribute import redistribute
from ref3d.training.optimizers import Optimizer


class _Slot(Leaf):
    """Takes the place of a weight's leaf, and sends its gradients to the bucket."""

    def __init__(self, weight: Parameter, bucket: "Bucket", span: slice) -> None:
        super().__init__(weight.sharding)
        self.bucket, self.span = bucket, span

    def receive(self, gradient: Gradient, mesh: Mesh) -> None:
        self.bucket.add(self, gradient)


class Bucket:
    """Its weights agree in dtype, in decay, in being sharded on tp, and in `holders`: the
    pipeline ranks that have a copy, of which there are several if they are tied.
    """

    def __init__(
        self, weights: Sequence[Parameter], holders: Communicator, zero: int, optimizer: Optimizer
    ) -> None:
        first, mesh = weights[0], weights[0].mesh
        self.members, self.mesh, self.zero, self.optimizer = weights, mesh, zero, optimizer
        self.dtype, self.decays = first.dtype, first.decays
        self.copied_on_tp = first.placements["tp"] == Replicate()
        self.partial_on_tp = False  # whether the copies' gradients are terms of a sum
        self.dp = mesh.group("dp")
        self.tp, self.holders = _steady(mesh.group("tp")), _steady(holders)
        if self.copied_on_tp and self.tp.size > 1:
            self.dp = _steady(self.dp)

        self.shapes = [weight.sharding.local_shape(mesh.position) for weight in weights]
        self.spans = consecutive(map(math.prod, self.shapes))
        self.size = self.spans[-1].stop
        parts = consecutive(even_sizes(self.size, self.dp.size))
        self.own = parts[self.dp.rank] if zero else slice(0, self.size)

        flat = mesh.xp.empty(self.size, self.dtype)
        self.weights: Array = flat
        for weight, span, view in zip(weights, self.spans, self._views(flat)):
            view[...] = weight.local
            del weight.local  # now, so that the model is never held twice
            weight.origin, weight.source = _Slot(weight, self, span), partial(self._fetch, weight)
        self._lend()
        for copies in (self.dp, self.holders, *[self.tp] * self.copied_on_tp):
            if differs_between(copies, flat):
                raise UsageError(
                    f"the ranks on {copies.name} start with different copies of a weight; "
                    "draw it with nn.Parameter.normal, or from one seed on all ranks"
                )
        self.own_weights = flat[self.own].copy() if zero == 3 else flat[self.own]
        self.master = widen(self.own_weights)  # the same array, unless the weights have 16 bits
        self.state = [mesh.xp.zeros_like(self.master) for _ in optimizer.state_names]
        whole: Array = None if zero >= 2 else mesh.xp.zeros(self.size, self.dtype)
        self.grad: Array = whole
        self.own_grad = mesh.xp.zeros_like(self.own_weights) if whole is None else whole[self.own]
        self._syncing: Handle[Array] | None = None
        self.release()

    def _views(self, flat: Array) -> list[Array]:
        return [flat[span].reshape(shape) for span, shape in zip(self.spans, self.shapes)]

    # Weights

    def gather(self) -> None:
        if self.weights is None:
            self.weights = self.dp.all_gather(self.own_weights)
            self._lend()

    def _lend(self) -> None:
        """The layers get read-only views: ZeRO or a master copy would undo a change."""
        self._lent = self._views(self.weights)
        for weight, view in zip(self.members, self._lent):
            if isinstance(view, np.ndarray):
                view.flags.writeable = False
            weight.local = view

    def is_intact(self) -> bool:
        """Whether the layers still hold what they were lent, and still send gradients here."""
        lent = self._lent or [None] * len(self.members)
        pairs = zip(self.members, lent)
        return all(vars(w).get("local") is v and isinstance(w.origin, _Slot) for w, v in pairs)

    def load(self, locals_: Mapping[Parameter, Array]) -> None:
        """Give some weights new values. The optimizer's state stays."""
        whole = self.dp.all_gather(self.master) if self.zero else self.master
        for weight, view in zip(self.members, self._views(whole)):
            if weight in locals_:
                view[...] = locals_[weight]
        self.master[...] = whole[self.own]
        self.publish()

    def release(self) -> None:
        if self.zero == 3 and self.weights is not None:
            self.weights, self._lent = None, []
            for weight in self.members:
                del weight.local

    def _fetch(self, weight: Parameter) -> Array:
        self.gather()
        return weight.local

    # Gradients

    def zero_grad(self) -> None:
        if self.zero >= 2:
            self.own_grad.fill(0)
        if self.grad is not None:
            self.grad.fill(0)

    def add(self, slot: _Slot, gradient: Gradient) -> None:
        """Add a gradient, as a term of the sum over replicas that `start_sync` will take."""
        if self.copied_on_tp and not self.partial_on_tp and not _whole_on_tp(gradient.sharding):
            self.settle()
            self.partial_on_tp = True
            if self.tp.rank:  # what has come so far was the same on each copy, so one keeps it
                self.zero_grad()
        local, pending = gradient.local, _pending(slot.sharding, self.partial_on_tp)
        if gradient.sharding is not pending:
            why = "a bucket collects terms, to sum them all at once"
            local = redistribute(*gradient, pending, self.mesh, why, "gradient")
        if self.grad is None:
            self.grad = self.mesh.xp.zeros(self.size, self.dtype)
        self.grad[slot.span] += local.reshape(local.size)

    def start_sync(self) -> None:
        """Start to sum the gradients so far over dp, while backward goes on."""
        self.settle()
        if self.zero >= 2:
            whole = self.mesh.xp.zeros(self.size, self.dtype) if self.grad is None else self.grad
            self._syncing, self.grad = self.dp.ireduce_scatter(whole), None
        elif self.dp.size > 1 and self.zero == 1:
            self._syncing = self.dp.ireduce_scatter(self.grad)
        elif self.dp.size > 1:
            self._syncing = self.dp.iall_reduce(self.grad, out=self.grad)

    def settle(self) -> None:
        if self._syncing:
            summed, self._syncing = self._syncing.wait(), None
            if self.zero >= 2:
                self.own_grad += summed
            elif self.zero == 1:
                self.own_grad[...] = summed

    def finish_sync(self) -> None:
        """Make `own_grad` the dense model's gradient: sum it over every other copy as well."""
        self.settle()
        for copies in (self.tp, self.holders) if self.partial_on_tp else (self.holders,):
            if copies.size > 1:
                copies.all_reduce(self.own_grad, out=self.own_grad)

    def squared_norm(self) -> Array:
        """This rank's term of the gradient's squared norm. Of several copies, the first counts."""
        copy = self.holders.rank + self.tp.rank * self.copied_on_tp + self.dp.rank * (not self.zero)
        blocks = [] if copy else row_blocks(self.own_grad)
        terms = ((g := widen(self.own_grad[block])) @ g for block in blocks)
        return sum((term.astype(np.float64) for term in terms), 0.0)

    # The update

    def update(self, grad_scale: float, lr: float, count: int) -> None:
        decay = self.optimizer.weight_decay * self.decays
        for block in row_blocks(self.master):
            g, state = widen(self.own_grad[block]) * grad_scale, [s[block] for s in self.state]
            self.optimizer._update(self.master[block], g, state, lr, decay, count)
        self.publish()

    def publish(self) -> None:
        """From the master weights to those that the layers use."""
        if is_half(self.dtype):
            self.own_weights[...] = self.master
        if self.zero in (1, 2):
            self.dp.all_gather(self.own_weights, out=self.weights)
        self.release()

    # Inspection

    def tensors(self, own: Array) -> list[ParallelTensor]:
        """An array that is laid out like `own_grad`, as a copy for each weight."""
        whole = self.dp.all_gather(own) if self.zero else own.copy()
        pairs = zip(self.members, self._views(whole))
        return [ParallelTensor.wrap(view, self.mesh, weight.sharding) for weight, view in pairs]

    def bytes_held(self) -> tuple[int, int, int]:
        """Of weights, of gradients, and of optimizer state with any master weights."""
        weights = self.own_weights if self.zero == 3 else self.weights
        gradients = self.own_grad if self.zero >= 2 else self.grad
        state = self.state + [self.master] * is_half(self.dtype)
        return weights.nbytes, gradients.nbytes, sum(array.nbytes for array in state)


@lru_cache(maxsize=1024)
def _whole_on_tp(gradient: Sharding) -> bool:
    return gradient.by_axis()["tp"] == Replicate()


@lru_cache(maxsize=1024)
def _pending(weight: Sharding, on_tp: bool) -> Sharding:
    return weight.updated(dict.fromkeys(("dp", "tp") if on_tp else ("dp",), Partial()))


def _steady(group: Communicator) -> Communicator:
    """For a sum that another group takes too, for its own copy, and that must give the same bits.

    An algorithm that follows the hardware may add in another order in each group. Two terms have
    only one order.
    """
    return group.with_algorithm(IN_RANK_ORDER) if group.size > 2 else group


def differs_between(ranks: Communicator, *arrays: Array) -> bool:
    """Whether the ranks hold different values, going by a checksum."""
    if ranks.size == 1:
        return False
    sums = tuple(zlib.crc32(to_host(array).ravel().view(np.uint8).data) for array in arrays)
    return len(set(ranks.share("checksum", sums))) > 1
