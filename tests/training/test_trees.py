"""Dict batches, trees between layers, and `count`, on cases small enough to work out by hand."""

from collections import namedtuple

import numpy as np
import pytest

import ref3d
from ref3d import Mesh, ParallelTensor, Ref3dError, nn
from ref3d.training import SGD, Layout, Trainer

Pair = namedtuple("Pair", "first second")
X = np.array([1.0, 2, 3, 6])  # its mean is 3


class Scale(nn.Module):
    """`function(x, w)`, for one weight that starts at 1."""

    def __init__(self, mesh, function=lambda x, w: x * w):
        self.w = nn.Parameter.full((), 1, mesh, dtype="float64")
        self.function = function

    def forward(self, x):
        return self.function(x, self.w)


def mean_output(y, targets):
    return y.mean()


def on_ranks(use, layout, make_layers, loss=mean_output, **options):
    """`use(trainer)` from every rank."""

    def program(comm):
        return use(Trainer(comm, make_layers, loss, layout=layout, optimizer=SGD(1), **options))

    return ref3d.launch(program, layout.world_size, backend="threads")


def refusal(call, *args):
    with pytest.raises(Ref3dError) as caught:
        call(*args)
    return str(caught.value)


# Trees


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1"])
def test_gradients_of_repeated_passed_on_and_unused_leaves(schedule, recompute):
    def spread(x, w):
        y = x * w
        return {"twice": (y, y), "unused": y * 100, "weight": w}

    def use_and_pass_on(tree):
        return [tree["twice"][0] * 2 + tree["twice"][1], tree["twice"][0], tree["weight"]]

    def layers(mesh):
        return [Scale(mesh, spread), use_and_pass_on, lambda t: t[0] + 4 * t[1] + 10 * t[2]]

    def use(trainer):
        return trainer.step(X, X).loss, trainer.dense_weights()["0.w"]

    layout = Layout(pp=3, schedule=schedule, recompute=recompute)
    assert on_ranks(use, layout, layers) == [(7 * 3 + 10, 1 - 31)] * 3


def test_predict_gives_the_last_layers_structure_with_its_dtypes_on_every_rank():
    def first(batch):
        x = batch["x"]
        return Pair(x > 2, [x.astype("bfloat16"), None]), {3: batch["ids"][:, :0]}, batch["ids"]

    ids = np.arange(12, dtype=np.int8).reshape(4, 3)
    layout = Layout(pp=2, tp=2, dp=2, sequence_parallel=True)
    for pair, empty, same in on_ranks(
        lambda t: t.predict({"x": X, "ids": ids}), layout, lambda mesh: [first, lambda tree: tree]
    ):
        assert type(pair) is Pair and pair.first.tolist() == [False, False, True, True]
        assert pair.second[0].dtype == "bfloat16" and pair.second[1:] == [None]
        assert pair.second[0].tolist() == X.tolist()
        assert empty[3].shape == (4, 0)
        np.testing.assert_array_equal(same, ids, strict=True)


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_a_tree_crosses_as_one_message_and_a_float_mask_gets_no_gradient(recompute):
    def layers(mesh):
        masking = Scale(mesh, lambda x, w: (x * w, x > 1, (x > 2).astype("float32")))
        return [masking, lambda tree: tree[0] * tree[1] * tree[2]]

    def sent(trainer):
        for _ in range(2):
            trainer.step(X, X)
        stats = trainer.stats().comm
        return stats.calls["send", "pp"] / 2, stats.bytes_sent["send", "pp"] / 2

    layout = Layout(pp=2, microbatches=1, recompute=recompute)
    assert on_ranks(sent, layout, layers) == [(1, 4 * (8 + 1 + 4)), (1, 4 * 8)]


@pytest.mark.parametrize("layout", [Layout(), Layout(dp=3), Layout(pp=2, dp=2)])
@pytest.mark.parametrize("kind", [tuple, list, Pair._make])
def test_a_tuple_or_a_list_of_arrays_in_a_batch_is_a_tree(kind, layout):
    def product(pair):
        assert type(pair) is type(kind([0, 0]))
        return pair[0] * pair[1]

    def program(comm):
        loss = lambda y, targets: (y - targets[0] * targets[1]).mean()  # noqa: E731
        trainer = Trainer(comm, lambda mesh: [product, lambda x: x], loss, layout=layout)
        inputs = kind([X, X + 1])
        return trainer.step(inputs, kind([X, X])).loss, trainer.predict(inputs).tolist()

    ranks = ref3d.launch(program, layout.world_size, backend="threads")
    assert ranks == [(pytest.approx(X.mean()), (X * (X + 1)).tolist())] * layout.world_size


