"""Small examples per second through `assert_matches_dense`, on 4 ranks.

    pip install ".[test]" && python benchmarks/checker.py

An example is a matmul of two drawn arrays with drawn placements, with its gradients. The peer is
Hypothesis alone, drawing the same examples and checking nothing. The rate of the check itself
leaves that time out.
"""

import time

from common import machine, spread
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from ref3d.testing import assert_matches_dense
from ref3d.testing.strategies import sharded_arrays

MESH, EXAMPLES = {"dp": 2, "tp": 2}, 400


def rate(check, round_number):
    count = 0

    @seed(round_number)
    @settings(
        max_examples=EXAMPLES,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data(), st.tuples(*[st.integers(1, 5)] * 3))
    def examples(data, sizes):
        nonlocal count
        count += 1
        a, b = (data.draw(sharded_arrays(shape, MESH)) for shape in (sizes[:2], sizes[1:]))
        check(lambda a, b: a @ b, a, b)

    start = time.perf_counter()
    examples()
    return count / (time.perf_counter() - start)


if __name__ == "__main__":
    rounds = [(rate(assert_matches_dense, n), rate(lambda *args: None, n)) for n in range(5)]
    checked, drawn = zip(*rounds)
    print(f"{machine()}; examples per second, as median (lowest to highest)")
    print(f"checked {spread([1 / (1 / both - 1 / peer) for both, peer in rounds])}   ", end="")
    print(f"drawn and checked {spread(checked)}   drawn only {spread(drawn)}", end="")
    print(f"   ratio {spread([ours / peer for ours, peer in rounds], '.2f')}")
