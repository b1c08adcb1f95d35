"""What is said to be the same on several ranks is refused if it is not, at little cost."""

import numpy as np
import pytest
from support import on_mesh

import ref3d
from ref3d import Mesh, ParallelTensor, Partial, RankError, Ref3dError, Shard, nn
from ref3d.comm.communicator import Communicator
from ref3d.tensor import agreement
from ref3d.training import SGD, Layout, Trainer

dense = ParallelTensor.from_dense
X = np.arange(12.0).reshape(4, 3)


def errors_of(action, **axes):
    """The message that `action(mesh)` raises on each rank, which can then go on."""

    def program(mesh):
        with pytest.raises(Ref3dError) as caught:
            action(mesh)
        mesh.comm.barrier()
        return str(caught.value)

    return on_mesh(program, **axes)


def own(mesh, array=X):
    """Another array on rank 2."""
    return array[::-1] if mesh.comm.rank == 2 else array


@pytest.mark.parametrize(
    "action",
    [
        lambda mesh: dense(own(mesh), mesh),
        lambda mesh: dense(own(mesh), mesh, {"dp": Shard(0), "tp": Shard(1)}),
        lambda mesh: dense(own(mesh), mesh, {"tp": Partial()}),
        lambda mesh: dense(float(mesh.comm.rank == 2), mesh),
        lambda mesh: dense(np.zeros(2 + (mesh.comm.rank == 2)), mesh),
        lambda mesh: dense(np.zeros(2, int if mesh.comm.rank == 2 else float), mesh),
        lambda mesh: nn.ColumnParallelLinear.from_dense(own(mesh), mesh),
        lambda mesh: nn.RowParallelLinear.from_dense(X, mesh, bias=own(mesh, X[:, 0])),
        lambda mesh: nn.ColumnParallelLinear.from_dense(X, mesh)(own(mesh)),
        lambda mesh: dense(X, mesh) + own(mesh),
        lambda mesh: dense(X, mesh) @ own(mesh).T,
        lambda mesh: np.concatenate([dense(X, mesh), own(mesh)]),
        lambda mesh: dense(X, mesh)[own(mesh, np.arange(4))],
        lambda mesh: dense(X, mesh)[own(mesh, X > 4)],
        lambda mesh: dense(X, mesh).__setitem__(own(mesh, np.arange(4)), X),
        lambda mesh: dense(X, mesh).__setitem__(..., own(mesh)),
        lambda mesh: np.repeat(dense(X, mesh), own(mesh, np.arange(4)), 0),
        lambda mesh: dense(X, mesh, requires_grad=True).backward(own(mesh)),
    ],
)
def test_an_array_that_differs_between_ranks_is_refused_on_all_of_them(action):
    [message] = set(errors_of(action, dp=2, tp=2))
    assert "must be the same on every rank" in message
    assert "\n  ranks 0, 1, 3: " in message and "\n  rank 2: " in message


def test_from_local_compares_only_the_ranks_that_are_said_to_hold_copies():
    def by_replica(mesh, placements):
        return ParallelTensor.from_local(np.array([mesh.coords["dp"]]), mesh, placements)

    sharded = on_mesh(lambda mesh: by_replica(mesh, {"dp": Shard(0)}).to_dense(), dp=2, tp=2)
    assert sharded[3].tolist() == [0, 1]
    [message] = set(errors_of(lambda mesh: by_replica(mesh, {"tp": Shard(0)}), dp=2, tp=2))
    assert "replicated along dp, but on rank 2 it differs from rank 0's" in message


def test_equal_arrays_pass_in_any_memory_and_are_no_calls_of_the_programs():
    def program(mesh):
        before = mesh.comm.stats()
        array = np.where(X > 9, np.nan, X)
        dense(np.asfortranarray(array) if mesh.comm.rank else array, mesh)
        padded = np.full(32, mesh.comm.rank, np.uint8).view(np.longdouble)
        np.add(np.longdouble(1), np.zeros(len(padded)), out=padded)
        dense(padded, mesh)
        return mesh.comm.stats().calls == before.calls

    assert on_mesh(program, tp=2) == [True, True]


def test_pipeline_stages_may_make_different_tensors():
    def program(mesh):
        stage = mesh.coords["pp"]
        return [float((dense(stage, mesh) + np.ones(1)).sum()) for _ in range(1 + stage)]

    assert on_mesh(program, pp=2, tp=2) == [[1], [1], [2, 2], [2, 2]]


def test_a_rank_that_makes_a_tensor_alone_is_told_why_it_cannot():
    with pytest.raises(Ref3dError, match="all of them must run that line"):
        on_mesh(lambda mesh: mesh.comm.rank or dense(X, mesh).shape, tp=2)


@pytest.mark.parametrize(
    "f",
    [np.trace, np.diag, lambda x: np.diag(x[0]), lambda x: np.take_along_axis(x, x.argsort(), 1)],
)
def test_one_rank_may_call_a_function_that_makes_arrays_of_its_own(f):
    def program(mesh):
        x = dense(X, mesh)
        return mesh.comm.rank or f(x).local

    np.testing.assert_array_equal(on_mesh(program, tp=2)[0], f(X))


