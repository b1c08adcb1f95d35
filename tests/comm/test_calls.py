import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import examples

import ref3d
from ref3d import RankError, Ref3dError
from ref3d.backends.threads import ThreadTransport
from ref3d.comm import direct
from ref3d.comm.algorithms import ALGORITHMS
from ref3d.testing import assert_backend_conforms


def test_the_backend_conforms(backend):
    assert_backend_conforms(backend, world_sizes=(1, 2, 3) if backend == "shm" else (1, 2, 5))


def threads(fn, size, **options):
    return ref3d.launch(fn, size, backend="threads", **options)


def using(comm, name, node_size=2):
    return comm.using(name, node_size=node_size if name == "hierarchical" else None)


@examples(80)
@given(
    st.sampled_from(ALGORITHMS),
    st.integers(1, 9),
    st.integers(1, 5),
    st.integers(0, 40),
    st.sampled_from(["sum", "avg", "max", "min"]),
    st.integers(0, 99),
)
def test_every_algorithm_reduces_on_any_ranks_to_the_same_bits(name, size, node, length, op, order):
    terms = np.random.default_rng(length).standard_normal((size, length))

    def program(comm):
        shuffled = using(comm, name, node).split(0, key=(comm.rank * 5) % 7)
        return shuffled.all_reduce(terms[comm.rank], op)

    results = threads(program, size, order_seed=order)
    expected = getattr(terms, {"avg": "mean"}.get(op, op))(0)
    np.testing.assert_allclose(results[0], expected, rtol=1e-12, atol=1e-14)
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize("n", [2, 4, 8])
def test_bytes_sent_are_the_textbook_ones(name, n):
    x = np.ones(240)

    def program(comm):
        comm = using(comm, name)
        comm.all_reduce(x), comm.all_gather(comm.reduce_scatter(x))
        return comm.stats().bytes_sent

    for sent in threads(program, n):
        assert sent["all_reduce", "world"] == 2 * x.nbytes * (n - 1) / n
        assert (
            sent["all_gather", "world"] == sent["reduce_scatter", "world"] == x.nbytes * (n - 1) / n
        )


@pytest.mark.parametrize(
    ("name", "partners"),
    [
        ("direct", [1, 2, 3, 4, 5, 6, 7] * 2),
        ("ring", [1] * 14),
        ("tree", [4, 2, 1, 1, 2, 4]),
        ("hierarchical", [1, 1, 1, 4, 4, 1, 1, 1]),
    ],
)
def test_each_algorithm_really_takes_its_own_route(name, partners, monkeypatch):
    payloads, send = [], ThreadTransport.send

    def spy(self, dst, tag, data, head=b""):
        payloads.extend([dst] if self.rank == 0 and len(data) else [])
        return send(self, dst, tag, data, head)

    monkeypatch.setattr(ThreadTransport, "send", spy)
    threads(lambda comm: using(comm, name, 4).all_reduce(np.ones(64)), 8)
    assert payloads == partners


def test_direct_reduction_is_in_rank_order_across_blocks(monkeypatch):
    monkeypatch.setattr(direct, "BLOCK_BYTES", 16)
    terms = np.random.default_rng(0).standard_normal((3, 50)).astype(np.float32)
    for result in threads(lambda comm: comm.all_reduce(terms[comm.rank]), 3):
        assert np.array_equal(result, (terms[0] + terms[1]) + terms[2])


def test_16_bit_terms_add_up_in_32_bits_and_average_without_overflow():
    terms = np.array([2048, 1, 1, 1, 1], np.float16)
    assert threads(lambda comm: comm.all_reduce(terms[comm.rank]), 5)[0] == 2052
    assert threads(lambda comm: comm.all_reduce(np.float16(60000), "avg"), 2)[0] == 60000


@pytest.mark.parametrize("dtype", ["U3", "datetime64[s]", ">i4", [("a", "i1"), ("b", "f8")]])
def test_arrays_of_any_plain_dtype_can_be_moved(dtype):
    x = np.arange(4).astype(dtype)
    for result in threads(lambda comm: comm.all_gather(x[2 * comm.rank :][:2]), 2):
        assert result.dtype == x.dtype
        assert np.array_equal(result, x)


