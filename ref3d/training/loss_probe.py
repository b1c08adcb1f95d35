"""Test whether a user's loss is the mean that the trainer takes it for.

Compute the loss of one row by itself, and then with a second row beside it. If the loss is a mean,
the first row's gradient shrinks to its share of the two rows' targets: to a half, if they have
equally many. If the loss is a sum, it does not shrink at all. And if the loss ignores other targets
than the trainer does, it shrinks by another factor.

This runs on one rank, on made-up outputs, so it sends nothing and leaves no mark on the training.
"""

import math
from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np

from ref3d.backends.threads import solo
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.tensor.autograd import recording, setting

Loss: TypeAlias = Callable[[ParallelTensor, ParallelTensor], ParallelTensor]

TOLERANCE = 1e-4  # far above float32's rounding, and below one target in a row of 4,096
TOLERANCE_IN_16_BITS = 2**-6  # a few roundings of bfloat16


class LossProbe:
    def __init__(self, loss: Loss, like_row: np.ndarray, targets: np.ndarray, mesh: Mesh) -> None:
        self._loss = loss
        self._tolerance = TOLERANCE
        self._targets = targets
        self._mesh = Mesh.unchecked(solo(), dict.fromkeys(mesh.shape, 1))
        # Between 0 and 1, the outputs suit a loss that takes their logarithm or their root.
        noise = np.random.default_rng(0).uniform(0.1, 0.9, like_row.shape)
        self._row = np.asarray(noise, like_row.dtype)

    def disproof(self, counts: np.ndarray, rows: Iterable[int]) -> str | None:
        """What shows that the loss is no mean over `counts[row]` targets in each of these rows."""
        for first in np.flatnonzero(counts).tolist():
            alone = self._gradient_of_first([first])
            if alone is None:
                return None
            if alone > 0:
                break
        else:
            return None  # no row has a gradient to go by
        evidence = None
        for row in rows:  # to the end, since the other ranks go on calling the loss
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
        stacked = np.stack([self._row] * len(rows))
        outputs = ParallelTensor.from_dense(stacked, self._mesh, requires_grad=True)
        targets = ParallelTensor.from_dense(self._targets[rows], self._mesh)
        try:
            with setting(recording, True), np.errstate(all="ignore"):
                self._loss(outputs, targets).backward()
        except Exception:
            # The real outputs have just passed, so this loss needs its own batch size or mesh.
            return None
        if outputs.grad is None or self._mesh.draws.taken:  # or it draws random numbers
            return None
        gradient = outputs.grad.local[0]
        if np.isfinite(gradient).all() and _has_only_16_bits(gradient):
            self._tolerance = TOLERANCE_IN_16_BITS
        norm = math.sqrt(np.square(gradient, dtype=np.float64).sum())
        return norm if math.isfinite(norm) else 0.0


def _has_only_16_bits(values: np.ndarray) -> bool:
    """Whether they have passed through a 16-bit float, which has 11 significant bits at most."""
    mantissas, _ = np.frexp(values)
    return bool(np.any(values) and np.all(mantissas * 2**11 % 1 == 0))
