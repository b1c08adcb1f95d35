"""The trainer's numbers, on cases small enough to work out by hand."""

from dataclasses import replace

import numpy as np
import pytest
from support import TINY, token_batches, with_trainer

import ref3d
from ref3d import ParallelTensor, RankError, Ref3dError, Shard, nn
from ref3d.backends.threads import solo
from ref3d.training import SGD, AdamW, Layout, LossScale, Trainer, WarmupCosine


class Add(nn.Module):
    """x + slope · w. Under a loss that is the mean output, w's gradient is `slope`."""

    def __init__(self, mesh, slope, placements=None, dtype="float64"):
        self.slope = np.array(slope, dtype)
        self.w = nn.Parameter.full(len(slope), 0, mesh, placements, dtype=dtype)

    def forward(self, x):
        return x + (self.w * self.slope).sum()


def mean_output(y, targets):
    return y.mean()


def train(make_layers, layout, inputs, loss=mean_output, steps=1, **options):
    """From every rank: its step results, and its own copies of the weights."""

    def program(comm):
        trainer = Trainer(comm, make_layers, loss, layout=layout, **{"optimizer": SGD(1)} | options)
        results = [trainer.step(inputs, inputs) for _ in range(steps)]
        return results, {k: w.local.tolist() for k, w in trainer.state()["weight"].items()}

    return ref3d.launch(program, layout.world_size, backend="threads")


@pytest.mark.parametrize("zero", range(4))
def test_the_norm_counts_replicated_and_sharded_gradients_once(zero):
    def layers(mesh):
        return [Add(mesh, [3]), Add(mesh, [4, 0], {"tp": Shard(0)})]

    for [result], _ in train(layers, Layout(tp=2, dp=2, zero=zero), np.zeros(2)):
        assert result.grad_norm == 5


@pytest.mark.parametrize("zero", range(4))
def test_tied_weights_get_the_summed_gradient_and_count_once(zero):
    def layers(mesh):
        first, second = Add(mesh, [1, 0]), Add(mesh, [2, 4])
        second.w = first.w
        return [first, second]

    for [result], weights in train(layers, Layout(pp=2, dp=2, zero=zero), np.zeros(4)):
        assert (result.grad_norm, weights) == (5, {"0.w": [-3, -4]})


def test_clipping_uses_the_global_norm_on_every_copy():
    ranks = train(lambda m: [Add(m, [3]), Add(m, [4])], Layout(pp=2, dp=2), np.zeros(4), clip=1)
    held = [weights for _, weights in ranks]
    assert held == [{"0.w": [pytest.approx(-0.6)]}, {"1.w": [pytest.approx(-0.8)]}] * 2


@pytest.mark.parametrize("layout", [Layout(microbatches=2), Layout(dp=2)])
def test_the_loss_is_a_mean_over_tokens_and_not_a_mean_of_means(layout):
    logits = np.zeros((2, 3, 2))
    logits[0, :, 1], logits[1, :, 1] = np.log(np.exp(4) - 1), -100  # losses of 4 and of 0
    targets = np.array([[0, -100, -100], [0, 0, 0]])

    def program(comm):
        trainer = Trainer(comm, lambda mesh: [Add(mesh, [1])], nn.cross_entropy, layout=layout)
        return trainer.evaluate(logits, targets), trainer.step(logits, targets).loss

    assert ref3d.launch(program, layout.dp, backend="threads")[0] == pytest.approx((1, 1))


@pytest.mark.parametrize("zero", range(4))
def test_microbatches_accumulate_and_steps_do_not(zero):
    def weighted(y, targets):
        return (y * targets).mean()

    layout = Layout(dp=2, microbatches=2, zero=zero)  # the micro-batches contribute 1 and 2
    for results, weights in train(
        lambda m: [Add(m, [1])], layout, np.array([2.0, 2, 4, 4]), weighted, 2
    ):
        assert [result.grad_norm for result in results] == [3, 3]
        assert weights == {"0.w": [-6]}