def test_a_list_of_numbers_is_one_array():
    def use(trainer):
        return trainer.step([[1, 2], [3, 6.0]], [0, 0]).loss, trainer.predict({"x": [1, 2]})["x"]

    [(loss, x)] = on_ranks(use, Layout(), lambda mesh: [lambda x: x])
    assert loss == 3 and x.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("layer", "inputs", "targets", "message"),
    [
        (lambda x: (x, 3), X, X, "layer 0 returned int"),
        (lambda x: None, X, X, "lack a return"),
        (None, {}, X, "inputs is empty"),
        (None, {"a": X, "b": X[:3]}, X, "4 rows, so the inputs['b'] must too"),
        (None, {"a": 1.0}, X, "inputs['a'] must be an array [batch, ...]"),
        (None, {"a": None}, X, "but inputs['a'] is None"),
        (None, X, {"a": ["no"] * 4}, "but targets['a'][0] is 'no'"),
        (None, X, {"a": X, "b": 2}, "so the targets['b'] must too"),
    ],
)
def test_mistakes_name_the_entry(layer, inputs, targets, message):
    trainer = Trainer(Mesh().comm, lambda mesh: [layer or abs], mean_output)
    assert message in refusal(trainer.step, inputs, targets)


def test_predict_refuses_what_it_cannot_join():
    def predict(layer):
        layout = Layout(microbatches=2)
        return Trainer(Mesh().comm, lambda mesh: [layer], mean_output, layout=layout).predict

    assert "which outputs['sum'] lacks" in refusal(predict(lambda x: {"sum": x.sum()}), X)
    assert "different structures" in refusal(predict(lambda x: (x,) * x.shape[0]), X[:3])


def test_a_hidden_weight_is_found_even_if_a_layer_only_returns_it():
    def layers(mesh):
        w = nn.Parameter.full((), 1, mesh)
        return [lambda x: (x, w), lambda pair: pair[0] * pair[1]]

    assert "cannot see" in refusal(Trainer(Mesh().comm, layers, mean_output).step, X, X)


def test_a_sharding_plan_follows_trees_and_extra_losses():
    class Routed(nn.Module):
        def __init__(self, mesh):
            self.router = nn.ColumnParallelLinear(mesh, 2, 4)
            self.layers = {"split": lambda batch: (batch["x"], batch["mask"]), "route": self.route}

        def route(self, pair):
            nn.add_loss("balance", self.router(pair[0]).sum(1))
            return {"x": pair[0] * pair[1]}

    def plan(comm):
        mesh = Mesh(comm, tp=2)
        x = ParallelTensor.zeros((3, 2), mesh, dtype="float32", requires_grad=True)
        return Routed(mesh).sharding_plan({"x": x, "mask": [[True], [False], [True]]})

    lines = ref3d.launch(plan, 2, backend="threads")[0].splitlines()
    assert lines[-3] == "route" and lines[-1].endswith("backward  1 × all_reduce on tp (24 B)")


def test_dense_weights_gathers_only_those_that_are_named():
    def layers(mesh):
        return [nn.ColumnParallelLinear(mesh, 50, 50), nn.ColumnParallelLinear(mesh, 2, 3)]

    def use(trainer):
        before = trainer.mesh.comm.stats()
        some = trainer.dense_weights(["1.weight"])
        sent = sum((trainer.mesh.comm.stats() - before).bytes_sent.values())
        assert "choose from 0.weight" in refusal(trainer.dense_weights, ["2.weight"])
        assert "a list of names" in refusal(trainer.dense_weights, "1.weight")
        return some, sent, trainer.dense_weights([])

    expected = layers(Mesh())[1].weight.to_dense()
    for some, sent, none in on_ranks(use, Layout(pp=2, dp=2, zero=3), layers):
        assert list(some) == ["1.weight"] and none == {} and sent <= 2 * expected.nbytes
        np.testing.assert_array_equal(some["1.weight"], expected)


# count

MASKED = {"mask": np.array([[1, 0, 0], [1, 1, 1], [0, 0, 0]], bool)}
LOSSES = np.array([[4.0, 9, 9], [0, 0, 0], [9, 9, 9]])


