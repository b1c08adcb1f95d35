"""A tensor on paper has the shape, dtype and placements that the real one would have."""

import numpy as np
import pytest
from local_matmuls import MATMULS, all_on_the_last_rank
from numpy_steps import STEPS, Choices
from support import on_mesh

from ref3d import ParallelTensor, Ref3dError, Shard
from ref3d.nn.trees import leaves
from ref3d.planner.exact import bytes_of_call
from ref3d.planner.paper.ledger import Ledger, current
from ref3d.planner.paper.ranks import PaperMesh
from ref3d.tensor.autograd import setting


def on_paper(function):
    with setting(current, Ledger("cpu", "plain")):
        return function(PaperMesh({"dp": 1, "tp": 2}, 0)), current.get()


def described(results):
    """Forward and backward."""
    tensors = [each for each in leaves(results) if isinstance(each, ParallelTensor)]
    if differentiable := [each.sum() for each in tensors if each.requires_grad]:
        sum(differentiable).backward()
    return [(each.sharding, each.dtype, each.local.shape) for each in tensors]


def test_every_numpy_function_runs_on_paper_unless_it_needs_values():
    def run(name, seed, mesh):
        def other(shape):
            return ParallelTensor.from_dense(np.ones(shape), mesh)

        values = np.random.default_rng(0).uniform(0.1, 0.9, (4, 6))
        x = ParallelTensor.from_dense(values, mesh, {"tp": Shard(seed)}, requires_grad=True)
        with np.errstate(all="ignore"):
            return described(STEPS[name](Choices(seed, other), x))

    cases = [(name, seed) for name in STEPS for seed in (0, 1)]
    real, _ = on_mesh(lambda mesh: [run(*case, mesh) for case in cases], dp=1, tp=2)
    refused = set()
    for case, expected in zip(cases, real):
        try:
            found, _ = on_paper(lambda mesh, case=case: run(*case, mesh))
        except Ref3dError as error:
            assert "reads a tensor's values" in str(error), case
            refused.add(case[0])
        else:
            assert found == expected, case
    at_tensors = {"x+=y", "x[index]=y"}  # their steps assign at indices that are tensors
    assert refused == {"allclose", "array_equal", "bincount", "flatnonzero", "nonzero", *at_tensors}


def test_other_assignments_run_on_paper():
    def run(mesh):
        x = ParallelTensor.from_dense(np.ones((4, 6)), mesh, {"tp": Shard(0)}, requires_grad=True)
        y = x * np.ones(6)
        y[1:] += y[:-1]
        y[y > 1] = 0
        y[[0, 3], 2] = x[0, :2]
        return described(y)

    assert on_paper(run)[0] == on_mesh(run, dp=1, tp=2)[0]


# Peers on paper are like the rank itself, which leaves out the one that puts all rows on the last.
@pytest.mark.parametrize(
    "matmul",
    [each for each in MATMULS if each is not all_on_the_last_rank],
    ids=lambda each: each.__name__,
)
def test_a_local_maps_collectives_send_on_paper_what_they_really_send(matmul):
    def run(mesh):
        x = ParallelTensor.from_dense(np.ones((4, 6)), mesh, {"tp": Shard(0)}, requires_grad=True)
        w = ParallelTensor.from_dense(np.ones((6, 8)), mesh, requires_grad=True)
        return described(matmul(x, w))

    [(expected, stats), _] = on_mesh(lambda mesh: (run(mesh), mesh.comm.stats()), dp=1, tp=2)
    found, ledger = on_paper(run)
    assert found == expected
    sent = sum(bytes_of_call(call, ranks=2) for call in ledger.calls)
    assert sent == stats.bytes_sent.total()
