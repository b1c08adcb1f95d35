"""Trees of tensors cross stages in an order that NCCL accepts, and the trainer's checks hold."""

import numpy as np
import pytest
from gpu_places import where
from tree_model import check_trees

from ref3d import Ref3dError, launch, nn
from ref3d.arrays import as_dtype
from ref3d.pipeline.schedules import SCHEDULES
from ref3d.training import Layout, Trainer

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("index", "schedule"), list(enumerate(SCHEDULES)))
def test_trees_equal_the_dense_run_on_the_cpu_under_every_schedule(gpus, index, schedule):
    other_axis = {"tp": 2, "sequence_parallel": True} if index % 2 else {"dp": 2, "zero": 3}
    recompute = "full" if index % 3 == 2 else "none"
    layout = Layout(pp=3, microbatches=4, schedule=schedule, recompute=recompute, **other_axis)
    check_trees(layout, **where(gpus, 6))


class Centred(nn.Module):
    def __init__(self, mesh, dtype, strength):
        self.gate = nn.Parameter.full(4, 0, mesh, dtype=dtype)
        self.strength = strength

    def forward(self, h):
        return h + self.gate * (h - self.strength * h.mean(0))


def outcomes(comm, dtype):
    """Of a step with rows that interact, one with a NaN, and a good one."""
    x = np.random.default_rng(0).standard_normal((8, 4)).astype(as_dtype(dtype))
    found = []
    for strength, inputs in (1, x), (0, x * np.array(np.nan, x.dtype)), (0, x):
        trainer = Trainer(
            comm,
            lambda mesh: [nn.MLP(mesh, 4, dtype=dtype), Centred(mesh, dtype, strength)],  # noqa: B023
            lambda y, targets: ((y - targets) ** 2).mean(),
            layout=Layout(pp=2, dp=2, recompute="full"),
        )
        try:
            found.append(trainer.step(inputs, x).step)
        except Ref3dError as error:
            found.append(type(error).__name__)
    return found


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_trainers_checks_work_on_gpus(gpus, dtype):
    ranks = launch(outcomes, 4, args=(dtype,), **where(gpus, 4))
    assert ranks == [["RowsInteractError", "NotFiniteError", 1]] * 4