def test_an_overflow_on_one_stage_makes_all_skip_the_step_and_lower_the_scale():
    def program(comm):
        def layers(mesh):
            return [Add(mesh, [1], dtype="float16"), Add(mesh, [100], dtype="float16")]

        options = {"optimizer": SGD(1), "loss_scale": LossScale(1024, growth_interval=2)}
        layout = Layout(pp=2, dp=2, gradient_dtype="float16")
        trainer = Trainer(comm, layers, mean_output, layout=layout, **options)
        x, seen = np.zeros(4, np.float16), []
        for _ in range(4):
            norm, weights = trainer.step(x, x).grad_norm, trainer.dense_weights()
            seen.append((np.isfinite(norm), trainer.loss_scale.value, weights["0.w"].item()))
        return seen

    expected = [(False, 512, 0), (True, 512, -1), (True, 1024, -2), (False, 512, -2)]
    assert ref3d.launch(program, 4, backend="threads") == [expected] * 4


def test_loss_scaling_saves_gradients_that_float16_would_flush():
    def faint(y, targets):
        return y.astype("float32").mean() * 1e-8

    def norm(**options):
        layers, x = (lambda m: [Add(m, [1], dtype="float16")]), np.zeros(1, np.float16)
        return train(layers, Layout(), x, faint, **options)[0][0][0].grad_norm

    assert norm(loss_scale=LossScale(1)) == 0
    assert norm() == pytest.approx(1e-8, rel=1e-3)


def test_master_weights_keep_steps_too_small_for_16_bits():
    def layers(mesh):
        layer = Add(mesh, [1], dtype="float16")
        layer.w = nn.Parameter.full(1, 1, mesh, dtype="bfloat16")
        layer.slope = layer.slope.astype(layer.w.dtype)
        return [layer]

    [(_, weights)] = train(
        layers, Layout(), np.zeros(1, np.float32), steps=64, optimizer=SGD(2**-10)
    )
    assert weights == {"0.w": [1 - 2**-4]}


@pytest.mark.parametrize(("dtype", "bound"), [("bfloat16", 2e-3), ("float16", 2e-3 / 8)])
def test_16_bit_training_tracks_float32(dtype, bound):
    """The bounds are those of docs/training.md. float16 has three more bits than bfloat16."""
    config = replace(TINY, width=24, layers=2, dropout=0.1)
    batches = token_batches(config, 8, steps=4) * 5

    def losses(dtype, layout):
        run = lambda trainer: [trainer.step(*batch).loss for batch in batches]  # noqa: E731
        options = {"clip": 1, "loss_scale": LossScale(1024) if dtype == "float16" else None}
        return with_trainer(run, layout, replace(config, dtype=dtype), **options)[0]

    expected = losses("float32", Layout())
    assert expected[-4] < expected[0] - 0.05
    layout = Layout(tp=2, pp=2, dp=2, zero=2, sequence_parallel=True)
    np.testing.assert_allclose(losses(dtype, layout), expected, rtol=bound)


@pytest.mark.parametrize("optimizer", [AdamW(0.1, (0.8, 0.9), 1e-3, 0.3), SGD(0.1, 0.7, 0.3)])
def test_optimizers_follow_their_formulas_and_decay_only_matrices(optimizer):
    batches = token_batches(TINY, 3, steps=3)

    def run(trainer):
        weights, gradients = trainer.dense_weights(), []
        for batch in batches:
            trainer.step(*batch)
            gradients.append({k: g.to_dense() for k, g in trainer.state()["gradient"].items()})
        return weights, gradients, trainer.dense_weights()

    [(start, gradients, end)] = with_trainer(run, Layout(), optimizer=optimizer)
    for name, w in start.items():
        m, v, decay = 0, 0, 0 if "bias" in name or "norm" in name else 0.3
        for t, g in enumerate((each[name] for each in gradients), 1):
            if isinstance(optimizer, SGD):
                m = 0.7 * m + g + decay * w
                w = w - 0.1 * m
            else:
                m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g**2
                w = w - 0.1 * (m / (1 - 0.8**t) / (np.sqrt(v / (1 - 0.9**t)) + 1e-3) + decay * w)
        np.testing.assert_allclose(end[name], w, rtol=1e-9, atol=1e-12)


def test_the_learning_rate_warms_up_and_then_follows_a_cosine():
    assert WarmupCosine(2.0, warmup=0, steps=4, floor=0.25)(4) == 0.5
    rate = WarmupCosine(1.0, warmup=10, steps=110)
    assert list(map(rate, [1, 10, 60, 110, 500])) == pytest.approx([0.1, 1, 0.55, 0.1, 0.1])
    [(results, _)] = train(
        lambda m: [Add(m, [1])], Layout(), np.zeros(1), steps=2, optimizer=SGD(rate)
    )
    assert [(result.step, result.lr) for result in results] == [(1, 0.1), (2, 0.2)]


