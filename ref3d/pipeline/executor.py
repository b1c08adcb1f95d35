"""The one executor, which runs any schedule. GPipe, 1F1B and zero-bubble differ only as data.

Each action takes one tree of tensors and gives one. F hands activations on to the next stage's F,
and B hands their gradients back to the B of the stage before. At the end of the model, F's loss
turns round and starts B. Whether a tree comes from this rank or another, it waits in one inbox.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ref3d.comm.endpoint import Handle
from ref3d.nn.layer_tape import uniform_gradient
from ref3d.nn.trees import Tree, leaves, tree_map
from ref3d.pipeline.actions import Action, Schedule, Span
from ref3d.pipeline.handover import pack, unpack
from ref3d.pipeline.program import EndOfGroup, Receive, Send, program
from ref3d.pipeline.stage import Microbatch, Stage
from ref3d.sharding.geometry import PIPELINE_AXIS
from ref3d.tensor import Mesh, ParallelTensor


class Executor:
    """Runs this rank's part of a schedule once. `stages` holds this rank's, by number."""

    def __init__(
        self,
        schedule: Schedule,
        stages: Mapping[int, Any],  # each a Stage, or to run forward alone, anything with `forward`
        mesh: Mesh,
        microbatches: Sequence[Microbatch],
    ) -> None:
        self._schedule = schedule
        self._stages: Mapping[int, Stage] = stages
        self._mesh = mesh
        self._microbatches = microbatches
        self._comm = mesh.group(PIPELINE_AXIS)
        # Each action's input: a tree, or a receive that gives one.
        self._inbox: dict[Action, Any] = {}
        self._outputs: dict[int, Tree] = {}

    def run(self, backward: bool) -> list[Tree]:
        """The last stage gets each micro-batch's output, and the others an empty list."""
        kinds = "FBW" if backward else "F"
        sends = []
        for instruction in program(self._schedule, self._comm.rank, len(self._microbatches), kinds):
            match instruction:
                case Receive(consumer, src):
                    self._inbox[consumer] = self._receive(src)
                case Send(consumer, dst, time):
                    with self._traced("handover", consumer, (time, time)):
                        sends.append(self._send(self._take(consumer), dst))
                case EndOfGroup():
                    self._comm.endpoint.start_group()
                case Span(action, start, end):
                    if action in self._inbox:  # waiting is the bubble, and no part of the action
                        self._inbox[action] = self._take(action)
                    with self._traced("action", action, (start, end)):
                        self._act(action)
        for send in sends:
            send.wait()
        return [self._outputs[index] for index in sorted(self._outputs)]

    def _act(self, action: Action) -> None:
        stage = self._stages[action.stage]
        microbatch = self._microbatches[action.microbatch]
        consumer = self._schedule._consumer(action)
        if action.kind == "F":
            x = microbatch.inputs if action.stage == 0 else self._take(action)
            y = stage.forward(microbatch, x)
            if consumer:
                self._inbox[consumer] = y
            else:  # the end of the model: turn round
                self._outputs[action.microbatch] = tree_map(ParallelTensor.detach, y)
                if microbatch.loss:
                    self._inbox[action._replace(kind="B")] = [uniform_gradient(y, microbatch.share)]
        elif action.kind == "B":
            g = stage.backward(microbatch, self._take(action), self._schedule.splits_backward)
            if consumer:
                self._inbox[consumer] = g
        else:
            stage.backward_weights(microbatch)

    def _take(self, action: Action) -> Tree:
        value = self._inbox.pop(action)
        if not isinstance(value, Handle):
            return value
        payload, note = value.wait()
        return unpack(payload, note, self._mesh)

    def _send(self, tree: Tree, dst: int) -> Handle[None]:
        """Each rank sends its own arrays, to the rank at the same place in the other stage."""
        payload, note = pack(tree, self._mesh)
        return self._comm.isend_with_note(payload, dst, note)

    def _receive(self, src: int) -> Handle[Any]:
        return self._comm.irecv_with_note(src, None, lambda payload, note: (payload, note))

    def _traced(
        self, kind: str, action: Action, ideal: tuple[float, float]
    ) -> AbstractContextManager[Any]:
        """For a trace: an action or its input, with the times that the simulator gives it."""
        if not self._mesh.recorder:
            return nullcontext()
        microbatch = self._microbatches[action.microbatch]
        own = leaves(microbatch.inputs)[0].slices[0]
        rows = microbatch.first_row + own.start, microbatch.first_row + own.stop
        details = {"stage": action.stage, "about": str(action), "ideal": ideal, "rows": rows}
        if kind == "handover":
            what = "activations" if action.kind == "F" else "gradient"
            tensors = leaves(self._inbox[action])
            details["operands"] = [self._mesh.describe(what, x.local, x.sharding) for x in tensors]
        return self._mesh.recorder.scope(kind, f"{action.kind}{action.microbatch}", **details)
