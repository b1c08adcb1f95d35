"""Checks `my_covariance(x)`: its value, its placement, and that more rows cost no more bytes."""

import numpy as np
from lesson import Wrong

import ref3d
from ref3d import Mesh, ParallelTensor, Replicate, Shard

RANKS = 3


def check(answer):
    few, many = (bytes_for(answer, rows) for rows in (20, 200))
    if many.total() > few.total():
        (call, _), _ = (many - few).most_common(1)[0]
        raise Wrong(
            f"the numbers are right, but a rank sends {few.total()} bytes for 20 rows and "
            f"{many.total()} for 200, because of {call}. Leave the rows where they are. A sum over "
            "them is Partial and small, so redistribute that. `with ref3d.explicit():` finds "
            "any op that sends by itself."
        )


def bytes_for(answer, rows):
    """Check the result for so many rows, and return what rank 0 sent."""
    x = np.random.default_rng(0).normal(size=(rows, 3)) + np.linspace(1, 5, rows)[:, None]
    results = ref3d.launch(run, RANKS, args=(answer, x), backend="threads", device="cpu")
    for kind, placement, values, _ in results:
        if placement is None:
            raise Wrong(f"return a ParallelTensor, not {kind}. You need no .local or to_dense().")
        check_values(values, x)
        if placement != Replicate():
            raise Wrong(
                f"the value is right, but it is {placement} on tp, so no rank can read it yet. "
                "Redistribute it to Replicate()."
            )
    return results[0][-1]


def run(comm, answer, x):
    result = answer(ParallelTensor.from_dense(x, Mesh(comm, tp=RANKS), {"tp": Shard(0)}))
    sent = comm.stats().bytes_sent
    if not isinstance(result, ParallelTensor):
        return type(result).__name__, None, None, sent
    return None, result.placements.get("tp", Replicate()), result.to_dense(), sent


def check_values(values, x):
    if values.shape != (3, 3):
        raise Wrong(f"the result has shape {values.shape}, not (3, 3). Multiply over the rows.")
    expected = np.cov(x.T, bias=True)
    if np.allclose(values, expected):
        return
    shards = np.array_split(x, RANKS)
    apart = np.concatenate([shard - shard.mean(0) for shard in shards])
    mistakes = [
        (x.T @ x / len(x), "the columns' means were not subtracted."),
        (
            apart.T @ apart / len(x),
            "each rank subtracted its own rows' mean. Use that of all rows.",
        ),
        (np.cov(shards[0].T, bias=True), "this is the covariance of one rank's rows only."),
        (expected * len(x), "the sum was not divided by the number of rows, x.shape[0]."),
        (np.cov(x.T), "divide by the number of rows, and not by one less."),
    ]
    for wrong, message in mistakes:
        if np.allclose(values, wrong):
            raise Wrong(message)
    raise Wrong(f"the covariance should be\n{expected.round(3)}\nbut is\n{values.round(3)}")
