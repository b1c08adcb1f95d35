"""The loss of a batch, put together from those of its micro-batches.

The user's loss is a mean over the targets that count. A mean of such means is wrong whenever the
micro-batches hold unequal numbers of them, so each is weighed by its share:

    loss = Σ (targets that count in the micro-batch / those in the batch) × its loss
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ref3d.arrays import is_float, wide_dtype
from ref3d.errors import UsageError, UsageTypeError
from ref3d.nn.loss import IGNORE_INDEX, cross_entropy
from ref3d.pipeline.stage import Layer, Microbatch
from ref3d.sharding.geometry import PIPELINE_AXIS
from ref3d.sharding.placements import consecutive
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.training.batches import as_batch
from ref3d.training.loss_probe import Loss as Loss
from ref3d.training.loss_probe import LossProbe

NOT_A_MEAN = (
    "the loss is not a mean over the targets that count, so the result would depend on the "
    "number of micro-batches: {evidence}. If it sums, divide by the number of targets; if it "
    "ignores some value, pass that as the Trainer's ignore_index (now {ignore_index}); "
    "or else use microbatches=1"
)


class Objective:
    def __init__(self, loss: Loss, ignore_index: int | None, mesh: Mesh) -> None:
        self._loss = loss
        self._ignore_index = ignore_index
        self._mesh = mesh
        self._is_known_mean = loss is cross_entropy and ignore_index == IGNORE_INDEX
        self._output_row: np.ndarray | None = None  # on the last stage: an array like one of them

    def attach(
        self, microbatches: list[Microbatch], targets: Any, scale: float
    ) -> list[Microbatch]:
        """Give each micro-batch a last layer that computes its loss, and its share of the whole."""
        targets = as_batch(targets)
        spans = consecutive(each.inputs.shape[0] for each in microbatches)
        if targets.shape[:1] != (spans[-1].stop,):
            raise UsageError(
                f"the inputs have {spans[-1].stop} rows, so the targets must too, "
                f"not {targets.shape}"
            )
        counts = self._count_by_row(targets)
        attached = []
        for microbatch, rows in zip(microbatches, spans):
            count = int(counts[rows].sum())
            if count == 0:  # the user's mean may be 0 / 0, and 0 × NaN is no better
                attached.append(replace(microbatch, loss=Layer("loss", _no_loss), share=0.0))
                continue
            # Replicated, so that the loss can count its targets without asking other replicas.
            own_targets = ParallelTensor.from_dense(targets[rows], self._mesh)
            loss = Layer("loss", partial(self._mean_loss, own_targets))
            attached.append(replace(microbatch, loss=loss, share=count / int(counts.sum()) * scale))
        return attached

    def _count_by_row(self, targets: np.ndarray) -> np.ndarray:
        counted = np.ones(targets.shape, bool)
        if self._ignore_index is not None and targets.dtype.kind in "iu":
            counted = targets != self._ignore_index
        return counted.sum(tuple(range(1, targets.ndim)))

    def _mean_loss(self, targets: ParallelTensor, outputs: ParallelTensor) -> ParallelTensor:
        value = self._loss(outputs, targets)
        if not isinstance(value, ParallelTensor) or value.shape != ():
            raise UsageTypeError(
                "the loss must return a ParallelTensor of shape (), its mean over the targets, "
                f"not {value!r}"
            )
        if is_float(outputs.dtype) and outputs.shape[:1] == targets.shape[:1]:
            one = np.ones((), wide_dtype(outputs.dtype))
            self._output_row = np.broadcast_to(one, outputs.shape[1:])
        return value

    def check_is_a_mean(self, microbatches: list[Microbatch], targets: Any) -> None:
        """The first time that it matters, test the loss. All ranks call this, after a forward."""
        any_target_counts = any(each.share for each in microbatches)
        if self._is_known_mean or len(microbatches) == 1 or not any_target_counts:
            return
        evidence = None
        if self._output_row is not None:
            targets = as_batch(targets)
            stage = self._mesh.group(*(a for a in self._mesh.shape if a != PIPELINE_AXIS))
            # Each rank takes equally many of the rows, in case the loss communicates.
            turns = range(0, len(targets), stage.size)
            own_rows = [(turn + stage.rank) % len(targets) for turn in turns]
            probe = LossProbe(self._loss, self._output_row, targets, self._mesh)
            evidence = probe.disproof(self._count_by_row(targets), own_rows)
        for found in filter(None, self._mesh.comm.share("loss check", evidence)):
            raise UsageError(NOT_A_MEAN.format(evidence=found, ignore_index=self._ignore_index))
        self._is_known_mean = True


def _no_loss(outputs: ParallelTensor) -> ParallelTensor:
    return ParallelTensor.zeros((), outputs.mesh)