def masked_mean(y, targets):
    return (y * targets["mask"]).sum() / targets["mask"].sum()


def mask_sum(targets):
    return targets["mask"].sum()


@pytest.mark.parametrize("layout", [Layout(microbatches=3), Layout(dp=2, microbatches=2)])
def test_count_makes_the_loss_a_mean_over_the_mask_and_not_a_mean_of_means(layout):
    def use(trainer):
        return trainer.evaluate(LOSSES, MASKED), trainer.step(LOSSES, MASKED).grad_norm

    results = on_ranks(use, layout, lambda mesh: [Scale(mesh)], masked_mean, count=mask_sum)
    assert results[0] == pytest.approx((1, 1))


def test_a_dicts_default_count_is_its_rows():
    targets = {"ids": np.array([-100, -100, 0]), "others": np.zeros((3, 5))}
    [result] = on_ranks(
        lambda t: t.step(X[:3], targets), Layout(microbatches=2), lambda mesh: [Scale(mesh)]
    )
    assert result.loss == pytest.approx(2)


@pytest.mark.parametrize("dtype", [bool, float])
@pytest.mark.parametrize("count", [None, mask_sum])
def test_the_loss_is_tested_against_count_even_if_its_mask_is_an_output(count, dtype):
    inputs = {"x": LOSSES, "mask": MASKED["mask"].astype(dtype)}

    def use(trainer):
        try:
            with np.errstate(all="ignore"):  # by the wrong count, an empty mask gives 0 / 0
                return trainer.step(inputs, MASKED).loss
        except Ref3dError as error:
            return "not a mean" in str(error) and "count=" in str(error) and "refused"

    def layers(mesh):
        return [Scale(mesh, lambda batch, w: batch | {"x": batch["x"] * w}), lambda tree: tree]

    def loss(outputs, targets):
        return masked_mean(outputs["x"], outputs)

    results = on_ranks(use, Layout(pp=2, dp=2, recompute="full"), layers, loss, count=count)
    assert results == [pytest.approx(1) if count else "refused"] * 4


@pytest.mark.parametrize(
    ("count", "message"),
    [
        (lambda t: t["mask"].mean(), "make it a sum over rows"),
        (lambda t: t["mask"].sum(1), "must return one number"),
        (lambda t: None, "must return one number"),
        (lambda t: -1, "0 or more"),
        (lambda t: np.nan, "0 or more"),
        (3, "must be a function"),
    ],
)
def test_a_count_that_is_no_count_is_refused(count, message):
    def step():
        layout = Layout(microbatches=2)
        trainer = Trainer(Mesh().comm, lambda m: [abs], masked_mean, layout=layout, count=count)
        trainer.step(LOSSES, MASKED)

    assert message in refusal(step)


# Ranks that disagree

SAME = {"x": X, "y": X}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"x": X, "y": X[::-1]}, "inputs['y'] is float64 (4,) with checksum"),
        ({"x": X[:1], "y": X[:1]}, "on rank 0, and float64 (1,)"),
        ({"x": X, "y": X.reshape(4, 1)}, "on rank 0, and float64 (4, 1)"),
        ({"x": X, "y": X.view(np.int64)}, "on rank 0, and int64 (4,)"),
        ({"x": X, "z": X}, "missing on rank 3"),
        ({"x": X, "y": X, "z": X}, "inputs['z'] is missing on rank 0"),
        ({"y": X, "x": X}, "ranks 0 and 3 have their keys in different orders"),
        ({"x": X, "y": None}, "inputs['y'] is None"),
    ],
)
def test_all_ranks_refuse_a_later_batch_that_differs_on_one_and_can_then_go_on(other, message):
    def use(trainer):
        trainer.step(SAME, X)
        own = other if trainer.mesh.comm.rank == 3 else SAME
        assert message in refusal(trainer.step, own, X)
        assert message in refusal(trainer.evaluate, own, X)
        assert message in refusal(trainer.predict, own)
        assert message.replace("inputs", "targets") in refusal(trainer.step, SAME, own)
        return trainer.step(SAME, X).step, trainer.dense_weights()["1.w"]

    layers = lambda mesh: [lambda batch: batch["x"], Scale(mesh)]  # noqa: E731
    assert on_ranks(use, Layout(pp=2, dp=2), layers) == [(2, 1 - 2 * 3)] * 4
