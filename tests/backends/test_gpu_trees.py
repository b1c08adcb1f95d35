"""Trees of tensors cross stages in an order that NCCL accepts."""

import pytest
from gpu_places import where
from tree_model import check_trees

from ref3d.pipeline.schedules import SCHEDULES
from ref3d.training import Layout

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("index", "schedule"), list(enumerate(SCHEDULES)))
def test_trees_equal_the_dense_run_on_the_cpu_under_every_schedule(gpus, index, schedule):
    other_axis = {"tp": 2, "sequence_parallel": True} if index % 2 else {"dp": 2, "zero": 3}
    recompute = "full" if index % 3 == 2 else "none"
    layout = Layout(pp=3, microbatches=4, schedule=schedule, recompute=recompute, **other_axis)
    check_trees(layout, **where(gpus, 6))
