"""What gloo or NCCL would do, and the bridge does not."""

import torch
import torch.distributed as dist
from report import note
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import distribute_tensor

dist.init_process_group("nccl")
note("backend", dist.get_backend())
x = torch.ones(2)
mesh = init_device_mesh("cpu", (dist.get_world_size(),))

dist.all_reduce(x, async_op=True)  # never waited for
dist.irecv(x, 1 - dist.get_rank())  # never sent, which is no fault


def coalesce_on_a_device():
    with dist._coalescing_manager(device=x.device):
        dist.all_reduce(x)


CALLS = {
    "any source": lambda: dist.recv(x),
    "sparse": lambda: dist.all_reduce(x.to_sparse()),
    "DTensor": lambda: dist.all_reduce(distribute_tensor(x, mesh)),
    "meta": lambda: dist.all_reduce(x.to("meta")),
    "PREMUL_SUM": lambda: dist.all_reduce(x, dist._make_nccl_premul_sum(2.0)),
    "BAND on float32": lambda: dist.all_reduce(x, dist.ReduceOp.BAND),
    "AVG on int64": lambda: dist.all_reduce(x.long(), dist.ReduceOp.AVG),
    "_coalescing_manager": coalesce_on_a_device,
    "mp.spawn": lambda: torch.multiprocessing.spawn(print),
    "list of one": lambda: dist.group.WORLD.allreduce([x, x]),
}
for name, call in CALLS.items():
    try:
        call()
        note(name, "served")
    except RuntimeError as error:
        note(name, str(error))
