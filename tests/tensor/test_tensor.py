import numpy as np
import pytest
from hypothesis import given
from support import examples, on_mesh

import ref3d
from ref3d import Mesh, ParallelTensor, Partial, RankError, Ref3dError, Replicate, Shard, custom_op
from ref3d.tensor.random import Field
from ref3d.testing import Sharded, assert_matches_dense
from ref3d.testing.strategies import shapes, sharded_arrays

dense = ParallelTensor.from_dense
ROWS = {"tp": Shard(0)}


def test_the_last_axis_varies_fastest():
    def neighbours(mesh):
        return mesh.coords, *(mesh.group(a).all_gather(mesh.comm.rank).tolist() for a in mesh.shape)

    assert on_mesh(neighbours, dp=2, tp=3)[4] == ({"dp": 1, "tp": 1}, [1, 4], [3, 4, 5])


def test_a_tensor_works_at_a_prompt_with_no_mesh():
    x = dense([[1.0, 2.0]], requires_grad=True)
    (x @ x.T).backward()
    assert x.grad.to_dense().tolist() == [[2, 4]]


def test_repr_shows_the_global_shape_placements_and_own_slice():
    texts = on_mesh(lambda m: repr(ParallelTensor.zeros((5, 3), m, ROWS)), dp=1, tp=2)
    assert texts[1] == (
        "ParallelTensor(shape=(5, 3), dtype=float64, "
        "placements={'dp': Replicate(), 'tp': Shard(0)}, rank 1 holds [3:5, 0:3])"
    )


@pytest.mark.parametrize("tp", [2, 5])
def test_a_mean_weighs_unequal_and_empty_shards_by_their_size(tp):
    x = np.arange(12.0).reshape(3, 4)
    assert on_mesh(lambda m: dense(x, m, ROWS).mean().to_dense(), tp=tp) == [5.5] * tp


@pytest.mark.parametrize(
    ("rows", "axes"),
    [([3, 3, 3, 1], {"tp": 4}), ([1, 3], {"tp": 2}), ([3, 3, 3, 1], {"a": 2, "b": 2})],
)
def test_from_local_finds_the_true_shape_and_offsets(rows, axes):
    def program(mesh):
        local = np.full((rows[mesh.comm.rank], 2), mesh.comm.rank)
        x = ParallelTensor.from_local(local, mesh, dict.fromkeys(axes, Shard(0)))
        return x.shape, x.slices[0].start, x.to_dense()[:, 0].tolist()

    for rank, seen in enumerate(on_mesh(program, **axes)):
        assert seen == (
            (sum(rows), 2),
            sum(rows[:rank]),
            np.repeat(range(len(rows)), rows).tolist(),
        )


def test_from_local_refuses_shards_that_do_not_tile():
    with pytest.raises(RankError, match=r"\(2, 1\), \(2, 2\) do not tile"):
        on_mesh(lambda m: ParallelTensor.from_local(np.ones((2, m.comm.rank + 1)), m, ROWS), tp=2)


def test_a_pending_sum_is_not_treated_as_a_value():
    def program(mesh):
        terms = ParallelTensor.from_local([3.0, -2.0][mesh.comm.rank], mesh, {"tp": Partial()})
        total = dense(np.arange(10), mesh, ROWS).sum()
        return total.placements["tp"], (total + 10).to_dense(), terms.abs().to_dense()

    assert on_mesh(program, tp=2) == [(Partial(), 55, 1)] * 2


def test_small_integer_terms_are_summed_before_they_are_widened():
    def program(mesh):
        x = ParallelTensor.from_local(np.int8([100]), mesh, {"tp": Partial()})
        return x.to_dense()[0], x.sum().to_dense(), (x * 1.0).to_dense()[0]

    assert on_mesh(program, tp=2)[0] == (-56, -56, -56)


def test_ties_share_the_gradient_of_max_and_nan_wins():
    def program(mesh):
        x = dense([1.0, 4.0, 4.0], mesh, ROWS, requires_grad=True)
        x.max().backward()
        odd = dense([9.0, np.nan, np.nan], mesh, ROWS)
        return x.grad.to_dense().tolist(), odd.argmax().to_dense(), np.isnan(odd.max().to_dense())

    assert on_mesh(program, tp=4)[0] == ([0, 0.5, 0.5], 1, True)


def test_gradients_accumulate_and_share_no_memory():
    a, b = dense([1.0], requires_grad=True), dense([1.0], requires_grad=True)
    (a + b).backward()
    a.grad.local[...] = 1
    (a * 2).backward()
    a.grad.local[...] *= 10
    assert (a.grad.to_dense(), b.grad.to_dense()) == (30, 1)
    a.grad = None
    assert a.grad is None