# local_map


@ref3d.local_map(inputs=[{"tp": Shard(0)}], output={})
def forgets_the_sum(mesh, x):
    return x.sum()


def test_a_local_map_that_forgets_its_all_reduce_is_refused_at_its_first_call():
    [message] = set(errors_of(lambda mesh: forgets_the_sum(dense([1.0, 5.0], mesh)), dp=2, tp=2))
    assert "the output of forgets_the_sum is said to be replicated along dp and tp" in message
    assert "on ranks 1, 3 it differs from rank 0's" in message


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_a_local_maps_copies_may_differ_by_rounding_alone(dtype):
    @ref3d.local_map(inputs=[{}], output=[{"tp": Shard(0)}, {}])
    def rounded(mesh, x, *, steps):
        values = x.local
        for _ in range(steps * mesh.coords["tp"]):
            values = np.nextafter(values, values + values)
        return x, values

    def program(mesh):
        x = dense([1.0, 0.0, np.inf, np.nan], mesh).astype(dtype)
        with np.errstate(all="ignore"):
            rounded(x, steps=2)
            with pytest.raises(Ref3dError, match="output 1 of rounded_far"):
                ref3d.local_map([{}], [{}, {}])(rounded_far)(x)

    def rounded_far(mesh, x):
        return x, x * (1 + mesh.coords["tp"] / 2)

    on_mesh(program, tp=2)


@pytest.mark.parametrize("values", [[5, 5.03125], [[5, 1], [5.25, 1]]])
def test_16_bits_do_not_hide_a_forgotten_all_reduce(values):
    first_row = ref3d.local_map([{"tp": Shard(0)}], {})(lambda mesh, x: x[0])
    [message] = set(errors_of(lambda mesh: first_row(dense(values, mesh).astype("bfloat16")), tp=2))
    assert "said to be replicated along tp" in message


def test_dropout_inside_a_local_map_is_refused():
    drops = ref3d.local_map([{}], {})(lambda mesh, x: nn.Dropout(0.5)(x))
    with pytest.raises(Ref3dError, match="would change with the layout"):
        drops(dense(X, Mesh()))


# In a training step


class Layer(nn.Module):
    def __init__(self, mesh, code):
        self.w = nn.Parameter.full((3,), 1, mesh, dtype=np.float64)
        self.code = code

    def forward(self, x):
        return self.code(x * self.w)


def train(comm, codes, layout, steps):
    layers = lambda mesh: [Layer(mesh, code) for code in codes]  # noqa: E731
    loss = lambda y, targets: ((y - targets) ** 2).mean()  # noqa: E731
    trainer = Trainer(comm, layers, loss, layout=layout, optimizer=SGD(1e-4))
    for _ in range(steps):
        trainer.step(X, X)
        yield trainer


def test_a_layer_that_adds_unseeded_noise_is_refused_at_the_first_step():
    def program(comm):
        noisy = lambda x: x + np.random.default_rng(comm.rank).normal(size=3)  # noqa: E731
        next(train(comm, [abs, noisy], Layout(pp=2, dp=2), 1))

    with pytest.raises(RankError, match="must be the same on every rank"):
        ref3d.launch(program, 4, backend="threads")


@pytest.mark.parametrize(
    "use",
    [lambda x, n: x * n, lambda x, n: x / np.float32(n), lambda x, n: x + np.full_like(x, n)],
)
def test_a_step_refuses_a_number_that_differs_within_a_stage_and_changes_no_weight(use):
    def program(comm):
        own = 2.5 if comm.rank == 3 else 1.5
        layers = lambda mesh: [Layer(mesh, lambda x: x * 3), Layer(mesh, lambda x: use(x, own))]  # noqa: E731
        trainer = Trainer(comm, layers, lambda y, _: y.mean(), layout=Layout(pp=2, tp=2))
        with pytest.raises(Ref3dError, match=r"rank 2 has 1.5 in .* where rank 3 has 2.5"):
            trainer.step(X, X)
        return [w.tolist() for w in trainer.dense_weights().values()]

    assert ref3d.launch(program, 4, backend="threads") == [[[1, 1, 1]] * 2] * 4


def test_only_a_few_training_steps_compare_anything(monkeypatch):
    compared = []
    compare = Communicator.compare

    def counting(comm, *args):
        compared.append(comm.members[comm.rank])
        return compare(comm, *args)

    monkeypatch.setattr(Communicator, "compare", counting)
    monkeypatch.setattr(agreement, "EVERY", 5)
    passes = ref3d.local_map([{}], {})(lambda mesh, x: x)

    def program(comm):
        codes = [lambda x: x + np.ones(3), lambda x: passes(passes(x))]
        steps = train(comm, codes, Layout(pp=2, tp=2), 7)
        return (np.diff([0, *(compared.count(comm.rank) for _ in steps)]) > 0).tolist()

    assert ref3d.launch(program, 4, backend="threads") == [[1, 1, 0, 0, 1, 0, 0]] * 4
