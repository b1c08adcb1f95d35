"""Where a dtype runs out of bits or of range, it does so alike under every layout."""

import numpy as np
import pytest

import ref3d
from ref3d import Shard, nn
from ref3d.models import GPT, GPTConfig
from ref3d.training import SGD, Layout, LossScale, NotFiniteError, Trainer

LAYOUTS = [Layout(), Layout(microbatches=2), Layout(dp=2, zero=2), Layout(tp=2), Layout(pp=2)]


def on_ranks(layout, program, layers, loss, **options):
    def on_one(comm):
        return program(Trainer(comm, layers, loss, layout=layout, **options))

    return ref3d.launch(on_one, layout.world_size, backend="threads")


class Scale(nn.Module):
    def __init__(self, mesh, dtype, use=lambda x, w: x * w):
        self.w = nn.Parameter.full(2, 1, mesh, {"tp": Shard(0)}, dtype=dtype)
        self.use = use

    def forward(self, x):
        return self.use(x, self.w)


def scaling(*arguments):
    return lambda mesh: [Scale(mesh, *arguments), lambda x: x]


def mean_of_rows(y, _):
    return y.sum(1).mean()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gradient_of_a_bfloat16_weight_is_never_rounded_to_16_bits(layout):
    x = np.repeat(16.0 ** -np.arange(0, 8, 2), 2).reshape(4, 2).astype(np.float32) + 2.0**-12

    def program(trainer):
        trainer.step(x, x)
        held = sum(weight.gradient.local.nbytes for weight in trainer.weights)
        assert held == trainer.stats().memory.gradients
        return [each.to_dense() for each in trainer.state("gradient")["gradient"].values()]

    [gradient] = on_ranks(layout, program, scaling("bfloat16"), mean_of_rows)[0]
    np.testing.assert_allclose(gradient, x.mean(0), rtol=1e-6)


@ref3d.local_map(inputs=[{"dp": Shard(0)}, {}], output={"dp": Shard(0)})
def in_a_local_map(mesh, x, w):
    return x * w.reshape(1, 2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "use",
    [lambda x, w: x * w, lambda x, w: x * w[None].T.T, lambda x, w: x * (w * w), in_a_local_map],
)
def test_float16_does_not_overflow_in_a_sum_over_a_microbatchs_rows(layout, use):
    """Each row's term fits, and their sum does not. Nor does the scale, as the loss's gradient."""
    x = np.ones((2, 2), np.float16)
    step = lambda trainer: trainer.step(x, x).grad_norm  # noqa: E731
    norms = on_ranks(layout, step, scaling("float16", use), mean_of_rows, loss_scale=LossScale())
    in_float32 = on_ranks(Layout(), step, scaling("float32", use), mean_of_rows)
    assert norms == pytest.approx(in_float32 * layout.world_size)


@pytest.mark.parametrize("options", [{}, {"family": "llama", "experts": 2}])
def test_a_float16_gpt_skips_the_same_steps_under_every_layout(options):
    config = GPTConfig(layers=1, seq_len=1, dtype="float16", **options)
    batches = np.random.default_rng(1).integers(97, 103, (5, 2, 2, 1))

    def skipped(trainer):
        return tuple(not np.isfinite(trainer.step(*batch).grad_norm) for batch in batches)

    layers = lambda mesh: GPT(mesh, config, seed=1).layers  # noqa: E731
    [found] = {
        on_ranks(each, skipped, layers, nn.cross_entropy, loss_scale=LossScale(2**18))[0]
        for each in LAYOUTS[:3]
    }
    assert any(found) and not all(found)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("unit", [4e18, 1e-30])
def test_the_norm_is_right_where_float32_has_no_room_for_its_square(layout, unit):
    x = np.float32([[3 * unit, 4 * unit]] * 2)

    def program(trainer):
        return trainer.step(x, x).grad_norm, trainer.dense_weights()["0.w"]

    options = {"optimizer": SGD(1.0), "clip": 1.0}
    for norm, w in on_ranks(layout, program, scaling("float32"), mean_of_rows, **options):
        assert norm == pytest.approx(5 * unit, rel=1e-6, abs=0)
        np.testing.assert_allclose(w, [0.4, 0.2] if unit > 1 else [1, 1], rtol=1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "bad"), [("float32", np.nan), ("bfloat16", np.inf)])
def test_a_gradient_that_is_not_finite_raises_on_all_ranks_and_changes_nothing(layout, dtype, bad):
    x = np.ones((2, 2), np.float32)
    spoiled = np.float32([[1, 1], [1, bad]])

    def program(trainer):
        with pytest.raises(NotFiniteError, match=rf"step 1 .* first in 0\.w: the loss is {bad}"):
            trainer.step(spoiled, x)
        return trainer.step(x, x).step, trainer.dense_weights()["0.w"].tolist()

    ranks = on_ranks(layout, program, scaling(dtype), mean_of_rows, optimizer=SGD(0.25))
    assert ranks == [(1, [0.75, 0.75])] * layout.world_size


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("gradient", "scale"), [(65504 / 2**16, 2**16), (1, 2**15), (50, 2**10)])
def test_by_default_a_step_is_the_same_on_either_side_of_an_overflow(layout, gradient, scale):
    """Each row's output has this gradient, which times 65,536 just fits float16, or does not."""
    x = np.full((2, 2), 2**-10, np.float16)

    def program(trainer):
        norm = trainer.step(x, x).grad_norm
        return norm, trainer.loss_scale.value, trainer.dense_weights()["0.w"].tolist()

    def loss(y, _):
        return mean_of_rows(y.astype("float32"), _) * 2 * gradient

    results = on_ranks(layout, program, scaling("float16"), loss, optimizer=SGD(1.0))
    moved = 2 * gradient * 2**-10
    expected = pytest.approx(moved * 2**0.5), scale, [np.float16(1 - moved)] * 2
    assert results == [expected] * layout.world_size


@pytest.mark.parametrize("bad", [np.nan, 60000])
def test_a_batch_that_no_scale_can_save_is_skipped_and_halves_the_scale_once(bad):
    x = np.float16([[1, bad]])

    def loss(y, _):
        return y.astype("float32").sum(1).mean() * 1e6

    trainer = Trainer(ref3d.Mesh().comm, scaling("float16"), loss)
    assert not np.isfinite(trainer.step(x, x).grad_norm)
    assert (trainer.loss_scale.value, trainer.dense_weights()["0.w"].tolist()) == (2**15, [1, 1])


def test_a_loss_scale_skips_steps_only_while_it_can_fall():
    x = np.float16([[1, np.nan]])
    options = {"loss_scale": LossScale(2**-22)}
    trainer = Trainer(ref3d.Mesh().comm, scaling("float16"), mean_of_rows, **options)
    assert [trainer.step(x, x).step for _ in range(2)] == [1, 2]
    with pytest.raises(NotFiniteError, match="step 3"):
        trainer.step(x, x)


def test_a_float32_run_does_not_take_over_a_float16_runs_loss_scale(tmp_path):
    Trainer(ref3d.Mesh().comm, scaling("float16"), mean_of_rows).save(tmp_path / "saved")
    trainer = Trainer(ref3d.Mesh().comm, scaling("float32"), mean_of_rows)
    trainer.load(tmp_path / "saved")
    assert trainer.loss_scale is None