def test_tensors_do_not_alias_the_arrays_that_they_come_from_or_give_out():
    array = np.ones(2)
    x = dense(array)
    array[0] = x.to_dense()[1] = 5
    assert x.to_dense().tolist() == [1, 1]


def test_powers_at_zero_have_finite_gradients():
    x = dense([0.0, 2.0], requires_grad=True)
    (x**0 + x**2 + 0.0 ** (x + 1)).sum().backward()
    assert x.grad.to_dense().tolist() == [0, 4]


def test_a_weights_gradient_stays_partial_through_views_and_casts():
    def program(mesh):
        w = dense(np.ones((3, 2), np.float32), mesh, requires_grad=True)
        (
            dense(np.ones((4, 2)), mesh, {"dp": Shard(0)}) @ w.astype("float64")[:2].T
        ).sum().backward()
        calls = [call for call, _ in mesh.comm.stats().calls]
        return calls, w.grad.placements, w.grad.dtype, w.grad.to_dense()[:, 0].tolist()

    assert on_mesh(program, dp=2)[0] == (["Mesh"], {"dp": Partial()}, np.float32, [4, 4, 0])


def test_operands_that_do_not_fit_move_the_cheaper_one():
    def program(mesh):
        big, small = dense(np.ones((40, 4)), mesh, ROWS), dense(np.ones((4, 2)), mesh, ROWS)
        return (big @ small).placements, mesh.comm.stats().bytes_sent

    assert on_mesh(program, tp=2)[0] == (ROWS, {("all_gather", "tp"): 2 * 2 * 8})


def test_explicit_refuses_a_hidden_collective_and_gives_the_call_that_fixes_it():
    def program(mesh):
        x = dense(np.ones((4, 4)), mesh, ROWS)
        with ref3d.explicit():
            with pytest.raises(Ref3dError) as caught:
                x.softmax(0)
            x.redistribute({"tp": Replicate()}).softmax(0) + x  # slicing is free
        return str(caught.value), x.softmax(0).to_dense()[0, 0]

    message, outside = on_mesh(program, tp=2)[0]
    assert "hidden all_gather" in message
    assert "laid out as (4, 4) {'tp': Shard(0)}" in message
    assert ".redistribute({'tp': Replicate()})" in message
    assert outside == 0.25


def test_no_grad_records_nothing():
    with ref3d.no_grad():
        assert not (dense(1.0, requires_grad=True) * 2).requires_grad


def test_summa_sends_panels_and_never_gathers():
    def program(mesh):
        a, b = (dense(np.ones((6, 6)), mesh, {"r": Shard(0), "c": Shard(1)}) for _ in "ab")
        return ref3d.summa(a, b).local.shape, mesh.comm.stats().calls

    calls = {("Mesh", "world"): 1, ("broadcast", "r"): 4, ("broadcast", "c"): 4}
    assert on_mesh(program, r=2, c=3) == [((3, 2), calls)] * 6


@custom_op("... n, n -> ...", combined="n")
def log_weighted_sum(x, w, *, ctx):
    total = ctx.comm.all_reduce(np.exp(x) @ w**2)
    return np.log(total), {"total": total}


@log_weighted_sum.gradient("x")
def _(g, x, w, total):
    return (g / total)[..., None] * np.exp(x) * w**2


@log_weighted_sum.gradient("w")
def _(g, x, w, total):
    return (g / total)[..., None] * np.exp(x) * 2 * w


@examples(40)
@given(sharded_arrays((3, 2, 4)), sharded_arrays((4,)))
def test_a_custom_op_with_its_own_communication(x, w):
    assert_matches_dense(log_weighted_sum, x, w, reference=lambda x, w: np.log(np.exp(x) @ w**2))


def test_a_gradient_may_ask_for_an_option_that_is_a_dtype():
    @custom_op("... -> ...")
    def through(x, *, via):
        return x.astype(via).astype(x.dtype)

    through.gradient("x")(lambda g, via: g.astype(via))
    x = dense([1.0], requires_grad=True)
    through(x, via=np.dtype("float16")).backward([0.1])
    assert x.grad.item() == float(np.float16(0.1))


def test_a_custom_op_may_make_a_new_dim_and_keeps_absent_dims_whole():
    @custom_op("rows columns -> rows two")
    def extremes(x):
        return np.stack([x.min(1), x.max(1)], 1)

    x = Sharded.random((5, 4), {"dp": Shard(0), "tp": Shard(1)}, mesh={"dp": 2, "tp": 2})
    assert_matches_dense(extremes, x, reference=lambda x: np.sort(x)[:, [0, -1]], gradients=False)


