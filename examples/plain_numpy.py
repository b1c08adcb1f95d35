"""A function that was written for NumPy's arrays runs sharded, with gradients, as it is.

`loss` knows nothing of ref3d. Only its inputs say how the work is shared out: the batch is cut on
dp, and the heads and the vocabulary on tp. That makes it data parallel and tensor parallel at once.

    python examples/plain_numpy.py
"""

import numpy as np

import ref3d
from ref3d import Mesh, ParallelTensor, Shard
from ref3d.testing import Sharded, assert_matches_dense


def loss(tokens, table, w_qkv, w_out):
    """Of a language model with one layer of attention, which predicts each next token."""
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    x = table[inputs]  # [batch seq width]
    normed = (x - x.mean(axis=-1, keepdims=True)) / x.std(axis=-1, keepdims=True)

    q, k, v = np.einsum("bsw,thwd->tbhsd", normed, w_qkv)  # each [batch heads seq d]
    scores = q @ k.mT / np.sqrt(q.shape[-1])
    earlier = np.tril(np.ones(scores.shape[-2:], bool))
    scores = np.where(earlier, scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    x = x + np.einsum("bhsd,hdw->bsw", weights @ v, w_out)

    logits = x @ table.T  # [batch seq vocab]
    logits = logits - logits.max(axis=-1, keepdims=True)
    log_total = np.log(np.sum(np.exp(logits), axis=-1))
    of_target = np.take_along_axis(logits, targets[..., None], axis=-1).squeeze(-1)
    return np.mean(log_total - of_target)


rng = np.random.default_rng(0)
ARRAYS = [
    rng.integers(0, 11, (5, 7)),  # nothing divides evenly: 5 rows, 11 words, 3 heads
    rng.normal(size=(11, 6)),
    rng.normal(size=(3, 3, 6, 2)),
    rng.normal(size=(3, 2, 6)),
]
PLACEMENTS = [{"dp": Shard(0)}, {"tp": Shard(0)}, {"tp": Shard(1)}, {"tp": Shard(0)}]


def program(comm):
    mesh = Mesh(comm, dp=2, tp=2)
    tensors = [ParallelTensor.from_dense(x, mesh, p) for x, p in zip(ARRAYS, PLACEMENTS)]
    before = comm.stats()
    return float(loss(*tensors)), comm.stats() - before


if __name__ == "__main__":
    value, stats = ref3d.launch(program, 4)[0]
    print(f"loss {value:.10f} sharded, {loss(*ARRAYS):.10f} on plain arrays")
    for (call, axis), count in stats.calls.items():
        print(f"  {count} × {call} on {axis}, {stats.bytes_sent[call, axis]} bytes from rank 0")

    inputs = map(Sharded, ARRAYS, PLACEMENTS)
    assert_matches_dense(loss, *inputs, mesh={"dp": 2, "tp": 2}, reference=loss)
    print("The loss and its gradients match NumPy and finite differences.")
