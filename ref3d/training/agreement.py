"""Checks that ranks agree where the trainer takes it for granted. They compare checksums."""

from collections.abc import Sequence
from typing import Any

from ref3d.arrays import Array, checksum
from ref3d.comm.communicator import Communicator
from ref3d.errors import UsageError
from ref3d.sharding.geometry import PIPELINE_AXIS
from ref3d.training.model import Model
from ref3d.training.weights import Weights


def check_same_batch(comm: Communicator, *arrays: Array) -> None:
    if comm.size > 1 and len(set(comm.share("checksum", tuple(map(checksum, arrays))))) > 1:
        raise UsageError(
            "the ranks passed different batches; give every rank the same, whole batch, "
            "and the trainer will share it out"
        )


def check_same_weights(model: Model, weights: Weights) -> None:
    """Copies are never sent, only updated alike. So they must start alike, frozen or not."""
    mesh = model.mesh
    if mesh.comm.size == 1:
        return
    problem: Any = None
    for axis in mesh.shape:
        if axis == PIPELINE_AXIS:
            copied = [weight for weight in weights if len(model.holders[weight.parameter]) > 1]
        else:
            copied = [weight for weight in weights if axis in weight.lies.in_use.copied_along()]
        own = tuple((weight.name, weight.checksum) for weight in copied)
        name = _first_that_differs(mesh.group(axis).share("checksum", own))
        problem = problem or (name and (axis, name))
    for found in filter(None, mesh.comm.share("checksum", problem)):  # so that all ranks raise
        raise UsageError(
            f"the ranks on {found[0]} start with different copies of the weight {found[1]}; "
            "draw it with nn.Parameter.normal, or from one seed on all ranks"
        )


def _first_that_differs(ranks: Sequence[Sequence[tuple[str, int]]]) -> str | None:
    first: dict[str, int] = {}
    for own in ranks:
        for name, value in own:
            if first.setdefault(name, value) != value:
                return name
    return None
