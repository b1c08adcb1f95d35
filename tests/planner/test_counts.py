"""The planner's counts are those of real runs."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import TINY, examples, plain_gpt_runs, token_batches, with_trainer

from ref3d.models import GPTConfig
from ref3d.models.gpt import DTYPES
from ref3d.planner import plan
from ref3d.planner.bounds import least_memory
from ref3d.planner.counts import Counts
from ref3d.planner.hardware import from_data_sheet
from ref3d.planner.layers import Workload
from ref3d.planner.search import AXES, CHOICES
from ref3d.training import Layout, LossScale

CPUS = replace(from_data_sheet("a100", "float32"), device="cpu")


def real_run(config, layout, rows):
    """Each rank's coordinates, memory and bytes sent, and the model's parameters."""

    def one_step(trainer):
        inputs, targets = token_batches(config, rows)[0]
        with np.errstate(all="ignore"):
            trainer.step(inputs.astype(np.int32), targets)
        stats, sent = trainer.stats(), dict.fromkeys(AXES, 0)
        for (_, group), count in stats.comm.bytes_sent.items():
            if group != "world":  # the loss and the norm: two numbers
                sent[group] += count
        parameters = sum(weight.size for weight in trainer.dense_weights().values())
        return tuple(trainer.mesh.coords.values()), stats.memory, sent, parameters

    # A float16 step that overflowed would skip its update, and so ZeRO's all-gather.
    return with_trainer(one_step, layout, config, loss_scale=LossScale(1))


@examples(25)
@given(plain_gpt_runs(), st.integers(1, 12), st.sampled_from(DTYPES), st.sampled_from([0, 0.2]))
@example((replace(TINY, seq_len=150), Layout(tp=2, microbatches=2)), 3, "float32", 0)
@example((replace(TINY, layers=5), Layout(pp=4, microbatches=9, schedule="zb-h1")), 9, "float16", 0)
@example((TINY, Layout(pp=2, microbatches=5, schedule="dualpipe-v")), 7, "float32", 0)
@example(
    (TINY, Layout(pp=2, dp=2, zero=3, schedule=["F0 F1 B1 B0", "F0 B0 F1 B1"])), 5, "float32", 0
)
def test_counts_equal_those_of_a_real_run(run, rows, dtype, dropout):
    config = replace(run[0], dtype=dtype, dropout=dropout)
    layout = replace(run[1], algorithm="direct", node_size=None, dp_replicate=1, stage_layers=None)
    workload = Workload(config, rows, config.seq_len, "cpu")
    counts, ranks = Counts(workload, layout), real_run(config, layout, rows)
    for at, held, sent, parameters in ranks:
        predicted = counts.memory(at)
        assert workload.parameters == parameters
        assert replace(predicted, activations=0) == replace(held, activations=0)
        assert counts.bytes_sent(at) == sent
        if at[0] < rows:  # a replica with no rows keeps a few bytes of scalars
            assert predicted.activations == pytest.approx(held.activations, rel=0.1)
    assert least_memory(workload, layout) <= counts.nearly_needed() * (1 + 1e-12)
    assert counts.nearly_needed() <= counts.needed() * (1 + 1e-12)


@examples(8)
@given(plain_gpt_runs(), st.integers(1, 12))
def test_a_row_has_the_fullest_ranks_memory_and_the_busiest_stages_traffic(run, rows):
    config, fixed = run[0], {name: getattr(run[1], name) for name in CHOICES}
    ranking = plan(config, gpus=Layout(**fixed).world_size, batch_size=rows, hardware=CPUS, **fixed)
    [row], ranks = ranking.rows, real_run(config, Layout(**fixed), rows)
    assert ranking.parameters == ranks[0][3]
    assert row.memory.model_state in [held.model_state for _, held, _, _ in ranks]
    fullest = max(held.total for _, held, _, _ in ranks)
    assert abs(row.memory.total - fullest) <= 0.1 * row.memory.activations
    firsts = [sent for at, _, sent, _ in ranks if at[0] == at[2] == 0]
    assert row.bytes_sent == {axis: max(sent[axis] for sent in firsts) for axis in AXES}


def test_a_gpu_keeps_the_masked_half_of_attention_too():
    config = GPTConfig(layers=1, heads=2, width=8, seq_len=256)
    cpu, gpu = (
        plan(config, gpus=1, batch_size=1, hardware=replace(CPUS, device=device), recompute="none")
        for device in ("cpu", "cuda")
    )
    more = gpu.rows[0].memory.activations - cpu.rows[0].memory.activations
    assert more == 2 * 4 * 256 * (256 - (256 + 64) // 2)
