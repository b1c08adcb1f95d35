"""The kit passes what is right, and says what kind of wrong the rest is."""

import textwrap

import numpy as np
import pytest
from hypothesis import find, given, settings
from support import on_mesh, python

from ref3d import ParallelTensor, Partial, Ref3dError, Shard, custom_op
from ref3d.comm import direct
from ref3d.testing import (
    DifferenceError,
    Sharded,
    assert_backend_conforms,
    assert_matches_dense,
    by_hand,
    strategies,
)

ROWS, COLUMNS = {"tp": Shard(0)}, {"tp": Shard(1)}
X, W = Sharded.random((4, 6), COLUMNS), Sharded.random((6, 3), ROWS)


def difference(fn, *inputs, mesh=None, **options):
    with pytest.raises(DifferenceError) as caught:
        assert_matches_dense(fn, *inputs, mesh=mesh or {"tp": 2}, **options)
    return caught.value


def row_parallel(comm, x, w):
    return comm.all_reduce(x @ w)


def row_parallel_backward(comm, g, x, w):
    return g @ w.T, x.T @ g


def forgets_the_sum(comm, x, w):
    return x @ w


def test_right_code_by_hand_passes_with_its_gradients(backend):
    subject = by_hand(row_parallel, backward=row_parallel_backward)
    assert_matches_dense(subject, X, W, mesh={"tp": 4}, reference=np.matmul, backend=backend)
    forward_only = by_hand(forgets_the_sum, {"tp": Partial()})
    assert_matches_dense(forward_only, X, W, mesh={"tp": 4}, gradients=False)
    with pytest.raises(ValueError, match="no gradient was checked"):
        assert_matches_dense(forward_only, X, W, mesh={"tp": 4})


def test_code_by_hand_can_ask_for_the_mesh():
    def forward(comm, x, w, *, mesh):
        return mesh.group("tp").all_reduce(x @ w)

    assert_matches_dense(by_hand(forward), X, W, mesh={"dp": 2, "tp": 2}, gradients=False)


def test_replicas_that_disagree_are_recognised_with_their_likely_cause():
    error = difference(by_hand(forgets_the_sum), X, W, mesh={"dp": 2, "tp": 3})
    assert (error.tensor, error.pattern) == ("the output", "replicas")
    assert "along tp. Their sum is right: an all-reduce is missing" in str(error)


def test_one_stray_replica_is_singled_out_with_its_slice():
    def strays(comm, x):
        x[1, 2:4] += comm.rank == 2
        return x

    error = difference(by_hand(strays), X.array, mesh={"tp": 4})
    assert (error.ranks, error.slices) == ([2], (slice(1, 2), slice(2, 4)))


@pytest.mark.parametrize(
    ("forward", "said"),
    [
        (lambda c, x, w, *, mesh: c.all_reduce(x @ w), "factor of 2 (too large), the size of dp"),
        (
            lambda c, x, w, *, mesh: mesh.group("tp").all_reduce(x @ w, "avg"),
            "factor of 3 (too small), the size of tp",
        ),
    ],
)
def test_a_factor_of_an_axis_size_is_recognised(forward, said):
    error = difference(by_hand(forward), X, W, mesh={"dp": 2, "tp": 3})
    assert error.pattern == "factor"
    assert said in str(error)


def test_permuted_shards_are_recognised():
    def backwards(comm, x):
        return comm.split(0, -comm.rank).all_gather(x, 1)

    assert difference(by_hand(backwards), X).pattern == "permuted"


def test_a_detour_through_float32_is_called_rounding():
    def narrow(comm, x, w):
        return comm.all_reduce((x @ w).astype(np.float32)).astype(np.float64)

    error = difference(by_hand(narrow), X, W)
    assert error.pattern == "rounding"
    assert "only rounding" in str(error)


def test_a_wrong_shard_is_located():
    error = difference(by_hand(lambda comm, x: x + (comm.rank == 1), COLUMNS), X, mesh={"tp": 3})
    assert (error.ranks, error.slices) == ([1], (slice(0, 4), slice(2, 4)))
    assert "on rank 1, in the slice [0:4, 2:4]" in str(error)


@pytest.mark.parametrize("output", [{}, ROWS])
def test_wrong_shapes_are_reported(output):
    assert difference(by_hand(lambda comm, x: x, output), X).pattern == "shape"


def test_a_wrong_gradient_is_named_after_its_input():
    def backward(comm, g, x, w):
        return g @ w.T, comm.size * x.T @ g

    error = difference(by_hand(row_parallel, backward=backward), X, W)
    assert (error.tensor, error.pattern) == ("the gradient of w", "factor")


def test_a_gradient_that_is_wrong_on_one_rank_too_is_caught_by_the_reference():
    cube = custom_op("... -> ...")(lambda x: x**3)
    cube.gradient("x")(lambda g, x: g * 3.01 * x**2)
    assert_matches_dense(cube, X, mesh={"tp": 2})
    assert "finite differences" in str(difference(cube, X, reference=lambda x: x**3))


@pytest.mark.parametrize(
    ("dtype", "caught"),
    [("float64", 1e-12), ("float32", 1e-4), ("float16", 3e-2), ("bfloat16", 2e-1)],
)
def test_the_tolerance_follows_the_dtype(dtype, caught):
    x, w = (Sharded(each.array, each.placements) for each in (X, W))
    x.array, w.array = (ParallelTensor.from_dense(a.array).astype(dtype).local for a in (X, W))
    assert_matches_dense(lambda x, w: x @ w, x, w, mesh={"tp": 3})
    assert difference(lambda x, w: x @ w * (1 + caught * (x.mesh.comm.size > 1)), x, w)