@examples(50)
@given(sharded_arrays(shapes(0, 4, 0), partial=False))
def test_random_shards_are_parts_of_one_global_array(x):
    def draw(slices):
        return Field(("key", 1), x.array.shape, slices).normal(np, np.float64, 1)

    whole = draw(tuple(slice(0, n) for n in x.array.shape))
    for slices in on_mesh(lambda mesh: x._on(mesh).slices, **x.mesh):
        assert np.array_equal(draw(slices), whole[slices])


def test_random_values_have_their_distribution_and_keys_are_independent():
    a, b = (Field(key, (400, 500), (slice(0, 400), slice(0, 500))) for key in (0, 1))
    x, y = a.normal(np, np.float64, 2), b.normal(np, np.float64, 2)
    assert x.mean() == pytest.approx(0, abs=0.02)
    assert x.std() == pytest.approx(2, abs=0.02)
    assert np.mean(abs(x) > 4) == pytest.approx(0.0455, abs=0.002)
    assert max(abs(np.mean(x * other)) for other in (y, np.roll(x, 1, 0), np.roll(x, 1, 1))) < 0.04
    assert a.keep(np, 0.3).mean() == pytest.approx(0.7, abs=0.004)


def twice(y):
    y.backward()
    y.backward()


@pytest.mark.parametrize(
    ("action", "kind", "message"),
    [
        (lambda x: x @ x, ValueError, r"matmul: the shapes a=\(2, 3\), b=\(2, 3\)"),
        (lambda x: x + x.T, ValueError, "must broadcast"),
        (lambda x: x + "a", TypeError, "holds numbers"),
        (lambda x: x - x.grad, TypeError, "an operand is None"),
        (lambda x: x.__isub__(1), ValueError, "no_grad"),
        (lambda x: (setattr(x, "local", np.ones(1)), x.to_dense()), ValueError, "part is"),
        (lambda x: x[2], IndexError, "index 2 is out of range"),
        (lambda x: x[0, 0, 0], IndexError, "too many indices"),
        (lambda x: x[[0.5]], TypeError, "not float64"),
        (lambda x: x[::0], ValueError, "cannot be zero"),
        (lambda x: x.narrow(1, 2, 2), IndexError, "within its 3"),
        (lambda x: x.sum(2), IndexError, "use -2 to 1"),
        (lambda x: x.transpose((0, 0)), ValueError, "twice"),
        (lambda x: x.reshape(4, -1), ValueError, "multiply to 6"),
        (lambda x: x[:0].max(), ValueError, "empty dim"),
        (lambda x: x.backward(), ValueError, r"\.sum\(\)\.backward"),
        (lambda x: x.detach().sum().backward(), ValueError, "requires_grad=True"),
        (lambda x: twice(x.sum()), ValueError, "already run"),
        (lambda x: np.asarray(x), TypeError, "to_dense"),
        (lambda x: dense([1], requires_grad=True), TypeError, "only floats"),
        (lambda x: x + dense(1.0, Mesh(None, tp=1)), ValueError, "two meshes"),
        (lambda x: Mesh(None, tp=2), ValueError, "has 2 ranks, but comm has 1"),
        (lambda x: custom_op("... -> ...")(lambda x: x)(x), ValueError, "has no gradient"),
        (lambda x: custom_op("... -> ...")(lambda x: x.T)(x), ValueError, "returned shape"),
        (lambda x: custom_op("mk,kn"), ValueError, "cannot read the rule"),
        (lambda x: custom_op("m k -> m", summed="m"), ValueError, "choose from k"),
        (
            custom_op("... -> ...")(lambda x, *, ctx: ctx.require(True, "no")),
            TypeError,
            "an exception",
        ),
    ],
)
def test_mistakes_raise_our_error_and_the_matching_builtin(action, kind, message):
    with pytest.raises(kind, match=message) as caught:
        action(dense(np.ones((2, 3)), requires_grad=True))
    assert isinstance(caught.value, Ref3dError)


def test_a_weight_can_be_updated_in_place_with_its_partial_gradient():
    def program(mesh):
        w = weight = dense([1.0], mesh, requires_grad=True)
        total = (dense([1.0, 2.0], mesh, ROWS) * w).sum()
        total += 1
        total.backward()
        with ref3d.no_grad():
            w -= 0.5 * w.grad
        return w is weight, w.requires_grad, w.local.item(), w.redistribute(ROWS).grad

    assert on_mesh(program, tp=2) == [(True, True, -0.5, None)] * 2
