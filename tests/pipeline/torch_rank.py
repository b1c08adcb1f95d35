"""One rank of a PyTorch pipeline: `torch_rank.py RANK RANKS STORE FILE...`.

For each schedule file it prints how far its stages' gradients are from the unpipelined model's.
"""

import copy
import csv
import json
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import _Action, _PipelineScheduleRuntime
from torch.nn.functional import mse_loss

WIDTH = 3
ROWS = 2  # in a micro-batch


def difference(path, rank):
    with open(path, newline="") as file:
        rows = [[_Action.from_str(cell) for cell in row] for row in csv.reader(file)]
    stages = 1 + max(action.stage_index for row in rows for action in row)
    microbatches = 1 + max(action.microbatch_index for action in rows[rank])
    own = sorted({action.stage_index for action in rows[rank]})

    torch.manual_seed(0)
    layers = (
        torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh()) for _ in range(stages)
    )
    dense = torch.nn.Sequential(*layers)
    pipelined = copy.deepcopy(dense)
    inputs, targets = torch.randn(2, microbatches * ROWS, WIDTH)
    mse_loss(dense(inputs), targets).backward()

    parts = [PipelineStage(pipelined[stage], stage, stages, torch.device("cpu")) for stage in own]
    runtime = _PipelineScheduleRuntime(parts, microbatches, loss_fn=mse_loss)
    runtime._load_csv(path)
    arguments = [inputs] if 0 in own else []
    runtime.step(*arguments, target=targets if stages - 1 in own else None)

    return max(
        float((got.grad - wanted.grad).norm() / wanted.grad.norm())
        for stage in own
        for got, wanted in zip(pipelined[stage].parameters(), dense[stage].parameters())
    )


if __name__ == "__main__":
    rank, ranks, store, *paths = sys.argv[1:]
    torch.set_default_dtype(torch.float64)
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=60), world_size=int(ranks), rank=int(rank)
    )
    print(json.dumps([difference(path, int(rank)) for path in paths]))
    dist.barrier()
    dist.destroy_process_group()