def test_every_call_fills_and_returns_its_out():
    def program(comm):
        x, other = np.arange(4.0) + comm.rank, 1 - comm.rank
        calls = [
            lambda **out: comm.all_reduce(x, **out),
            lambda **out: comm.all_gather(x, **out),
            lambda **out: comm.reduce_scatter(x, **out),
            lambda **out: comm.all_to_all(x, **out),
            lambda **out: comm.broadcast(x, 1, **out),
            lambda **out: comm.scatter(x, **out),
            lambda **out: comm.sendrecv(x, other, other, **out),
        ]
        for call in calls:
            expected = call()
            for out in (np.zeros_like(expected), np.zeros(2 * len(expected))[::2]):
                assert call(out=out) is out
                assert np.array_equal(out, expected)
        return comm.all_reduce(x[:3], out=x[1:])  # it overlaps its input

    assert threads(program, 2)[0].tolist() == [1, 3, 5]


def test_a_call_that_is_never_waited_for_still_serves_the_others(backend):
    def program(comm):
        handle = comm.iall_reduce(np.ones(2_000_000))
        return handle.wait()[-1] if comm.rank else None

    assert ref3d.launch(program, 3, backend=backend) == [None, 3, 3]


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda c: c.all_reduce(np.ones(2), "prod"), ValueError, "choose from sum, avg, max, min"),
        (lambda c: c.all_reduce(np.array(["a"])), TypeError, "reduce numbers"),
        (lambda c: c.broadcast({"a": 1}), TypeError, "not dict"),
        (lambda c: c.send(np.ones(2), 2), ValueError, "use 0 to 1"),
        (lambda c: c.recv(-1), ValueError, "use 0 to 1"),
        (lambda c: c.all_gather(np.ones(2), dim=1), IndexError, "out of range"),
        (lambda c: c.all_reduce(np.ones(2), out=np.ones(3)), ValueError, "out must be"),
        (lambda c: c.reduce_scatter(np.ones(2), sizes=[1, 2]), ValueError, "sum to 2"),
        (lambda c: c.all_to_all([np.ones(1)]), ValueError, "needs 2 arrays"),
        (lambda c: c.using("hierarchical"), ValueError, "needs a node size"),
    ],
)
def test_bad_arguments_name_the_fix(call, kind, message):
    with pytest.raises(RankError, match=message) as caught:
        threads(call, 2)
    assert isinstance(caught.value.__cause__, Ref3dError)
    assert isinstance(caught.value.__cause__, kind)


@pytest.mark.torch
def test_a_pytorch_tensor_is_converted_or_else_refused_with_its_cause():
    import torch

    def program(comm):
        mesh = ref3d.Mesh(comm, dp=2)
        with pytest.raises(Ref3dError, match=r"this Tensor gives none.*detach"):
            comm.all_reduce(torch.ones(2, requires_grad=True))
        with pytest.raises(Ref3dError, match="out must be a numpy array"):
            mesh.group().all_reduce(np.ones(2, np.float32), out=torch.ones(2))
        x = ref3d.ParallelTensor.from_dense(torch.ones(2), mesh) + torch.ones(2)
        return comm.all_reduce(torch.ones(2)).tolist(), x.local.tolist()

    assert threads(program, 2) == [([2, 2], [2, 2])] * 2


def test_lent_messages_survive_an_inbox_that_fills_while_a_rank_is_late():
    """Rank 0 holds rank 1's term, and cannot sum it, while both halves of its inbox fill up."""

    def program(comm):
        x, flood = np.full(3000, 10.0**comm.rank), np.arange(2**19, dtype=np.float64)
        summing = comm.iall_reduce(x) if comm.rank < 2 else None
        if comm.rank == 1:
            for index in range(3):
                comm.send(flood + index, 0)
            comm.send(x, 2)
        elif comm.rank == 0:
            assert all(np.array_equal(comm.recv(1), flood + index) for index in range(3))
        else:
            comm.recv(1)
        return set((summing or comm.iall_reduce(x)).wait())

    assert ref3d.launch(program, 3, backend="shm") == [{111.0}] * 3
