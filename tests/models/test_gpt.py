from dataclasses import replace
from functools import partial

import numpy as np
import plain
import pytest
from kernel_choice import use_kernels
from support import TINY, on_mesh, roughen, token_batches

from ref3d import Mesh, ParallelTensor, Shard, nn
from ref3d.models import GPT

CONFIG = replace(TINY, layers=2)
[(IDS, TARGETS)] = token_batches(CONFIG, rows=3, steps=1)
# Two key-value heads with three queries each, whose size does not follow from the width.
LLAMA = replace(CONFIG, family="llama", heads=6, kv_heads=2, head_dim=4, tied=False, rope_theta=9.0)
MODELS = {
    "gpt2": (CONFIG, plain.gpt),
    "llama": (LLAMA, partial(plain.llama, theta=LLAMA.rope_theta)),
}


def forward_and_backward(config, mesh):
    model = roughen(GPT(mesh, config))
    logits = model(ParallelTensor.from_dense(IDS, mesh, {"dp": Shard(0)}))
    nn.cross_entropy(logits, TARGETS).backward()
    parameters = model.named_parameters()
    weights = {name: weight.to_dense() for name, weight in parameters.items()}
    gradients = {name: weight.grad.to_dense() for name, weight in parameters.items()}
    return logits.to_dense(), weights, gradients


@pytest.mark.parametrize("kernels", ["tuned", "plain"])
@pytest.mark.parametrize("axes", [{"dp": 1, "tp": 1}, {"dp": 2, "tp": 2}])
@pytest.mark.parametrize("family", MODELS)
def test_logits_and_gradients_match_an_independent_model(family, axes, kernels, monkeypatch):
    use_kernels(kernels, monkeypatch)
    config, oracle = MODELS[family]
    logits, weights, gradients = on_mesh(partial(forward_and_backward, config), **axes)[0]
    np.testing.assert_allclose(logits, oracle(weights, IDS), rtol=1e-9, atol=1e-10)
    rng = np.random.default_rng(0)
    for name, weight in weights.items():
        direction = rng.standard_normal(weight.shape)

        def loss(step, name=name, direction=direction):
            moved = weights | {name: weights[name] + step * direction}
            return plain.cross_entropy(oracle(moved, IDS), TARGETS)

        slope = (gradients[name] * direction).sum()
        assert slope == pytest.approx(loss(1e-30j).imag / 1e-30, rel=1e-9, abs=1e-10), name
        assert slope == pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, rel=1e-6, abs=1e-8), name


def test_it_has_gpt2s_parameter_count():
    config = replace(TINY, vocab=50257, layers=12, heads=12, width=768, seq_len=1024)
    assert sum(weight.numel() for weight in GPT(Mesh(), config).parameters()) == 124_439_808


def test_no_two_matrices_start_alike_and_the_seed_changes_them():
    matrices = [w for seed in (0, 1) for w in GPT(Mesh(), TINY, seed=seed).parameters() if w.decays]
    assert len({weight.local.flat[0] for weight in matrices}) == len(matrices) == 2 * 18


@pytest.mark.parametrize(
    ("ids_on_tp", "forward", "backward"),
    [
        ({}, {"all_reduce": 2}, {"all_reduce": 2}),
        # Backward gathers the two matmuls' inputs again.
        (
            {"tp": Shard(1)},
            {"all_gather": 2, "reduce_scatter": 2},
            {"all_gather": 4, "reduce_scatter": 2},
        ),
    ],
)
def test_each_layer_makes_exactly_megatrons_collectives(ids_on_tp, forward, backward):
    def count(mesh, layers):
        model = GPT(mesh, replace(TINY, layers=layers, dropout=0.1))
        start = mesh.comm.stats()
        logits = model(ParallelTensor.from_dense(IDS, mesh, {"dp": Shard(0), **ids_on_tp}))
        loss, middle = nn.cross_entropy(logits, TARGETS), mesh.comm.stats()
        loss.backward()
        return middle - start, mesh.comm.stats() - middle

    def one_more_layer(mesh):
        return [(more - fewer).calls for fewer, more in zip(count(mesh, 2), count(mesh, 3))]

    expected = [{(call, "tp"): n for call, n in way.items()} for way in (forward, backward)]
    assert on_mesh(one_more_layer, dp=2, tp=2) == [expected] * 4


def test_the_plan_lists_placements_and_collectives_and_leaves_no_trace():
    def program(mesh):
        model = GPT(mesh, CONFIG)
        text = model.sharding_plan(ParallelTensor.from_dense(IDS[:2], mesh, {"dp": Shard(0)}))
        return text, [weight.grad for weight in model.parameters()]

    text, gradients = on_mesh(program, dp=2, tp=2)[0]
    lines = [" ".join(line.split()) for line in text.splitlines()]
    block = lines[lines.index("blocks.1") : lines.index("head")]
    assert "mlp.down.weight (12, 48), Shard(1) on tp; gradient summed once a step over dp" in block
    sent = 2 * (1 * 5 * 12) * 8
    assert block[-2:] == [
        f"{way} 2 × all_reduce on tp ({sent} B)" for way in ("forward", "backward")
    ]
    assert all(gradient is None for gradient in gradients)
