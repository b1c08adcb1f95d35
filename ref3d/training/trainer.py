"""The training step. Read `Trainer._step` first: every feature composes around those lines."""

import math
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from ref3d.arrays import Array, is_half, to_host, widen
from ref3d.comm.communicator import Communicator
from ref3d.comm.endpoint import CommStats
from ref3d.errors import UsageError, UsageTypeError, check_choice, check_number
from ref3d.nn.loss import IGNORE_INDEX
from ref3d.nn.module import evaluating
from ref3d.pipeline.activations import Activations
from ref3d.pipeline.executor import execute
from ref3d.pipeline.stage import Microbatch, Stage
from ref3d.sharding.placements import Partial
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.tensor.autograd import recording, selective, setting
from ref3d.tensor.random import Key, check_key
from ref3d.trace.recorder import scope
from ref3d.training import saving
from ref3d.training.batches import Loss, as_batch, attach_losses, cut_inputs
from ref3d.training.buckets import Buckets
from ref3d.training.checkpoint import Checkpoint
from ref3d.training.layout import Layout
from ref3d.training.model import Layers, Memory, Model
from ref3d.training.optimizers import AdamW, Optimizer
from ref3d.training.precision import LossScale
from ref3d.training.zero import differs_between


@dataclass(frozen=True)
class StepResult:
    step: int  # from 1
    loss: float
    grad_norm: float  # before clipping; if it is not finite, the weights were left alone
    lr: float
    seconds: float


@dataclass(frozen=True)
class Stats:
    """One rank's figures, over all its training steps so far."""

    seconds: float
    comm: CommStats
    memory: Memory
    peak_microbatches: int  # held for backward at once, each chunk's counted

    @property
    def compute_seconds(self) -> float:
        return self.seconds - self.comm.communication_seconds - self.comm.waiting_seconds


