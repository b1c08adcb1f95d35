"""Test whether a user's loss is the mean that the trainer takes it for.

Compute the loss of one row by itself, and then with a second row beside it. If the loss is a mean,
the first row's gradient shrinks to its share of the two rows' targets: to a half, if they have
equally many. If the loss is a sum, it does not shrink at all. And if the loss ignores other targets
than the trainer does, it shrinks by another factor.

This runs on one rank, on made-up outputs, so it leaves no mark on the training. Only outputs that
have no gradient keep their real values, since one of them may be a mask that the loss counts by.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ref3d.arrays import Shape, is_float, wide_dtype
from ref3d.backends.threads import solo
from ref3d.nn.trees import Tree, leaves, tree_map, with_leaves
from ref3d.sharding.geometry import PIPELINE_AXIS
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.tensor.autograd import recording, setting
from ref3d.training.batches import Batch, take_rows

Loss: TypeAlias = Callable[[Tree, Tree], ParallelTensor]

TOLERANCE = 1e-4  # far above float32's rounding, and below one target in a row of 4,096
TOLERANCE_IN_16_BITS = 2**-6  # a few roundings of bfloat16


@dataclass(frozen=True)
class _Row:
    """One row of one output."""

    values: np.ndarray
    is_made_up: bool


class LossProbe:
    """Let it `observe` each micro-batch's outputs, and then ask for a `disproof`."""

    def __init__(self, loss: Loss, targets: Batch, rows: int, mesh: Mesh) -> None:
        self._loss = loss
        self._tolerance = TOLERANCE
        self._targets = targets
        self._rows = rows
        self._stage = mesh.group(*(axis for axis in mesh.shape if axis != PIPELINE_AXIS))
        self._mesh = Mesh.unchecked(solo(), dict.fromkeys(mesh.shape, 1))
        self._outputs: dict[int, Tree] = {}  # by row, on the last stage
        self._noise: dict[tuple[int, Shape, np.dtype], np.ndarray] = {}

    def observe(self, outputs: Tree, rows: slice) -> None:
        numbers = range(rows.start, rows.stop)
        tensors = leaves(outputs)
        if any(x.shape[:1] != (len(numbers),) for x in tensors):
            return  # we cannot tell what belongs to which row
        made_up = [is_float(x.dtype) and (x.requires_grad or x is outputs) for x in tensors]
        if not any(made_up):
            return
        columns = []
        for place, x in enumerate(tensors):
            if made_up[place]:
                columns.append([_Row(self._noise_for(place, x), is_made_up=True)] * len(numbers))
            else:
                columns.append([_Row(row, is_made_up=False) for row in x.to_dense()])
        for number, row in zip(numbers, zip(*columns)):
            self._outputs[number] = with_leaves(outputs, row)

    def _noise_for(self, place: int, x: ParallelTensor) -> np.ndarray:
        """One row, which is the same in every micro-batch, and differs between the outputs."""
        key = place, x.shape[1:], wide_dtype(x.dtype)
        if key not in self._noise:
            # Between 0 and 1, the outputs suit a loss that takes their logarithm or their root.
            noise = np.random.default_rng(place).uniform(0.1, 0.9, x.shape[1:])
            self._noise[key] = np.asarray(noise, wide_dtype(x.dtype))
        return self._noise[key]

    def disproof(self, count: Callable[[Batch, slice], float]) -> str | None:
        """What shows that the loss is no mean over `count(targets, rows)` targets."""
        if len(self._outputs) < self._rows:  # on another stage, or with nothing to go by
            return None
        counts = [count(self._targets, slice(row, row + 1)) for row in range(self._rows)]
        for first in np.flatnonzero(counts).tolist():
            alone = self._gradient_of_first([first])
            if alone is None:
                return None
            if alone > 0:
                break
        else:
            return None  # no row has a gradient to go by
        evidence = None
        # The stage's ranks share the rows out. Each takes equally many, and goes on to the end,
        # in case the loss communicates.
        for turn in range(0, self._rows, self._stage.size):
            row = (turn + self._stage.rank) % self._rows
            beside = self._gradient_of_first([first, row])
            expected = counts[first] / (counts[first] + counts[row])
            if beside and not math.isclose(beside / alone, expected, rel_tol=self._tolerance):
                evidence = evidence or (
                    f"beside row {row}, the batch's row {first} should weigh {expected:.4g} of "
                    f"what it does alone, and it weighs {beside / alone:.4g}"
                )
        return evidence

    def _gradient_of_first(self, rows: list[int]) -> float | None:
        """The norm of the first row's gradient; 0 if it has none; None if we cannot tell."""
        targets = tree_map(self._tensor, take_rows(self._targets, rows))
        try:
            columns = zip(*(leaves(self._outputs[row]) for row in rows))
            tensors = [self._stacked(column) for column in columns]
            with setting(recording, True), np.errstate(all="ignore"):
                self._loss(with_leaves(self._outputs[rows[0]], tensors), targets).backward()
        except Exception:
            # The real outputs have just passed, so this loss needs its own batch size or mesh.
            return None
        gradients = [x.grad.local[0].ravel() for x in tensors if x.grad is not None]
        if not gradients or self._mesh.draws.taken:  # or it draws random numbers
            return None
        if any(np.isfinite(each).all() and _has_only_16_bits(each) for each in gradients):
            self._tolerance = TOLERANCE_IN_16_BITS
        norm = math.sqrt(np.square(np.concatenate(gradients), dtype=np.float64).sum())
        return norm if math.isfinite(norm) else 0.0

    def _stacked(self, rows: Sequence[_Row]) -> ParallelTensor:
        return self._tensor(np.stack([row.values for row in rows]), rows[0].is_made_up)

    def _tensor(self, array: np.ndarray, requires_grad: bool = False) -> ParallelTensor:
        return ParallelTensor.from_dense(array, self._mesh, requires_grad=requires_grad)


def _has_only_16_bits(values: np.ndarray) -> bool:
    """Whether they have passed through a 16-bit float, which has 11 significant bits at most."""
    mantissas, _ = np.frexp(values)
    return bool(np.any(values) and np.all(mantissas * 2**11 % 1 == 0))
