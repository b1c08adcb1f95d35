"""The search finds what trying everything would, and says why when nothing fits."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import examples, plain_gpt_runs

from ref3d import Ref3dError
from ref3d.models import GPTConfig
from ref3d.pipeline import make_schedule, simulate
from ref3d.pipeline.schedules import SCHEDULES
from ref3d.pipeline.simulator import end_times
from ref3d.planner import Hardware, plan, search, timing
from ref3d.planner.counts import Counts
from ref3d.planner.hardware import from_data_sheet
from ref3d.planner.layers import Workload
from ref3d.training import Layout

A100 = from_data_sheet("a100", "bfloat16")
MODEL = GPTConfig(vocab=32000, layers=9, heads=32, width=4096, seq_len=2048, dtype="bfloat16")


@pytest.mark.parametrize(("memory", "per_node"), [(80e9, 4), (11e9, 2)])
def test_the_search_is_within_1_percent_of_trying_everything(memory, per_node):
    hardware = replace(A100, memory=memory, gpus_per_node=per_node)
    workload = Workload(MODEL, 12, MODEL.seq_len, "cuda")
    clock, best = timing.Clock(workload, hardware), {}
    for mesh in search.meshes(workload, 4, {}):
        leanest = search.layouts(workload, mesh, {})
        layouts = [layout for first in leanest for layout in search.enlarged(first)]
        timed = sorted((clock.simulate(each).seconds, n) for n, each in enumerate(layouts))
        for seconds, index in timed:
            if Counts(workload, layouts[index]).nearly_needed() <= memory:
                best[tuple(mesh.values())] = seconds
                break
    rows = plan(MODEL, gpus=4, batch_size=12, hardware=hardware).rows
    assert len(rows) == len(best) > 2
    assert [row.step_seconds for row in rows] == sorted(row.step_seconds for row in rows)
    for row in rows:
        least = best[row.layout.tp, row.layout.pp, row.layout.dp]
        assert least <= row.step_seconds <= 1.01 * least
        assert row.fits and row.memory.total + row.buffer_bytes <= memory


@examples(60)
@given(plain_gpt_runs(), st.integers(1, 40))
def test_the_quick_bound_is_below_the_simulated_time(run, rows):
    config, layout = replace(run[0], width=run[0].heads * 512, seq_len=512), run[1]
    clock = timing.Clock(Workload(config, rows, 512, "cuda"), replace(A100, gpus_per_node=2))
    seconds, busy = clock.simulate(layout)
    assert max(sum(busy), clock.at_least(layout)) <= seconds * (1 + 1e-9)
    if rows % (layout.dp * layout.microbatches) == 0:
        series = map(clock.at_least, search.enlarged(layout))
        assert clock.at_least(layout, or_larger=True) <= min(series) * search.SLACK


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_long_schedule_is_extrapolated_to_within_1_percent(name, monkeypatch):
    monkeypatch.setattr(timing, "LONGEST", 1)
    schedule = make_schedule(name, 8, 99)
    even = (1.0,) * (schedule.stages - 1)
    costs = (*even, 1.2), (*even, 1.4), (*even, 1.0)
    whole = max(end_times(schedule, dict(zip("FBW", costs)), 0.1))
    assert timing._makespan(name, 8, None, 99, costs, 0.1) == pytest.approx(whole, rel=0.01)


@pytest.mark.parametrize("name", SCHEDULES)
def test_with_free_messages_and_even_stages_the_bubble_is_the_simulators(name):
    free = {"intra_node_latency": 0, "intra_node_bandwidth": 1e20, "memory_bandwidth": 1e20}
    config = replace(MODEL, vocab=1, layers=8, seq_len=1, width=2**16)
    fixed = {"pp": 4, "microbatches": 8, "schedule": name, "recompute": "none"}
    hardware = replace(A100, **free, layer_overhead=0, memory=1e15)
    [row] = plan(config, gpus=4, batch_size=8, hardware=hardware, **fixed).rows
    assert row.bubble == pytest.approx(simulate(make_schedule(name, 4, 8)).bubble, abs=1e-3)


def test_dualpipe_v_is_tried_only_if_it_is_asked_for():
    def tried(**fixed):
        mesh = {"tp": 1, "pp": 2, "dp": 1}
        layouts = search.layouts(Workload(MODEL, 8, MODEL.seq_len, "cuda"), mesh, fixed)
        return {layout.schedule for layout in layouts}

    assert tried() == SCHEDULES.keys() - {"dualpipe-v"}
    assert tried(chunks=2) == {"interleaved", "round-robin", "zb-v"}
    assert tried(schedule="dualpipe-v") == {"dualpipe-v"}


def test_a_group_is_as_slow_as_the_wires_that_it_needs():
    hardware = replace(A100, efficiency=1)
    assert hardware._among(8, 1, 64) == (3 * 3e-6, pytest.approx(300e9))
    assert hardware._among(8, 8, 64) == (3 * 1e-5, pytest.approx(25e9))
    # Two nodes: 7/8 of the array goes inside, and half of each eighth goes across.
    assert 15 / 16 / hardware._among(16, 1, 64).bandwidth == pytest.approx(
        7 / 8 / 300e9 + 1 / 16 / 25e9
    )
    assert hardware._among(6, 1, 6).bandwidth == pytest.approx(300e9)
    assert hardware._among(6, 1, 24).bandwidth < 100e9  # some groups of 6 lie in two nodes


@pytest.mark.parametrize("fixed", [{}, {"zero": 0}, {"tp": 2, "recompute": "none"}, {"pp": 1}])
def test_if_nothing_fits_it_says_by_how_much_and_the_fewest_gpus_that_would_do(fixed):
    def on(gpus):
        return plan(
            MODEL, gpus=gpus, batch_size=8, hardware=replace(A100, memory=6e9), **fixed, top=1
        )

    ranking = on(2)
    [row], fewest = ranking.rows, ranking.fewest_gpus
    assert not row.fits
    assert f"{(row.memory.total + row.buffer_bytes - 6e9) / 1e9:.3g} GB more" in ranking.verdict
    assert f"would do for a batch of 8 is {fewest}." in ranking.verdict
    assert on(fewest).rows[0].fits
    assert not any(on(n).rows[0].fits for n in range(2, fewest, fixed.get("tp", 1)))


def test_fixed_flags_that_can_never_fit_are_blamed_and_so_is_an_impossible_model():
    small = replace(A100, memory=6e9)
    ranking = plan(MODEL, gpus=4, batch_size=8, hardware=small, dp=4, tp=1, pp=1, zero=0)
    assert "Fix fewer layout flags" in ranking.verdict
    ranking = plan(MODEL, gpus=4, batch_size=8, hardware=replace(A100, memory=1e6))
    assert "No number of GPUs" in ranking.verdict and ranking.fewest_gpus is None


@pytest.mark.parametrize(
    ("fixed", "limit"),
    [
        ({"dp": 16, "recompute": "full"}, "recomputation"),
        ({"pp": 8, "microbatches": 2}, "bubble"),
        ({"tp": 16, "recompute": "none"}, "communication on tp, between nodes"),
        ({"dp": 16, "recompute": "none", "zero": 1, "microbatches": 16}, "arithmetic"),
    ],
)
def test_the_verdict_names_what_limits_the_best(fixed, limit):
    assert limit in plan(MODEL, gpus=16, batch_size=256, **fixed).verdict


def test_a_prime_number_of_gpus_leaves_ranks_idle_rather_than_giving_no_plan():
    ranking = plan(GPTConfig(), gpus=17, batch_size=16)
    assert {row.layout.world_size for row in ranking.rows} == {17}
    assert "17 replicas have only 16 sequences" in ranking.verdict


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 3}, "a multiple of 3"),
        ({"tp": 2, "pp": 2, "dp": 4}, "use 16 GPUs"),
        ({"gpus": 16, "pp": 16}, "cannot split 9 layers"),
        ({"gpus": 16, "tp": 1, "dp": 1}, "more stages"),
        ({"schedule": "1f1b", "chunks": 2}, "1 chunk per rank"),
        ({"algorithm": "ring"}, "unknown layout field"),
        ({"gpus": 0}, "gpus must be 1 or more"),
        ({"gpus": 10**9}, "1,048,576 or fewer"),
        ({"seq_len": 4096}, "context is 2048"),
        ({"hardware": "b300"}, "one of a100, h100 and local"),
        ({"hardware": 5}, "hardware is a name"),
    ],
)
def test_bad_input_names_its_fix(options, message):
    with pytest.raises(Ref3dError, match=message):
        plan(MODEL, **{"gpus": 8, "batch_size": 8} | options)


@pytest.mark.slow
def test_this_machine_is_measured():
    ranking = plan(GPTConfig(), gpus=2, batch_size=16, hardware="local")
    assert isinstance(ranking.hardware, Hardware) and ranking.hardware.device == "cpu"
    assert [row.fits for row in ranking.rows] == [True] * 3
    assert Layout(dp=2).mesh_shape in [row.layout.mesh_shape for row in ranking.rows]
