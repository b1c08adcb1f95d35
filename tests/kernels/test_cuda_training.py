"""Whole models in 16 bits on the CUDA kernels. Run with `pytest -m gpu`.

No fixed tolerance says how close 16 bits should come. So the yardstick is the CPU, which stores
the same values in 16 bits and computes in float32: the GPU must be about as close to float64.
"""

from dataclasses import replace

import numpy as np
import pytest
from gpu_places import where
from support import TINY, token_batches

import ref3d
from ref3d import nn
from ref3d.backends.cuda import gpu_problem
from ref3d.models import GPT
from ref3d.training import SGD, Layout, LossScale, Trainer

pytestmark = pytest.mark.gpu

GPT2 = replace(TINY, layers=2, vocab=37, heads=4, width=32, seq_len=24, dropout=0.1)
LLAMA = replace(GPT2, family="llama", kv_heads=2, window=15, document_end=0, qk_norm=True)
# Every token uses all experts, so that no rounding can change which it chooses.
MIXTURE = replace(LLAMA, experts=3, experts_per_token=3, shared_hidden=8)
RUNS = [
    (GPT2, Layout()),
    (LLAMA, Layout(recompute="selective", microbatches=2)),
    (GPT2, Layout(tp=3, sequence_parallel=True)),
    (LLAMA, Layout(cp=2, dp=2, zero=3)),
    (replace(GPT2, document_end=0), Layout(pp=2, dp=2, zero=1, microbatches=2, schedule="zb-h1")),
    (MIXTURE, Layout(ep=2, tp=2, recompute="full")),
]


@pytest.fixture
def gpus():
    if why := gpu_problem(nccl=True):
        pytest.skip(why)
    import cupy

    return cupy.cuda.runtime.getDeviceCount()


def first_step(comm, config, layout, weights=None):
    """The weights, then each weight's gradient, and the loss after the update."""
    scale = LossScale(256) if config.dtype == "float16" else None
    trainer = Trainer(
        comm,
        lambda mesh: GPT(mesh, config).layers,
        nn.cross_entropy,
        layout=layout,
        optimizer=SGD(0.5),
        loss_scale=scale,
    )
    trainer.load_weights(weights or {})
    weights = {name: x.astype(float) for name, x in trainer.dense_weights().items()}
    [batch] = token_batches(config, rows=4, steps=1)
    trainer.step(*batch)
    gradients = trainer.state("gradient")["gradient"]
    return weights, {name: x.to_dense() for name, x in gradients.items()}, trainer.evaluate(*batch)


def run(config, layout, weights=None, **place):
    ranks = ref3d.launch(first_step, layout.world_size, args=(config, layout, weights), **place)
    weights, _, loss = ranks[0]
    gradients = {name: x.astype(float) for _, own, _ in ranks for name, x in own.items()}
    return weights, gradients, loss


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("config", "layout"), RUNS)
def test_gradients_are_as_close_to_float64s_as_the_cpus_are(gpus, config, layout, dtype):
    narrow = replace(config, dtype=dtype)
    weights, on_cpu, _ = run(narrow, layout, backend="threads")
    _, on_gpu, loss = run(narrow, layout, weights, **where(gpus, layout.world_size))
    _, exact, exact_loss = run(config, Layout(), weights, backend="threads")

    def errors(found):
        return [np.linalg.norm(found[name] - x) / np.linalg.norm(x) for name, x in exact.items()]

    assert np.median(errors(on_gpu)) <= 1.25 * np.median(errors(on_cpu))
    # The error of one small weight is mostly chance, so the worst is compared with the worst.
    assert max(errors(on_gpu)) <= 2 * max(errors(on_cpu))
    assert loss == pytest.approx(exact_loss, rel=2**-8)


def test_two_runs_give_the_same_bits(gpus):
    config = replace(GPT2, dtype="float32", vocab=3, seq_len=512, layers=1, document_end=0)
    first, second = (run(config, Layout(), **where(gpus, 1)) for _ in range(2))
    np.testing.assert_equal(first, second)


@pytest.mark.parametrize("config", [GPT2, MIXTURE])
def test_micro_batches_do_not_change_how_gradients_are_rounded(gpus, config):
    """Each token's activations are the same in both runs, so only the sums over tokens differ."""
    config = replace(config, dtype="float16")
    whole, in_parts = (run(config, Layout(microbatches=n), **where(gpus, 1))[1] for n in (1, 4))
    for name, gradient in whole.items():
        error = np.linalg.norm(in_parts[name] - gradient) / np.linalg.norm(gradient)
        assert error < 2**-11 / 10, name