def test_dropout_differs_between_steps_seeds_and_layers_but_not_in_evaluation():
    config, [batch] = replace(TINY, dropout=0.5), token_batches(TINY, 4, steps=1)

    def losses(trainer):
        return [trainer.step(*batch).loss for _ in range(2)] + [trainer.evaluate(*batch)]

    a, b = (with_trainer(losses, Layout(), config, optimizer=SGD(0), seed=s)[0] for s in (0, 1))
    assert len({*a[:2], *b[:2], a[2]}) == 5
    assert a[2] == b[2]

    def share_kept(y, targets):
        return y.mean() / 4

    [([result], _)] = train(lambda m: [nn.Dropout(0.5)] * 2, Layout(), np.ones(9999), share_kept)
    assert result.loss == pytest.approx(0.25, abs=0.02)


def test_a_rank_builds_only_its_own_shard_of_its_own_layers():
    def built(trainer):
        named = ((k, w) for k, layer in trainer.layers.items() for w in layer.parameters())
        return {name for name, weight in named if "local" in vars(weight)}, trainer.stats().memory

    ranks = with_trainer(built, Layout(pp=2, tp=3), replace(TINY, layers=3))
    assert ranks[0][0] == {"embedding", "blocks.0", "blocks.1", "head"}  # the table is tied
    assert ranks[3][0] == {"embedding", "blocks.2", "head"}
    block = (12 * 12 * 12 + 7 * 12) // 3 + 6 * 12
    assert ranks[3][1].weights == 8 * (block + 4 * 12 + 2 * 12)


def hidden_weight(mesh):
    w = nn.Parameter.full(1, 1, mesh)
    return [lambda x: x * w]


def unwrapped_weight(mesh):
    layer = Add(mesh, [1])
    layer.w = ParallelTensor.zeros(1, mesh, requires_grad=True)
    return [layer]


@pytest.mark.parametrize(
    ("layers", "options", "message"),
    [
        (hidden_weight, {}, "cannot see"),
        (unwrapped_weight, {}, r"0\.w requires a gradient.*nn\.Parameter"),
        (lambda m: Add(m, [1]), {}, r"return \[module\]"),
        (lambda m: [lambda x: x.local], {}, "layer 0 returned ndarray"),
        (lambda m: [Add(m, [1])], {"loss": lambda y, t: y}, r"shape \(\)"),
        (lambda m: [Add(m, [1])], {"inputs": np.zeros(0)}, "with rows"),
        (lambda m: [Add(m, [1])], {"layout": Layout(pp=2)}, "cannot split 1 layer over pp=2"),
        (lambda m: [Add(m, [1], {"dp": Shard(0)})], {}, "shards a weight on dp"),
        (lambda m: [Add(m, [1])], {"optimizer": AdamW}, r"something like AdamW\(lr"),
        (lambda m: [Add(m, [1])], {"inputs": [[1], [1, 2]]}, "each one array"),
        (lambda m: [Add(m, [1])], {"inputs": np.ma.masked_equal([1, 2], 2)}, "mask would be lost"),
        (lambda m: [Add(ref3d.Mesh(), [1])], {}, "another mesh"),
        (lambda m: [nn.MLP(m, 10**6)], {}, r"cannot fit in memory.*64,000\.\d GB"),
    ],
)
def test_mistakes_name_the_fix(layers, options, message):
    with pytest.raises(RankError, match=message) as caught:
        train(layers, **{"layout": Layout(), "inputs": np.zeros(2)} | options)
    assert isinstance(caught.value.__cause__, Ref3dError)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tp": 0}, "tp must be 1 or more"),
        ({"zero": 4}, "choose from 0, 1, 2, 3"),
        ({"schedule": "pipedream"}, "choose from gpipe"),
        ({"chunks": 2}, "has 1 chunk per rank"),
        ({"schedule": ["F0 B0", "F0 B0"]}, "written for pp=2, not 1"),
        ({"node_size": 2}, "no other takes one"),
    ],
)
def test_a_layout_is_checked_when_it_is_made(fields, message):
    with pytest.raises(Ref3dError, match=message):
        Layout(**fields)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
