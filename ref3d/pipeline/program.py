"""From a schedule, which lists only compute, to each rank's program, which has the messages too.

Every message is given a time: the simulated end of the action that produces it. Each rank starts
its sends and receives in the order of those times. For two ranks and one micro-batch, where F
takes 1 and B takes 2:

    time      0     1            1     2     4            4
    rank 0    F0    send  ──┐                receive <─┐  B0
    rank 1          receive <┘   F0    B0    send    ──┘

All ranks share that one order, so the pipeline cannot deadlock, even where a send does not end
until its receive has begun. PyTorch's pipelining lowers its schedules in much the same way.
"""

from functools import lru_cache
from typing import NamedTuple, TypeAlias

from ref3d.pipeline.actions import Action, Schedule, Span
from ref3d.pipeline.simulator import simulate


class Send(NamedTuple):
    consumer: Action  # the action that takes what is sent
    dst: int
    time: float


class Receive(NamedTuple):
    consumer: Action
    src: int


class EndOfGroup(NamedTuple):
    """Follows the messages of one time, which NCCL must be given together."""


Instruction: TypeAlias = Span | Send | Receive | EndOfGroup


@lru_cache(maxsize=256)
def program(schedule: Schedule, rank: int, microbatches: int, kinds: str) -> list[Instruction]:
    """A rank's actions of these kinds, on the first `microbatches`, with their messages."""
    # Instructions are sorted by (time, turn). At one time, the messages go first, and a message's
    # turn is its sender's rank. Then comes the end of their group, and then compute.
    ranks = len(schedule.actions)
    turn_of_group_end = ranks
    turn_of_compute = ranks + 1

    timed: dict[tuple[float, int], Instruction] = {}
    for src, spans in enumerate(simulate(schedule).spans):
        for span in spans:
            if span.action.kind not in kinds or span.action.microbatch >= microbatches:
                continue
            if src == rank:
                timed[span.start, turn_of_compute] = span
            consumer = schedule._consumer(span.action)
            if consumer is None:
                continue
            dst = schedule.owners[consumer.stage]
            if src != dst and rank in (src, dst):
                message = Send(consumer, dst, span.end) if rank == src else Receive(consumer, src)
                timed[span.end, src] = message
                timed[span.end, turn_of_group_end] = EndOfGroup()
    return [timed[key] for key in sorted(timed)]
