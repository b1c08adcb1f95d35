"""Checks `my_gradient(comm, w, microbatches)` on uneven batches, and counts what it sends."""

import numpy as np
from lesson import Wrong

import ref3d

# The rows of each rank's micro-batches. In the second case, their number differs too.
CASES = [[[30, 10, 5], [20, 7, 2]], [[40], [3, 25, 9], [12, 6]]]
W = np.array([1.0, -2.0, 0.5])


def check(answer):
    rng = np.random.default_rng(0)
    for case in CASES:
        data = [[(rng.normal(size=(n, 3)), rng.normal(size=n)) for n in rows] for rows in case]
        results = ref3d.launch(run, len(case), args=(answer, data), backend="threads", device="cpu")
        check_values([gradient for gradient, _ in results], data)
        for _, stats in results:
            check_cost(stats)


def run(comm, answer, data):
    return answer(comm, W.copy(), data[comm.rank]), comm.stats()


def mean_gradient(microbatches):
    x, y = map(np.concatenate, zip(*microbatches))
    return 2 * x.T @ (x @ W - y) / len(x)


def check_values(gradients, data):
    for rank, gradient in enumerate(gradients):
        if np.shape(gradient) != W.shape:
            raise Wrong(f"rank {rank} must return an array of w's shape, not {gradient!r}.")
        if not np.allclose(gradient, gradients[0], equal_nan=True):
            raise Wrong(
                f"ranks 0 and {rank} return different gradients, so their weights would drift "
                "apart. Both the gradient and the count of rows must be summed over all ranks."
            )
    batch = [each for own in data for each in own]
    expected, rows = mean_gradient(batch), sum(len(x) for x, _ in batch)
    if np.allclose(gradients[0], expected):
        return
    mistakes = [
        (
            np.mean([mean_gradient([each]) for each in batch], 0),
            "this is a mean of means: a micro-batch of 2 rows has as much say as one of 30. Add "
            "up sums, and divide once, by the number of rows on all ranks together.",
        ),
        (
            np.mean([mean_gradient(own) for own in data], 0),
            "each rank's mean is right now, but the ranks have different numbers of rows, so "
            "their average is still a mean of means. All-reduce the count as well.",
        ),
        (
            sum(mean_gradient(own) for own in data),
            "each rank divided by its own number of rows. Divide by that of the whole batch.",
        ),
        (expected * rows, "this is the sum over all rows. Divide it by their number."),
        (expected / len(data), 'this is too small by the number of ranks. Use "sum", not "avg".'),
        (expected * len(data), "this is too large by the number of ranks. Sum the count too."),
    ]
    for wrong, message in mistakes:
        if np.allclose(gradients[0], wrong):
            raise Wrong(message)
    raise Wrong(f"the gradient is {gradients[0]}, but the dense run gives {expected}.")


def check_cost(stats):
    if (calls := sum(stats.calls.values())) > 2:
        raise Wrong(
            f"the gradient is right, but a rank made {calls} calls. Add up the micro-batches on "
            "each rank first, and communicate after the last one."
        )
    if (sent := stats.bytes_sent.total()) > 4 * W.nbytes:
        raise Wrong(
            f"the gradient is right, but a rank sent {sent} bytes for a weight of {W.nbytes}. "
            "Leave the rows where they are, and send only a gradient and a count."
        )