@pytest.mark.parametrize("zero", [0, 1, 3])
def test_weights_change_only_through_load_weights_and_then_stay_changed(zero, dtype):
    [batch], name = token_batches(TINY, 4, steps=1), "blocks.3.mlp.up.weight"
    values = np.arange(48 * 12).reshape(48, 12) % 7 / 8

    def program(trainer):
        if trainer.mesh.coords["pp"]:
            with pytest.raises(ValueError, match="read-only"):
                trainer.layers["blocks.3"].mlp.up.weight.local[...] = 0
        else:
            with pytest.raises(Ref3dError, match="another pipeline stage"):
                trainer.layers["blocks.3"].mlp.up.weight.to_dense()
        trainer.load_weights({name: values})
        trainer.step(*batch)
        return trainer.dense_weights()[name]

    layout, config = Layout(tp=2, pp=2, dp=2, zero=zero), replace(TINY, dtype=dtype)
    assert np.array_equal(with_trainer(program, layout, config, optimizer=SGD(0))[0], values)


@pytest.mark.parametrize("change", [{"requires_grad": False}, {"local": np.ones(12)}])
def test_a_weight_that_is_replaced_or_frozen_later_is_an_error(change):
    def program(trainer):
        setattr(trainer.layers["head"].norm.weight, *next(iter(change.items())))
        trainer.step(*token_batches(TINY, 4)[0])

    with pytest.raises(RankError, match="changed after its Trainer was made"):
        with_trainer(program, Layout())


def test_replicas_must_start_alike_and_get_the_same_batch():
    def own_weight(mesh):
        layer = Add(mesh, [1])
        layer.w.local += mesh.comm.rank
        return [layer]

    with pytest.raises(RankError, match="ranks on dp start with different copies"):
        train(own_weight, Layout(dp=2), np.zeros(2))
    with pytest.raises(RankError, match="different batches"):
        with_trainer(lambda t: t.step(*token_batches(TINY, 4)[t.mesh.comm.rank]), Layout(dp=2))


def test_a_module_that_the_user_set_to_eval_stays_so():
    [([result], _)] = train(lambda m: [nn.Dropout(0.5).eval()], Layout(), np.ones(7))
    assert result.loss == 1


def lone_trainer(make_layers, **options):
    return Trainer(solo(), make_layers, mean_output, **options)


def test_dropout_is_off_in_evaluation_even_inside_a_plain_function():
    drop, ones = nn.Dropout(0.5), np.ones(64)
    trainer = lone_trainer(lambda mesh: [Add(mesh, [0]), lambda x: drop(x)])
    assert (trainer.predict(ones) == 1).all() and trainer.evaluate(ones, ones) == 1
    assert drop.training and trainer.step(ones, ones).loss != 1


def test_a_refused_step_does_not_count():
    trainer = lone_trainer(lambda mesh: [Add(mesh, [1])], optimizer=SGD(lambda step: step))
    with pytest.raises(Ref3dError, match="the targets must too"):
        trainer.step(np.ones(2), np.ones(3))
    result = trainer.step(np.ones(2), np.ones(2))
    assert (result.step, result.lr, trainer.steps_taken) == (1, 1, 1)


@pytest.mark.parametrize(("name", "value"), [("optimizer", SGD(2)), ("layout", Layout(zero=1))])
def test_a_setting_that_is_replaced_later_is_an_error(name, value):
    setattr(trainer := lone_trainer(lambda mesh: [Add(mesh, [1])]), name, value)
    with pytest.raises(Ref3dError, match="that it was made with"):
        trainer.step(np.ones(2), np.ones(2))


def test_an_unknown_kind_of_state_is_an_error():
    with pytest.raises(Ref3dError, match="choose from weight, gradient, master, m, v"):
        lone_trainer(lambda mesh: [Add(mesh, [1])]).state("gradients")


def test_the_first_batch_after_a_load_is_checked_too(tmp_path):
    saver = lone_trainer(lambda mesh: [Add(mesh, [1])])
    saver.step(np.ones(2), np.ones(2))
    saver.save(tmp_path / "saved")

    def program(comm):
        trainer = Trainer(comm, lambda mesh: [Add(mesh, [1])], mean_output, layout=Layout(dp=2))
        trainer.load(tmp_path / "saved")
        trainer.step(np.full(2, comm.rank), np.ones(2))

    with pytest.raises(RankError, match="different batches"):
        ref3d.launch(program, 2, backend="threads")
