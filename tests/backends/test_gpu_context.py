"""Context parallelism, windows and packed documents on the `cuda` device."""

from dataclasses import replace

import numpy as np
import pytest
from gpu_places import where
from support import TINY, check_gpt, rough_gpt, saved_model, token_batches

import ref3d
from ref3d import nn
from ref3d.inference import generate
from ref3d.training import Layout, Trainer

pytestmark = pytest.mark.slow

GPT2 = replace(TINY, layers=2, seq_len=9, dropout=0.2, document_end=0)
LLAMA = replace(GPT2, family="llama", window=4, qk_norm=True, attention_scale=0.4)


@pytest.mark.parametrize(
    ("config", "layout"),
    [
        (LLAMA, Layout(cp=3, pp=2, microbatches=2)),
        (replace(GPT2, seq_len=2), Layout(cp=3, recompute="full")),
        (LLAMA, Layout(cp=2, tp=2, sequence_parallel=True, cp_method="ulysses")),
    ],
)
def test_training_equals_the_dense_run_on_the_cpu(gpus, config, layout):
    check_gpt(config, layout, rows=3, **where(gpus, layout.world_size))


def test_the_ring_takes_bfloat16(gpus):
    config = replace(LLAMA, dtype="bfloat16")

    def losses(comm):
        trainer = Trainer(comm, rough_gpt(config), nn.cross_entropy, layout=Layout(cp=2))
        return [trainer.step(*batch).loss for batch in token_batches(config, rows=3)]

    on_cpu = ref3d.launch(losses, 2, backend="threads")
    np.testing.assert_allclose(ref3d.launch(losses, 2, **where(gpus, 2)), on_cpu, rtol=2**-7)


def test_generation_gives_the_cpus_tokens(gpus):
    model = saved_model(replace(LLAMA, seq_len=12))
    prompts = [[3, 0, 4, 5, 6, 7, 8], [1, 2]]
    options = {"max_new_tokens": 5, "temperature": 0}
    on_gpu = generate(model, prompts, **options, **where(gpus, 1))
    on_cpu = generate(model, prompts, **options, backend="threads")
    assert [each.tokens for each in on_gpu] == [each.tokens for each in on_cpu]