class Trainer:
    """Trains the layers that `make_layers(mesh)` returns, as a list or a dict by name.

    Every rank makes a trainer, and passes the same whole batch to each call. A layer is a module
    or a function, from one tensor to another. `loss(outputs, targets)` returns the *mean* over
    those targets that are not `ignore_index`. `clip` limits the gradient's global norm. `seed`
    is for dropout. A `loss_scale` is needed only by float16 weights, which get one by default.
    """

    def __init__(
        self,
        comm: Communicator,
        make_layers: Callable[[Mesh], Layers],
        loss: Loss,
        *,
        layout: Layout | None = None,
        optimizer: Optimizer | None = None,
        clip: float | None = None,
        seed: Key = 0,
        ignore_index: int | None = IGNORE_INDEX,
        loss_scale: LossScale | None = None,
    ) -> None:
        if not isinstance(comm, Communicator) or not callable(make_layers) or not callable(loss):
            raise UsageTypeError(
                "Trainer takes the rank's comm, a function from a mesh to layers, and a loss "
                "function: Trainer(comm, lambda mesh: [...], nn.cross_entropy, layout=Layout(dp=2))"
            )
        _check_kind("layout", layout, Layout, "Layout(dp=2)")
        _check_kind("optimizer", optimizer, Optimizer, "AdamW(lr=1e-3)")
        _check_kind("loss_scale", loss_scale, LossScale, "LossScale(1024)")
        if clip is not None:
            check_number("clip", clip, 1e-30)
        self.layout, self.optimizer = layout or Layout(), optimizer or AdamW()
        self.mesh = self.layout.make_mesh(comm)
        self.steps_taken, self._has_stepped = 0, False
        self._loss, self._clip, self._ignore_index = loss, clip, ignore_index
        self._seed, self._updates = check_key(seed), 0
        self._seconds, self._comm_stats = 0.0, CommStats()

        model = self._model = Model(make_layers, self.mesh, self.layout)
        self.layers = model.layers
        if comm.endpoint.on_one_machine and comm.xp is np:
            model.check_fits(self.optimizer)
        needs_scale = any(weight.dtype == np.float16 for weight in model.weights.values())
        self.loss_scale = loss_scale or (LossScale() if needs_scale else None)
        self._grad_scale = 1.0  # what the stored gradients are multiplied by
        self._activations = Activations(self.mesh.recorder)
        with self._phase("build the model", "Each rank makes its own shards of its own layers"):
            self._buckets = Buckets(model, self.mesh, self.optimizer)
        self._frozen = [w for w in model.local_sizes(self.mesh.position) if not w.requires_grad]
        if recorder := self.mesh.recorder:
            held = self.stats().memory
            recorder.memory(
                tensors=0, weights=held.weights, gradients=held.gradients, optimizer=held.optimizer
            )
        self._stages = {
            index: Stage(
                self.mesh, layers, layers is model.stages[-1], self._buckets, self._activations
            )
            for index, layers in enumerate(model.stages)
            if model.schedule.owners[index] == self.mesh.coords["pp"]
        }

    def step(self, inputs: Any, targets: Any) -> StepResult:
        """Take one optimizer step on this global batch."""
        self._check_step(inputs, targets)
        step, began, comm_before = self.steps_taken + 1, perf_counter(), self.mesh.comm.stats()
        with (
            self._phase(f"step {step}", "The ranks take one optimizer step", "step"),
            np.errstate(**_EXPECT_OVERFLOW if self.loss_scale else {}),
        ):
            loss, norm, lr = self._step(step, inputs, targets)
        self.steps_taken, self._has_stepped = step, True
        seconds = perf_counter() - began
        self._seconds += seconds
        self._comm_stats += self.mesh.comm.stats() - comm_before
        return StepResult(step, loss, norm, lr, seconds)

    def _step(self, step: int, inputs: Any, targets: Any) -> tuple[float, float, float]:
        scale = self._grad_scale = self.loss_scale.value if self.loss_scale else 1.0
        microbatches, lr = self._cut(inputs, targets, step, scale), self._learning_rate(step)

        # Forward and backward. Each bucket starts to sum over dp once it is complete.
        self._buckets.zero_grad(len(microbatches))
        losses = self._run(microbatches, training=True)

        with self._phase("sum gradients", "Every copy of a weight gets the same, whole gradient"):
            for bucket in self._buckets:
                bucket.finish_sync()

        with self._phase("loss and norm", "All ranks learn the norm, and so clip or skip alike"):
            own_norm = sum(bucket.squared_norm() for bucket in self._buckets)
            loss, squared_norm = self._total(_own_loss(microbatches, losses), own_norm)
            loss, norm = loss / scale, math.sqrt(squared_norm) / scale

        with self._phase("update", "Each rank updates the weights that it answers for"):
            if math.isfinite(norm):
                shrink = self._clip / norm if self._clip and norm > self._clip else 1.0
                self._update(shrink / scale, lr)
            if self.loss_scale:
                self.loss_scale = self.loss_scale._after(overflowed=not math.isfinite(norm))
        return loss, norm, lr

    def evaluate(self, inputs: Any, targets: Any) -> float:
        """The loss on this global batch, with dropout off."""
        with self._phase("evaluate", "The ranks find the loss, by forward passes alone"):
            microbatches = self._cut(inputs, targets, self.steps_taken, scale=1.0)
            return self._total(_own_loss(microbatches, self._run(microbatches, training=False)))[0]

    def predict(self, inputs: Any) -> np.ndarray:
        """The last layer's outputs for this global batch, whole on every rank, with dropout off."""
        with self._phase("predict", "The ranks find the outputs, by forward passes alone"):
            microbatches = cut_inputs(inputs, self.mesh, self.layout, self._seed)
            outputs = [y.to_dense() for y in self._run(microbatches, training=False)]
            whole = np.concatenate(outputs) if outputs else None
            return self.mesh.group("pp").broadcast(whole, self._model.schedule.owners[-1])

    def dense_weights(self) -> dict[str, np.ndarray]:
        """Every weight by name, whole on every rank. This gathers the model: keep it small."""
        pp, dense = self.mesh.group("pp"), {}
        for name, weight in self._model.weights.items():
            root = self._model.holders(weight)[0]
            dense[name] = pp.broadcast(weight.to_dense() if pp.rank == root else None, root)
        return dense

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Give some weights new values, as whole arrays by name. The optimizer's state stays."""
        locals_ = {}
        for name, array in weights.items():
            check_choice("weight", name, self._model.weights)
            if np.shape(array) != (weight := self._model.weights[name]).shape:
                raise UsageError(f"weight {name} has shape {weight.shape}, not {np.shape(array)}")
            locals_[weight] = self.mesh.to_device(to_host(array)[weight.slices])
        for bucket in self._buckets:
            bucket.load(locals_)
        for weight in filter(locals_.__contains__, self._frozen):
            weight.local = locals_[weight].astype(weight.dtype)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the weights, the optimizer's state and the step to a new folder, all or nothing."""
        saving.save(self, Path(folder).resolve(), {})

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Go on from what `save` wrote, under whatever layout."""
        saving.load(self, Checkpoint(folder))

    def state(self, *kinds: str) -> dict[str, dict[str, ParallelTensor]]:
        """Copies of this rank's "weight", last "gradient" and optimizer state, each by name.

        16-bit weights have a "master" too. Name some kinds to copy only those.
        """
        names, known = self._model.names, ("weight", "gradient", "master")
        for kind in kinds:
            check_choice("kind of state", kind, known + self.optimizer.state_names)
        state: dict[str, Any] = {kind: {} for kind in kinds or ("gradient", "weight")}
        if "weight" in state:
            state["weight"] = {names[weight]: weight.detach() * 1 for weight in self._frozen}
        for bucket in self._buckets:
            flats = {"gradient": bucket.own_grad, "weight": bucket.own_weights}
            flats |= zip(self.optimizer.state_names, bucket.state)
            if is_half(bucket.dtype):
                flats["master"] = bucket.master
            for kind in filter(flats.__contains__, kinds or flats):
                flat = widen(flats[kind]) / self._grad_scale if kind == "gradient" else flats[kind]
                tensors = zip(map(names.__getitem__, bucket.members), bucket.tensors(flat))
                state.setdefault(kind, {}).update(tensors)
        return state

    def stats(self) -> Stats:
        """This rank's time, traffic and memory, counted from what really ran."""
        held = [(sum(weight.local.nbytes for weight in self._frozen), 0, 0)]
        weights, gradients, state = map(sum, zip(*held, *(b.bytes_held() for b in self._buckets)))
        memory = Memory(weights, gradients, state, self._activations.peak_bytes)
        return Stats(self._seconds, self._comm_stats, memory, self._activations.peak_microbatches)

    def _check_step(self, inputs: Any, targets: Any) -> None:
        intact = all(bucket.is_intact() for bucket in self._buckets)
        if not intact or any(weight.requires_grad for weight in self._frozen):
            raise UsageError(
                "a weight's local or requires_grad was changed after its Trainer was made; "
                "set values with trainer.load_weights, and freeze weights in make_layers"
            )
        if self.layout is not self._model.layout or self.optimizer is not self._buckets.optimizer:
            raise UsageError(
                "a Trainer keeps the layout and the optimizer that it was made with; "
                "to vary the learning rate, give lr as a function of the step"
            )
        batch = map(as_batch, (inputs, targets))
        if not self._has_stepped and differs_between(self.mesh.comm, *batch):
            raise UsageError(
                "the ranks passed different batches; give every rank the same, whole batch, "
                "and the trainer will share it out"
            )

    def _update(self, grad_scale: float, lr: float) -> None:
        self._updates += 1
        for bucket in self._buckets:
            bucket.update(grad_scale, lr, self._updates)

    def _phase(self, name: str, about: str, kind: str = "phase") -> AbstractContextManager[Any]:
        """A fold in the trace, if there is one."""
        return scope(self.mesh.recorder, kind, name, about=about)

    def _cut(self, inputs: Any, targets: Any, step: int, scale: float) -> list[Microbatch]:
        with self._phase("cut the batch", "Each replica takes its rows of each micro-batch"):
            microbatches = cut_inputs(inputs, self.mesh, self.layout, (self._seed, step))
            return list(attach_losses(microbatches, targets, self._loss, self._ignore_index, scale))

    def _run(self, microbatches: list[Microbatch], training: bool) -> list[ParallelTensor]:
        with (
            setting(recording, training),
            setting(evaluating, not training),
            setting(selective, self.layout.recompute == "selective"),
        ):
            return execute(self._model.schedule, self._stages, self.mesh, microbatches, training)

    def _total(self, *own: Array) -> list[float]:
        """Sum numbers over all ranks. On a GPU, this is the one time in a step that we wait."""
        terms = self.mesh.xp.zeros(len(own), np.float64)
        for index, term in enumerate(own):
            terms[index] = term
        return self.mesh.comm.all_reduce(self.mesh.to_host(terms)).tolist()

    def _learning_rate(self, step: int) -> float:
        lr = self.optimizer.lr(step) if callable(self.optimizer.lr) else self.optimizer.lr
        if not 0 <= lr < math.inf:
            raise UsageError(f"the learning rate of step {step} is {lr}; it must be 0 or more")
        return float(lr)


_EXPECT_OVERFLOW: Any = {"over": "ignore", "invalid": "ignore"}


def _check_kind(name: str, value: Any, kind: Any, example: str) -> None:
    if value is not None and not isinstance(value, kind):
        raise UsageTypeError(f"{name} must be something like {example}, not {value!r}")


def _own_loss(microbatches: list[Microbatch], losses: list[ParallelTensor]) -> Array:
    """This rank's term of the batch's loss. Only the last stage has any losses."""
    terms = [loss.redistribute({"dp": Partial(), "tp": Partial()}).local for loss in losses]
    return sum(each.weight * term.astype(np.float64) for each, term in zip(microbatches, terms))
