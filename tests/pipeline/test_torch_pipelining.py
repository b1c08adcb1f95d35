"""Opt-in: schedules and their files, against torch.distributed.pipelining.   pytest -m peers"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import TINY, check_gpt, python

from ref3d.cli import main
from ref3d.pipeline import make_schedule
from ref3d.pipeline.schedules import SCHEDULES
from ref3d.pipeline.torch_csv import from_csv
from ref3d.training import Layout

pytestmark = pytest.mark.peers

# Those of PyTorch's schedules that can dump a file.
THEIRS = ["LoopedBFS", "Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV"]


def pytorchs(name, pp, microbatches):
    """To list its actions, a schedule needs to know only how many stages and ranks there are."""
    import torch
    from torch.distributed.pipelining.schedules import get_schedule_class

    sizes = {"num_stages": 2 * pp, "group_size": pp, "group_rank": 0}
    stages = [SimpleNamespace(submod=torch.nn.Identity(), **sizes) for _ in range(2)]
    return get_schedule_class(name)(stages, microbatches)


@pytest.mark.parametrize("pp", range(1, 9))
def test_tiny_dualpipe_v_has_pytorchs_order_of_actions(pp):
    kinds = {"F": "F", "I": "B", "W": "W", "B": "BW"}
    for microbatches in (2 * pp, 2 * pp + 1, 5 * pp):
        theirs = pytorchs("DualPipeV", pp, microbatches).pipeline_order
        for rank, ours in enumerate(make_schedule("dualpipe-v", pp, microbatches).actions):
            singles = [each for action in theirs[rank] for each in action.sub_actions or [action]]
            assert list(ours) == [
                (kind, action.microbatch_index, action.stage_index)
                for action in singles
                for kind in kinds[action.computation_type.value]
            ]


@pytest.mark.parametrize("name", THEIRS)
def test_tiny_model_trains_like_dense_by_the_files_that_pytorch_dumps(name, tmp_path):
    def dumped(form):
        pytorchs(name, pp=2, microbatches=6)._dump_csv(tmp_path / form, format=form)
        return from_csv((tmp_path / form).read_text().splitlines())

    schedule = dumped("compute_comms")
    assert schedule == dumped("compute_only")
    assert (schedule.stages, schedule.microbatches) == (4, 6)
    check_gpt(TINY, Layout(pp=2, schedule=schedule))


def test_tiny_model_gets_dense_gradients_in_pytorch_by_the_files_written_here(tmp_path):
    # Rank 0 holds both ends of the model, and takes the gradients last in, first out.
    own = tmp_path / "own.txt"
    own.write_text(
        "F0@0 F1@0 F0@2 F1@2 B1@2 B0@2 W0@2 B1@0 W1@2 B0@0 W0@0 W1@0\nF0 F1 B1 B0 W1 W0\n"
    )
    designs = [["--schedule", str(own)], ["--schedule", "dualpipe-v", "--microbatches", "2"]]
    designs += [["--schedule", name, "--microbatches", "5"] for name in SCHEDULES]
    paths = [str(tmp_path / f"{index}.csv") for index in range(len(designs))]
    for flags, path in zip(designs, paths):
        assert main(["schedule", "--pp", "2", *flags, "--csv", path]) == 0

    def run(rank):
        script = Path(__file__).with_name("torch_rank.py")
        loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        return python(script, rank, 2, tmp_path / "store", *paths, env=os.environ | loopback)

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(run, range(2)))
    assert [result.returncode for result in results] == [0, 0], [each.stderr for each in results]
    for result in results:
        assert json.loads(result.stdout) == pytest.approx([0] * len(paths), abs=1e-12)
