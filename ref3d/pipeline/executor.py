"""The one executor: it runs any schedule, and derives the messages from it.

Every message is given a time: the simulated end of the action that produces it. Each rank starts
its sends and receives in the order of those times. Since all ranks share that one order, the
pipeline cannot deadlock, even where a send does not end until its receive has begun.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, NamedTuple

from ref3d.arrays import Array
from ref3d.comm.endpoint import Handle
from ref3d.pipeline.actions import Action, Schedule
from ref3d.pipeline.simulator import Span, simulate
from ref3d.pipeline.stage import Microbatch, Stage
from ref3d.tensor import Mesh, ParallelTensor
from ref3d.trace.recorder import scope


class Send(NamedTuple):
    consumer: Action
    dst: int
    time: float


class Receive(NamedTuple):
    consumer: Action
    src: int


class Flush(NamedTuple):
    """Ends a group: messages of one time, which NCCL must be given together."""


Step = Span | Send | Receive | Flush


@lru_cache(maxsize=256)
def program(schedule: Schedule, rank: int, microbatches: int, kinds: str) -> list[Step]:
    """A rank's actions of these kinds, on the first `microbatches`, with their messages."""
    timed: dict[tuple[float, int], Step] = {}  # at one time: messages by sender, flush, action
    last = len(schedule.actions)
    for src, spans in enumerate(simulate(schedule).spans):
        for span in spans:
            action, start, end = span
            if action.kind not in kinds or action.microbatch >= microbatches:
                continue
            if src == rank:
                timed[start, last + 1] = span
            consumer = schedule._consumer(action)
            if consumer and (dst := schedule.owners[consumer.stage]) != src and rank in (src, dst):
                message = Send(consumer, dst, end) if src == rank else Receive(consumer, src)
                timed[end, src], timed[end, last] = message, Flush()
    return [timed[key] for key in sorted(timed)]


def execute(
    schedule: Schedule,
    stages: Mapping[int, Stage],
    mesh: Mesh,
    microbatches: Sequence[Microbatch],
    backward: bool,
) -> list[ParallelTensor]:
    """Run this rank's part of the schedule. The last stage gets each micro-batch's output."""
    comm = mesh.group("pp")
    inputs: dict[Action, Any] = {}  # a tensor, None for no gradient, or a handle that gives one
    sends: list[Handle[None]] = []
    outputs: dict[int, ParallelTensor] = {}

    def unpack(local: Array, note: Any) -> ParallelTensor | None:
        return note and ParallelTensor.wrap(local, mesh, note[0])._needing_grad(note[1])

    def take(action: Action) -> Any:
        value = inputs.pop(action)
        return value.wait() if isinstance(value, Handle) else value

    def send(x: ParallelTensor | None, dst: int) -> Handle[None]:
        if x is None:
            return comm.isend_with_note(mesh.xp.empty(0), dst, None)
        return comm.isend_with_note(x.local, dst, (x.sharding, x.requires_grad))

    def act(action: Action) -> None:
        stage, microbatch = stages[action.stage], microbatches[action.microbatch]
        if action.kind == "W":
            return stage.backward_weights(microbatch)
        result: ParallelTensor | None
        if action.kind == "F":
            result = stage.forward(microbatch, take(action) if action.stage else microbatch.inputs)
        else:
            result = stage.backward(microbatch, take(action), schedule.splits_backward)
        if consumer := schedule._consumer(action):
            inputs[consumer] = result
        elif action.kind == "F" and result is not None:  # the end of the model: turn round
            outputs[action.microbatch] = result.detach()
            inputs[action._replace(kind="B")] = microbatch.loss_gradient(result)

    for step in program(schedule, comm.rank, len(microbatches), "FBW" if backward else "F"):
        match step:
            case Receive(consumer, src):
                inputs[consumer] = comm.irecv_with_note(src, None, unpack)
            case Send(consumer, dst, time):
                with _fold(mesh, "handover", consumer, time, time):
                    sends.append(send(take(consumer), dst))
            case Flush():
                comm.endpoint.start_group()
            case Span(action, start, end):
                if action in inputs:  # waiting is the bubble, and no part of the action
                    inputs[action] = take(action)
                with _fold(mesh, "action", action, start, end):
                    act(action)
    for handle in sends:
        handle.wait()
    return [outputs[index] for index in sorted(outputs)]


def _fold(mesh: Mesh, kind: str, action: Action, *ideal: float) -> AbstractContextManager[Any]:
    """For a trace: an action or its input, with the times that the simulator gives it."""
    name = f"{action.kind}{action.microbatch}"
    return scope(mesh.recorder, kind, name, stage=action.stage, about=str(action), ideal=ideal)