def test_the_tolerance_follows_the_length_of_the_sums():
    def running_total(comm, x):
        return comm.all_reduce(x.cumsum()[-1])

    long = Sharded(np.random.default_rng(0).random(1_000_000, np.float32), ROWS)
    assert_matches_dense(by_hand(running_total), long, mesh={"tp": 7}, gradients=False)
    assert difference(by_hand(running_total), long, mesh={"tp": 7}, terms=1)


def test_cancellation_is_not_mistaken_for_a_bug_nor_a_small_bug_for_cancellation():
    values = np.random.default_rng(0).standard_normal(99)
    centred = Sharded(values - values.mean(), ROWS)
    assert_matches_dense(lambda x: x.sum(), centred, mesh={"tp": 4})
    assert difference(lambda x: x * 1e-20 * x.mesh.comm.size, centred).pattern == "factor"


def test_a_huge_mask_value_hides_nothing():
    def masked(comm, x):
        return np.where([1, 0, 0, 0], np.float32(-1e9), comm.all_reduce(x, "avg"))

    assert difference(by_hand(masked), Sharded(np.ones((2, 4), "f4"), {"tp": Partial()})).slices


def test_a_narrowed_result_a_missing_gradient_and_nan_do_not_pass():
    def narrowed(comm, x, w):
        return comm.all_reduce((x @ w).astype("f2"))

    assert difference(by_hand(narrowed), X, W, reference=np.matmul).tensor == "the output"
    no_gradient = by_hand(lambda comm, x: 2 * x, COLUMNS, backward=lambda comm, g, x: [None])
    assert difference(no_gradient, X, reference=lambda x: 2 * x).tensor == "the gradient of x"
    with pytest.raises(Ref3dError, match="all NaN"):
        assert_matches_dense(lambda x: x * np.nan, X, mesh={"tp": 2})


def test_ties_and_zeros_in_a_partial_input_raise_no_false_alarm():
    x = Sharded([0.1, 0, 0.1, 0.1, 0, -0.3], {"tp": Partial()})
    assert_matches_dense(lambda x: (x.max(), x.argmax(), x.relu()), x, mesh={"tp": 3})


def test_integers_must_be_exact():
    big = Sharded(np.array([2**60, 2**60]), ROWS)
    assert difference(lambda x: x + x.mesh.comm.size, big).tensor == "the output"


def test_the_printed_snippet_reproduces_the_failure():
    error = difference(by_hand(forgets_the_sum), X, Sharded(W.array, ROWS), order_seed=3)
    with pytest.raises(DifferenceError) as again:
        exec(textwrap.dedent(str(error).partition("To reproduce it:")[2]), {})
    assert str(again.value) == str(error)


def test_a_failure_shrinks_to_the_smallest_mesh_and_shape():
    @settings(max_examples=300)
    @given(strategies.sharded_arrays(strategies.shapes(1, 3)))
    def abs_of_terms(x):
        assert_matches_dense(by_hand(lambda comm, x: abs(x), x.placements), x, gradients=False)

    with pytest.raises(DifferenceError) as caught:
        abs_of_terms()
    one_element_on_two_ranks = r"random\(\(1,\), .*Partial.* mesh=.'dp': (1, 'tp': 2|2, 'tp': 1)"
    assert caught.match(one_element_on_two_ranks)


def test_strategies_reach_uneven_empty_and_nested_shards_and_full_3d():
    def sizes(x):
        return [p.sizes for p in x.placements.values() if isinstance(p, Shard) and p.sizes]

    quick = settings(max_examples=2000, phases=["generate"])
    arrays = strategies.sharded_arrays()
    assert find(arrays, lambda x: any(s[0] == 0 < s[-1] for s in sizes(x)), settings=quick)
    assert find(
        arrays, lambda x: any(len(s) > max(x.mesh.values()) for s in sizes(x)), settings=quick
    )
    assert find(
        strategies.layouts(), lambda each: min(each.tp, each.pp, each.dp) > 1, settings=quick
    )


def test_partial_terms_have_mixed_signs_and_the_right_sum():
    terms = np.array(
        on_mesh(lambda m: Sharded(np.arange(50.0), {"tp": Partial()})._on(m).local, tp=3)
    )
    assert ((terms < 0).any(0) & (terms > 0).any(0)).all()
    np.testing.assert_allclose(terms.sum(0), np.arange(50))


def test_the_conformance_suite_fails_a_faulty_backend(monkeypatch):
    reduce = direct.reduce
    monkeypatch.setattr(direct, "reduce", lambda terms, op, out: reduce(terms[:2], op, out))
    with pytest.raises(AssertionError, match=r"fails on 3 ranks.*all_reduce sum gave"):
        assert_backend_conforms("threads", world_sizes=[3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: assert_matches_dense(lambda x: x, X), "which one mesh"),
        (lambda: assert_matches_dense(lambda x: x.local, X, mesh={"tp": 2}), "use by_hand"),
        (
            lambda: assert_matches_dense(lambda x: (x, x), X, mesh={"tp": 2}, reference=abs),
            "dense gives",
        ),
    ],
)
def test_misuse_is_not_a_pass(call, message):
    with pytest.raises(Ref3dError, match=message):
        call()


def test_the_library_and_the_kit_need_neither_pytest_nor_hypothesis():
    script = """if True:
        import sys
        sys.modules.update(pytest=None, hypothesis=None)
        import ref3d, ref3d.cli, ref3d.testing as kit
        kit.assert_matches_dense(lambda x: x * x, kit.Sharded([1.0]), mesh={"tp": 2})
        print("passed")
    """
    assert python("-c", script).stdout == "passed\n"
