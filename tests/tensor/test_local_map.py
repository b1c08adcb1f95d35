"""Hand-written collectives have the gradients of the function that they compute."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from local_matmuls import (
    COLUMNS,
    MATMULS,
    ROWS,
    all_on_the_last_rank,
    gathered,
    halo,
    round_a_ring,
    row_parallel,
)
from support import examples, on_mesh

import ref3d
from ref3d import ParallelTensor, Partial, RankError, Ref3dError, Shard, local_map, nn
from ref3d.testing import DifferenceError, Sharded, assert_matches_dense, assert_trains_like_dense
from ref3d.testing.strategies import layouts, meshes, sharded_arrays
from ref3d.training import BATCH_AXES, SGD, Layout

dense = ParallelTensor.from_dense


@pytest.mark.parametrize("matmul", MATMULS)
@examples(12)
@given(data=st.data(), sizes=st.tuples(*[st.integers(0, 5)] * 3), order_seed=st.integers(0, 9))
def test_every_way_to_multiply_equals_numpy(matmul, data, sizes, order_seed):
    x = data.draw(sharded_arrays(sizes[:2]))
    w = data.draw(sharded_arrays(sizes[1:]))
    assert_matches_dense(matmul, x, w, reference=np.matmul, order_seed=order_seed, terms=100)


@pytest.mark.parametrize("matmul", MATMULS)
def test_on_a_mesh_of_one_rank_it_is_its_own_dense_twin(matmul):
    x = dense([[1.0, 2.0]], ref3d.Mesh(), requires_grad=True)
    y = matmul(x, np.array([[3.0], [4.0]]))
    y.backward()
    assert (y.item(), x.grad.to_dense().tolist()) == (11, [[3, 4]])


def test_a_replicated_outputs_gradient_enters_once_and_a_replicated_inputs_is_partial(backend):
    @local_map(inputs=[{}], output={})
    def double(mesh, x):
        return 2 * x

    def program(mesh):
        x = dense(1.0, mesh, requires_grad=True)
        double(x).backward()
        return x.grad.placements, x.grad.item()

    assert on_mesh(program, backend, tp=3) == [({"tp": Partial()}, 2)] * 3


@local_map(inputs=[ROWS, None], output=[ROWS, {}, {}])
def softmax_of_rows(mesh, x, temperature, *, shift):
    tp = mesh.group("tp")
    top = tp.all_reduce(np.max(x, 0, initial=-np.inf), "max")
    exps = np.exp((x - top) / temperature)
    return exps / tp.all_reduce(exps.sum(0)), top + shift, tp.all_reduce(len(x))


@examples(15)
@given(sharded_arrays((3, 2), meshes(max_ranks=5)))
def test_several_results_plain_arguments_and_the_gradient_of_a_maximum(x):
    def reference(x):
        return np.exp(x / 2) / np.exp(x / 2).sum(0), x.max(0) + 1, np.array(3)

    assert_matches_dense(lambda x: softmax_of_rows(x, 2, shift=1), x, reference=reference)


def test_backward_runs_on_a_rank_that_has_ignored_what_it_received():
    @local_map(inputs=[ROWS], output=ROWS)
    def plus_previous(mesh, x):
        tp = mesh.group("tp")
        outgoing = np.zeros(1) if tp.rank == tp.size - 1 else x
        previous = tp.sendrecv(outgoing, (tp.rank + 1) % tp.size, (tp.rank - 1) % tp.size)
        everything = tp.all_gather(x)
        return [x + 0 * everything[0], x + previous, previous][tp.rank]

    def gradient(mesh):
        leaf = dense([1.0, 2.0, 4.0], mesh, ROWS, requires_grad=True)
        y = plus_previous(leaf)
        y.backward([1.0, 10.0, 100.0])
        return y.to_dense().tolist(), leaf.grad.to_dense().tolist()

    assert on_mesh(gradient, tp=3) == [([1, 3, 2], [11, 110, 0])] * 3


@pytest.mark.parametrize("tp", [1, 2, 3])
def test_transfers_that_are_under_way_together_and_waited_for_in_any_order(tp):
    x = Sharded.random((7,), ROWS, mesh={"tp": tp})
    assert_matches_dense(halo, x, reference=lambda x: 2 * np.roll(x, 1) + 3 * np.roll(x, -1))


def test_a_method_can_be_mapped_and_may_name_the_batchs_axes_together():
    batch = {BATCH_AXES: Shard(0)}

    class Rows:
        factor = 10

        @local_map([batch], batch)
        def count(self, mesh, x):
            return x * len(x) * self.factor + mesh.group("dp_replicate").size

    def counted(mesh):
        return Rows().count(dense(np.ones(4), mesh)).to_dense()[0]

    layouts = Layout(), Layout(ep=2), Layout(dp_replicate=2, dp=2)
    assert [on_mesh(counted, **each.mesh_shape)[0] for each in layouts] == [41, 21, 12]


def test_what_needs_no_gradient_is_not_sent_back():
    def program(mesh):
        w = dense(np.ones((2, 2)), mesh, COLUMNS, requires_grad=True)
        y = gathered(dense(np.ones((2, 2)), mesh, ROWS), w)
        z = round_a_ring(dense(np.ones((2, 2)), mesh, ROWS), w)
        before = mesh.comm.stats()
        (y + z).sum().backward()
        return (mesh.comm.stats() - before).calls

    assert on_mesh(program, tp=2) == [{}] * 2


class Wide(nn.Module):
    """A layer whose weight is replicated on tp, and one whose weight is cut."""

    def __init__(self, mesh, matmul):
        self.gain = nn.Parameter.normal((4, 4), mesh, dtype="float64")
        self.weight = nn.Parameter.normal((4, 4), mesh, ROWS, std=0.5, dtype="float64")
        self.matmul = matmul

    def forward(self, x):
        return np.tanh(self.matmul(all_on_the_last_rank(x, self.gain), self.weight))


def squared_error(outputs, targets):
    return np.mean((outputs - targets) ** 2)


@examples(8)
@given(layouts(3), st.lists(st.sampled_from(MATMULS), min_size=3, max_size=3))
def test_it_trains_like_dense_under_any_layout(layout, matmuls):
    batches = np.random.default_rng(0).normal(size=(2, 2, 5, 4))
    layers = lambda mesh: [Wide(mesh, matmul) for matmul in matmuls]  # noqa: E731
    assert_trains_like_dense(layers, squared_error, batches, layout, optimizer=SGD(0.1), clip=0.5)


@local_map(inputs=[COLUMNS, ROWS], output={})
def forgets_the_sum(mesh, x, w):
    return x @ w


def test_the_kit_catches_a_wrong_claim_on_a_later_stage_of_a_trainer():
    def layers(mesh):
        return [Wide(mesh, row_parallel), Wide(mesh, forgets_the_sum)]

    batches = np.random.default_rng(0).normal(size=(1, 2, 5, 4))
    with pytest.raises(DifferenceError, match="forgets_the_sum is said to be replicated") as caught:
        assert_trains_like_dense(layers, squared_error, batches, Layout(pp=2, tp=2))
    assert caught.value.ranks == [2, 3]


def test_the_kit_catches_a_wrong_claim_where_it_is_made():
    def sliced_afterwards(x, w):
        return forgets_the_sum(x, w).redistribute(ROWS)

    x, w = Sharded.random((4, 5), COLUMNS), Sharded.random((5, 3), ROWS)
    with pytest.raises(DifferenceError, match="on ranks 1, 2 it differs from rank 0's") as caught:
        assert_matches_dense(sliced_afterwards, x, w, mesh={"dp": 1, "tp": 3})
    error = caught.value
    assert (error.tensor, error.pattern) == ("the output of forgets_the_sum", "replicas")
    assert error.ranks == [0, 1, 2]
    assert "disagree along tp" in str(error)


def test_ranks_along_pp_take_part_only_if_the_placements_name_it():
    def total(mesh, x):
        return mesh.group("pp").all_reduce(x)

    x = Sharded.random((4,), mesh={"pp": 2})
    assert_matches_dense(local_map([{"pp": Partial()}], {})(total), x, reference=lambda x: x)
    with pytest.raises(RankError, match="name it in the placements"):
        assert_matches_dense(local_map([{}], {})(total), x)


def mapped(function, inputs=(ROWS,), output=ROWS):
    return local_map(inputs, output)(function)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: local_map(ROWS, ROWS), "takes a list"),
        (lambda x: local_map([Shard(0)], ROWS), "takes a list"),
        (lambda x: row_parallel(x), "takes 2 inputs"),
        (lambda x: row_parallel(np.ones(1), np.ones(1)), "at least one is a ParallelTensor"),
        (lambda x: mapped(lambda m, y: y, [None])(x), "input 0 of <lambda> needs placements"),
        (lambda x: mapped(lambda m, y: y, [{"pt": Shard(0)}])(x), "no axis 'pt'"),
        (lambda x: mapped(lambda m, y: y * x)(x), "only as its inputs"),
        (lambda x: mapped(lambda m, y: x)(x), "as one of its inputs"),
        (lambda x: mapped(lambda m, y: mapped(lambda m, z: z)(y))(x), "inside another local_map"),
        (lambda x: mapped(lambda m, y: y.sum().backward())(x), "return it as an output"),
        (lambda x: row_parallel([x, x], x), "input 0 of row_parallel is a list"),
        (lambda x: mapped(lambda m, y: None)(x), "must return one tensor"),
        (lambda x: mapped(lambda m, y: (y, y))(x), "`output` is a list"),
        (lambda x: mapped(lambda m, y: y, output={})(x), r"\(2,\), \(1,\) do not tile"),
        (lambda x: mapped(lambda m, y: m.group("tp").reduce_scatter(y, op="max"))(x), "detach"),
        (lambda x: mapped(lambda m, y: ParallelTensor.zeros(1, m))(x), "made on x.mesh"),
    ],
)
def test_mistakes_are_explained(action, message):
    def program(mesh):
        with pytest.raises(Ref3dError, match=message):
            action(dense(np.ones(3), mesh, ROWS, requires_grad=True))
        return True

    assert on_mesh(program, tp=2) == [True, True]
