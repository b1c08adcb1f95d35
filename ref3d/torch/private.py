"""Every use of a name that PyTorch does not promise to keep. Check here for a new version.

PyTorch lets a library register a backend of its own, but a script that asks for "gloo" or "nccl"
never reaches it. So the bridge replaces the one function that makes every group.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._dynamo  # `torch.optim` imports it on first use, which would be on every rank
import torch.distributed as dist
from torch.distributed import c10d_logger
from torch.distributed import distributed_c10d as c10d
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh

from ref3d.errors import UnavailableError

SERVED = ("gloo", "nccl", "undefined")  # the last, where a script names no backend
# Where the threads of the compiler's pool and of a DataLoader run.
HOUSEKEEPING_MODULES = ("torch._inductor.compile_worker.", "torch.utils.data._utils.")

# (the members, or none for the world; the group's id; its description)
MakeGroup = Callable[[Sequence[int], str, str | None], Any]


class CpuProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """What PyTorch asks of a group besides its calls."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._name = ""
        self._description = ""

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device("cpu")]

    def _start_coalescing(self, device: Any) -> None:
        raise UnavailableError(
            "ref3d run does not serve _coalescing_manager with a device; leave device= out"
        )

    def getBackendName(self) -> str:
        return "ref3d"  # `dist.get_backend()` still gives the name that the script asked for

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def serve(make_group: MakeGroup, on_mesh: Callable[[Any], None], store: Any, comm: Any) -> None:
    """From now on, this process gets its groups from `make_group`, and opens no port."""
    c10d.rendezvous = functools.partial(_rendezvous, store, comm.rank, comm.size)
    c10d._new_process_group_helper = functools.partial(
        _new_group, make_group, c10d._new_process_group_helper
    )
    # A build without NCCL has no timeout for it, and no version to log when a call fails.
    c10d.default_pg_nccl_timeout = dist.default_pg_timeout
    c10d_logger._get_msg_dict = lambda *args, **kwargs: {}

    # Ranks that the script started itself would talk over gloo, where nothing watches them.
    # `torch.multiprocessing.spawn` is the name of both a module and a function that calls this.
    for module in torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]:
        vars(module)["start_processes"] = _refuse_to_spawn

    make_mesh = DeviceMesh.__init__

    @functools.wraps(make_mesh)
    def make_and_report(mesh: Any, *args: Any, **kwargs: Any) -> None:
        make_mesh(mesh, *args, **kwargs)
        # A slice of a mesh gets its groups later, and a rank outside a mesh never does.
        if getattr(mesh, "_dim_group_names", None) and mesh.get_coordinate() is not None:
            on_mesh(mesh)

    DeviceMesh.__init__ = make_and_report


def _refuse_to_spawn(*args: Any, **kwargs: Any) -> None:
    raise UnavailableError(
        "ref3d run does not serve mp.spawn, since it starts the ranks itself; call the function "
        'directly, with int(os.environ["RANK"]), as under torchrun'
    )


def _rendezvous(
    store: Any, own_rank: int, ranks: int, url: str, rank: int, world_size: int, **_: Any
) -> Iterator[tuple[Any, int, int]]:
    """In place of any `init_method`. A script that leaves its rank or size to us passes -1."""
    yield store, own_rank if rank == -1 else rank, ranks if world_size == -1 else world_size


def _new_group(
    make_group: MakeGroup,
    original: Callable[..., Any],
    size: int,
    rank: int | None,
    ranks: list[int],
    backend: str,
    store: Any,
    group_name: str,
    **options: Any,
) -> tuple[Any, Any]:
    backends = [each.rpartition(":")[2] for each in backend.split(",")]  # "cpu:gloo,cuda:nccl"
    if not all(each in SERVED for each in backends):
        return original(size, rank, ranks, backend, store, group_name, **options)

    tag = options.get("pg_tag")
    if tag and (existing := c10d._find_pg_by_ranks_and_tag(tag, ranks)):
        return existing, c10d._world.pg_map[existing][1]
    if rank is None:
        return dist.GroupMember.NON_GROUP_MEMBER, None

    about = options.get("group_desc")
    group = make_group(ranks, group_name, about)
    if (group.rank(), group.size()) != (rank, size):
        raise UnavailableError(
            f"ref3d run does not serve init_process_group(rank={rank}, world_size={size}) on rank "
            f"{group.rank()} of {group.size()}; leave both out, or take them from RANK and "
            "WORLD_SIZE"
        )
    group._set_group_name(group_name)
    group._set_group_desc(about or "undefined")
    store = dist.PrefixStore(f"{group_name}/", store)
    c10d._register_pg_in_world(
        group,
        backend_name=backend,
        store=store,
        group_name=group_name,
        backend_config=str(c10d.BackendConfig(backend)),
        **({"pg_tag": f"user:{tag}"} if tag else {"add_to_default_tag": True}),
    )
    return group, store


def at_end_of_backward(function: Callable[[], object]) -> None:
    """If this thread is inside `backward`, call `function` once the gradients are all there."""
    if torch._C._current_graph_task_id() != -1:
        torch.autograd.Variable._execution_engine.queue_callback(function)


def without_pending_wait(tensor: Any) -> Any:
    """A functional collective returns a wrapper, which waits when it is first used."""
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor
