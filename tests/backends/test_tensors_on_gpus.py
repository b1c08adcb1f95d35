"""Comparing copies and changing a tensor in place, where its arrays are CuPy's."""

import numpy as np
import pytest
from gpu_places import where

import ref3d
from ref3d import Mesh, ParallelTensor, Ref3dError, Shard

pytestmark = pytest.mark.slow

X = np.arange(12.0).reshape(4, 3)


def changed(x):
    x[1:3, ::-1] = x[:2] * 2
    x[x > 9] = -1
    x[[3, 3, 0]] = x[:3] + 1
    x[0] += 1
    return x


def test_assignments_and_their_gradients(gpus):
    def program(comm):
        mesh = Mesh(comm, tp=comm.size)
        x = ParallelTensor.from_dense(X, mesh, {"tp": Shard(0)}, requires_grad=True)
        y = changed(x * 1)
        (y * X).sum().backward()
        return y.to_dense().tolist(), x.grad.to_dense().tolist(), str(x[:1]).splitlines()[1]

    [alone] = ref3d.launch(program, 1, backend="threads")
    assert alone[0] == changed(X.copy()).tolist()
    assert ref3d.launch(program, 2, **where(gpus, 2))[0] == alone


def test_copies_that_differ_are_refused(gpus):
    def program(comm):
        mesh = Mesh(comm, tp=2)
        own = comm.xp.full(2, comm.rank + 1.0)
        x = ParallelTensor.from_local(own, mesh, {"tp": Shard(0)})
        forgets_the_sum = ref3d.local_map([{"tp": Shard(0)}], {})(lambda mesh, x: x)
        for action in lambda: ParallelTensor.from_dense(own, mesh), lambda: forgets_the_sum(x):
            with pytest.raises(Ref3dError, match="rank 1"):
                action()
        return True

    assert ref3d.launch(program, 2, **where(gpus, 2)) == [True, True]


def test_a_loop_waits_for_the_gpu_only_in_its_first_turns(standin):
    def program(comm):
        from cupy import _gpu

        mesh = Mesh(comm, tp=2)
        summed = ref3d.local_map([{}], {})(lambda mesh, x: mesh.group("tp").all_reduce(x))
        waits = []
        for _ in range(5):
            before = _gpu.counts["sync"]
            summed(ParallelTensor.from_dense(comm.xp.ones(3), mesh) * comm.xp.ones(3))
            waits.append(_gpu.counts["sync"] - before)
        return waits[1:]

    assert ref3d.launch(program, 2, backend="nccl") == [[3, 0, 0, 0]] * 2
