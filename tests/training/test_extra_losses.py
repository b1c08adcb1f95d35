"""`nn.add_loss`, on cases small enough to work out by hand."""

from dataclasses import asdict, replace

import numpy as np
import pytest

import ref3d
from ref3d import Mesh, ParallelTensor, Ref3dError, nn
from ref3d.testing import DifferenceError, assert_trains_like_dense
from ref3d.training import SGD, Layout, LossScale, Trainer

X = np.array([1.0, 2, 3, 4, 10])  # its mean is 4
LAYOUTS = [
    Layout(),
    Layout(microbatches=4, recompute="full"),
    Layout(pp=2, dp=2, tp=2, zero=3, schedule="zb-h1", recompute="full"),
    Layout(dp=6, zero=2),  # a replica has no rows
]


class Penalty(nn.Module):
    """Passes x on, and adds the loss w × x. So w, which starts at 1, has the gradient mean(x)."""

    def __init__(self, mesh, name, dtype="float64"):
        self.w = nn.Parameter.full((1, 1), 1, mesh, dtype=dtype)
        self.name = name

    def forward(self, x):
        nn.add_loss(self.name, (x[:, None] @ self.w)[:, 0])
        return x


def mean_output(y, targets):
    return y.mean()


def one_step(make_layers, layout, inputs=X, targets=X, loss=mean_output, **options):
    """The result and the new weights, on which all ranks must agree."""

    def program(comm):
        trainer = Trainer(comm, make_layers, loss, layout=layout, optimizer=SGD(1), **options)
        result = trainer.step(inputs, targets)
        weights = [w.item() for w in trainer.dense_weights().values()]
        return result.loss, result.extra_losses, weights

    first, *others = ref3d.launch(program, layout.world_size, backend="threads")
    assert all(each == first for each in others)
    return first


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_name_totals_its_layers_means_once_and_each_has_its_gradient(layout):
    def layers(mesh):
        return [Penalty(mesh, "b"), Penalty(mesh, "a"), lambda x: 2 * x, Penalty(mesh, "b")]

    loss, extra, weights = one_step(layers, layout)
    assert loss == pytest.approx(8)
    assert list(extra) == ["a", "b"] and extra == pytest.approx({"a": 4, "b": 4 + 8})
    assert weights == pytest.approx([1 - 4, 1 - 4, 1 - 8])


@pytest.mark.parametrize("layout", LAYOUTS[:3])
@pytest.mark.parametrize("targets", [[-100, -100, -100, -100, 0], [-100] * 5])
def test_rows_in_which_no_target_counts_keep_their_extra_losses(layout, targets):
    layers = lambda mesh: [Penalty(mesh, "a"), lambda x: x[:, None]]  # noqa: E731
    _, extra, weights = one_step(layers, layout, targets=targets, loss=nn.cross_entropy)
    assert (extra["a"], *weights) == pytest.approx((4, 1 - 4))


def test_rows_whose_microbatch_adds_nothing_count_as_zero():
    class OnlyLarge(Penalty):
        def forward(self, x):
            if x.to_dense().max() > 5:
                super().forward(x * (x > 5))
            return x

    _, extra, weights = one_step(lambda mesh: [OnlyLarge(mesh, "a")], Layout(microbatches=5))
    assert (extra["a"], *weights) == pytest.approx((2, 1 - 2))


def test_the_loss_scale_reaches_an_extra_losss_gradient_and_not_its_value():
    def layers(mesh):
        class Faint(Penalty):
            def forward(self, x):
                nn.add_loss("a", (x * self.w[0]).astype("float32") * 2.0**-26)
                return x

        return [Faint(mesh, "a", "float16")]

    def step(scale):
        trainer = Trainer(Mesh().comm, layers, mean_output, loss_scale=LossScale(scale))
        result = trainer.step(np.ones(4, np.float16), np.ones(4))
        return result.extra_losses["a"], result.grad_norm

    assert step(1) == (2.0**-26, 0)  # float16 flushes it
    assert step(2**14) == (2.0**-26, 2.0**-26)


def test_outside_a_step_add_loss_changes_nothing():
    trainer = Trainer(Mesh().comm, lambda mesh: [Penalty(mesh, "a")], mean_output)
    assert trainer.evaluate(X, X) == 4 and trainer.predict(X).tolist() == X.tolist()
    trainer.layers[0](ParallelTensor.from_dense(X[:2], trainer.mesh))
    assert trainer.step(X, X).extra_losses == {"a": 4}


def test_a_step_with_no_extra_loss_has_none():
    assert one_step(lambda mesh: [abs, abs], Layout(pp=2))[1] == {}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x: ("a", x.mean()), r"shape \(5,\), not \(\)"),
        (lambda x: ("a", x[1:]), r"shape \(5,\), not \(4,\)"),
        (lambda x: ("a", x > 0), "of floats"),
        (lambda x: ("a", x.local), "must be a ParallelTensor"),
        (lambda x: (x, "a"), "a name first"),
    ],
)
def test_mistakes_name_the_fix(arguments, message):
    trainer = Trainer(Mesh().comm, lambda m: [lambda x: nn.add_loss(*arguments(x))], mean_output)
    with pytest.raises(Ref3dError, match=message):
        trainer.step(X, X)


def test_the_loss_function_may_not_add_losses():
    trainer = Trainer(Mesh().comm, lambda m: [abs], lambda y, t: nn.add_loss("a", y) or y.mean())
    with pytest.raises(Ref3dError, match="in a last layer instead"):
        trainer.step(X, X)


@pytest.mark.parametrize(
    "add",
    [
        lambda x: nn.add_loss("balance", x * x.mean()),
        lambda x: x.shape[0] == 5 and nn.add_loss("balance", x),
        lambda x: x.shape[0] < 5 and nn.add_loss("balance", x),
    ],
)
def test_the_kit_finds_an_extra_loss_that_depends_on_the_split(add):
    def layer(x):
        add(x)
        return x

    with pytest.raises(DifferenceError, match="the extra loss balance"):
        assert_trains_like_dense(lambda m: [layer], mean_output, [(X, X)], Layout(microbatches=2))


def test_a_steps_result_keeps_its_extra_losses_as_a_dict_and_as_a_copy():
    trainer = Trainer(Mesh().comm, lambda mesh: [Penalty(mesh, "size")], mean_output)
    result = trainer.step(X, X)
    assert asdict(result)["extra_losses"] == replace(result, lr=0).extra_losses == {"size": 4}
