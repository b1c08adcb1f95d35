"""The checks can fail. Each fault here has struck a real system of this kind.

One at a time, they are patched into the library. The same two general checks, which know nothing
of them, must notice every one.
"""

import inspect
import sys
import textwrap
from dataclasses import replace

import numpy as np
import pytest
from support import TINY, check_gpt

from ref3d import ParallelTensor, Partial, Replicate, Shard, nn
from ref3d.comm import link
from ref3d.nn import loss
from ref3d.pipeline.stage import Stage
from ref3d.tensor import arithmetic, reductions
from ref3d.tensor.random import Field
from ref3d.testing import DifferenceError, Sharded, assert_matches_dense
from ref3d.training import SGD, Layout, Trainer, trainer
from ref3d.training.buckets import Buckets
from ref3d.training.zero import Bucket


def check_training():
    layout = Layout(tp=2, pp=2, dp=2, zero=1, sequence_parallel=True, recompute="full")
    check_gpt(replace(TINY, layers=2, heads=4, dropout=0.2), layout, optimizer=SGD(0.5))


def check_tensors():
    def program(x):
        adopted = ParallelTensor.from_local(x.local, x.mesh, x.placements)
        return x.mean(), x.abs(), x.T.redistribute({"tp": Shard(0)}), adopted

    for placement in (Replicate(), Shard(0), Shard(1), Partial()):
        assert_matches_dense(program, Sharded.random((5, 4), {"tp": placement}), mesh={"tp": 2})


def rewrite(owner, name, old, new):
    """A fault that replaces some text in the source of one function."""

    def plant(monkeypatch):
        function = getattr(owner, name)
        source = textwrap.dedent(inspect.getsource(function))
        assert source.count(old) == 1, "the fault no longer fits the code"
        if name == "_kernel":
            source = source[source.index("def ") :]  # drop the op's decorator
        scope = {}
        exec(
            source.replace(old, new), vars(sys.modules[inspect.unwrap(function).__module__]), scope
        )
        monkeypatch.setattr(owner, name, scope[function.__name__])

    return plant


def abs_is_linear(monkeypatch):
    monkeypatch.setattr(
        arithmetic.absolute, "_rule", arithmetic.absolute._rule._replace(linear="x")
    )


def qkv_cut_contiguously(monkeypatch):
    """A rank's rows are read as all its queries, then its keys, then its values."""
    forward = nn.ColumnParallelLinear.forward

    def faulty(self, x):
        y = forward(self, x)
        if y.ndim == 5:
            batch, seq, heads, three, d = y.local.shape
            y.local = np.ascontiguousarray(
                y.local.reshape(batch, seq, three, heads, d).swapaxes(2, 3)
            )
        return y

    monkeypatch.setattr(nn.ColumnParallelLinear, "forward", faulty)


TENSOR_FAULTS = {
    "unequal shards weighted equally": rewrite(
        reductions.total, "_kernel", "/ count", "/ (x.size * round(count / x.size))"
    ),
    "global shape guessed from the local one": rewrite(
        ParallelTensor,
        "from_local",
        "by_coords = dict(zip(mesh._peers(axes).values(), shapes))",
        "by_coords = dict.fromkeys(mesh._peers(axes).values(), local.shape)\n    placements = "
        "{a: type(p)(p.dim) if hasattr(p, 'dim') else p for a, p in named.items()}",
    ),
    "a pending sum treated as a value": abs_is_linear,
    "a strided buffer sent in memory order": rewrite(link, "_bytes", "ravel()", "ravel('K')"),
}

TRAINING_FAULTS = {
    "bias added before the row-parallel sum": rewrite(
        nn.RowParallelLinear, "forward", "y + self.bias", "y + self.bias * y.mesh.shape['tp']"
    ),
    "loss over one slice of the vocabulary": rewrite(
        loss.token_losses,
        "_kernel",
        "ctx.comm.all_reduce(terms)",
        "terms[0], ctx.comm.all_reduce(terms[1])",
    ),
    "replicated gradient left unsummed": rewrite(
        Bucket, "finish_sync", "(self.tp, self.holders)", "(self.holders,)"
    ),
    "tied weights not summed": rewrite(
        Bucket, "finish_sync", "copies.size > 1", "copies is self.tp"
    ),
    "the last stage never syncs": rewrite(
        Buckets,
        "gradients_done",
        "if not due:",
        "if not due and not bucket.mesh.coords['pp']:",
    ),
    "replicated weights counted twice in the norm": rewrite(
        Bucket, "squared_norm", "self.tp.rank * self.copied_on_tp", "0"
    ),
    "tied weights counted twice in the norm": rewrite(
        Bucket, "squared_norm", "self.holders.rank", "0"
    ),
    "clipping by the local norm": rewrite(
        Trainer, "_step", "self._clip / norm", "self._clip / own_norm**0.5"
    ),
    "clipping on one rank only": rewrite(
        Trainer, "_step", "if self._clip and", "if self.mesh.comm.rank == 0 and"
    ),
    "mean of means": rewrite(
        trainer, "attach_losses", "share * scale", "scale / len(microbatches)"
    ),
    "accumulation lost": rewrite(
        Bucket, "add", "self.grad[slot.span] +=", "self.grad[slot.span] ="
    ),
    "fused weights cut contiguously": qkv_cut_contiguously,
    "random numbers by local index": rewrite(
        Field, "_map", "piece.start, piece.stop", "piece.stop - piece.start"
    ),
    "one dropout mask for all micro-batches": rewrite(
        Stage, "_drawing", "microbatch.first_row", "0"
    ),
    "recomputation draws a new mask": rewrite(
        Stage,
        "_layer_backward",
        "self._call(run, microbatch,",
        "self._call(run, type(microbatch)(**vars(microbatch) | {'key': 99}),",
    ),
}


@pytest.mark.parametrize("check", [check_tensors, check_training])
def test_with_no_fault_the_checks_pass(check):
    assert check() is None


@pytest.mark.parametrize("fault", [*TENSOR_FAULTS, *TRAINING_FAULTS])
def test_the_general_check_catches(fault, monkeypatch):
    (TENSOR_FAULTS | TRAINING_FAULTS)[fault](monkeypatch)
    with pytest.raises(DifferenceError):
        check_tensors() if fault in TENSOR_FAULTS else check_training()
