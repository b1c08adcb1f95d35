"""Every choice about how the work is spread over ranks. None of them changes the result."""

from dataclasses import dataclass, fields, replace

from ref3d.comm.algorithms import Algorithm
from ref3d.comm.communicator import Communicator
from ref3d.errors import UsageError, check_choice, whole_number
from ref3d.pipeline import Schedule, make_schedule
from ref3d.pipeline.schedules import check_schedule
from ref3d.tensor import Mesh

RECOMPUTE = ("none", "selective", "full")
ZERO_STAGES = (0, 1, 2, 3)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """`Layout()` is the dense run. Global rank = (dp_rank × pp + pp_rank) × tp + tp_rank."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    microbatches: int | None = None  # per step and replica; by default pp, or the schedule's own
    schedule: str | Schedule = "1f1b"
    chunks: int | None = None  # stages per rank; by default what the schedule needs
    zero: int = 0
    sequence_parallel: bool = False
    recompute: str = "none"
    bucket_bytes: int = 2**20
    algorithm: str = "direct"
    node_size: int | None = None

    def __post_init__(self) -> None:
        for name in ("tp", "pp", "dp", "bucket_bytes"):
            whole_number(name, getattr(self, name), 1)
        check_choice("ZeRO stage", self.zero, ZERO_STAGES)
        check_choice("recompute", self.recompute, RECOMPUTE)
        Algorithm(self.algorithm, self.node_size)
        if isinstance(self.schedule, str):
            check_schedule(self.schedule, self.pp, self.asked_microbatches, self.chunks)
            return
        if not isinstance(self.schedule, Schedule):
            object.__setattr__(self, "schedule", Schedule(self.schedule))
        self.make_schedule()

    def __repr__(self) -> str:
        chosen = [f.name for f in fields(self) if getattr(self, f.name) != f.default]
        return f"Layout({', '.join(f'{name}={getattr(self, name)!r}' for name in chosen)})"

    @property
    def world_size(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def mesh_shape(self) -> dict[str, int]:
        return {"dp": self.dp, "pp": self.pp, "tp": self.tp}

    @property
    def asked_microbatches(self) -> int:
        """For a schedule that is given by name."""
        return self.pp if self.microbatches is None else self.microbatches

    def shortened(self) -> "Layout":
        """With the same stages on the same ranks, and a schedule that is quick to make."""
        return replace(self, microbatches=1) if isinstance(self.schedule, str) else self

    def make_mesh(self, comm: Communicator) -> Mesh:
        comm = comm.using(self.algorithm, node_size=self.node_size)
        return Mesh(comm, **self.mesh_shape)

    def make_schedule(self) -> Schedule:
        if isinstance(self.schedule, str):
            return make_schedule(self.schedule, self.pp, self.asked_microbatches, self.chunks)
        own = self.schedule
        has = {"pp": len(own.actions), "microbatches": own.microbatches}
        for name, value in (has | {"chunks": own.stages / len(own.actions)}).items():
            if getattr(self, name) not in (None, value):
                raise UsageError(
                    f"the schedule is written for {name}={value:g}, not {getattr(self, name)}; "
                    "change the one or the other"
                )
        return own
