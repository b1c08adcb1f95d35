"""A step's time, from one physical model.

a layer's action  =  FLOPs / FLOP rate  +  bytes touched / memory bandwidth  +  overhead
                     +  its collectives, which overlap with nothing
a step            =  the schedule, simulated with those times and the delay between stages
                     +  the gradients' sum  +  the update
"""

from functools import lru_cache, partial
from typing import NamedTuple

from ref3d.pipeline import Schedule, make_schedule
from ref3d.pipeline.simulator import end_times
from ref3d.planner.counts import gradient_itemsize, held_parameters, state_bytes
from ref3d.planner.hardware import Hardware, Wire
from ref3d.planner.layers import Cut, Layers, Work, Workload, layer_costs, shards, together
from ref3d.planner.stages import count_microbatches, cut_of, stages_of, total
from ref3d.training import Layout

# How often a byte of activations or of optimizer state is read or written, each time that a
# kernel makes it or needs it. With `Hardware.efficiency`, this is fitted: see docs/planning.md.
PASSES = 5

LONGEST = 4096  # forwards in a schedule that is simulated whole


class Time(NamedTuple):
    """Seconds, by what they go to."""

    compute: float = 0
    tp: float = 0
    pp: float = 0
    dp: float = 0


class Timing(NamedTuple):
    seconds: float
    busy: Time  # on average over the pipeline's ranks; the rest is the bubble


class Clock:
    """Times the layouts of one workload on one cluster."""

    def __init__(self, workload: Workload, hardware: Hardware) -> None:
        self.workload, self.hardware = workload, hardware
        self._actions = lru_cache(maxsize=None)(self._time_actions)
        self._ending = lru_cache(maxsize=None)(self._time_ending)
        self._makespan = lru_cache(maxsize=None)(_makespan)

    def simulate(self, layout: Layout) -> Timing:
        workload, stages = self.workload, stages_of(self.workload, layout)
        microbatches, scale, cut = self._microbatches(layout)
        gradient = gradient_itemsize(workload, layout)
        actions, seconds, _ = self._actions(
            cut, layout.pp, layout.dp, max(1, layout.zero), gradient
        )
        f, b, w = ([scale * total(layers, each) for layers in stages.layers] for each in seconds)
        if not stages.splits_backward:
            b = [sum(pair) for pair in zip(b, w)]
        message = scale * cut.own_tokens(workload.seq_len) * workload.config.width
        wire = self.hardware._between(layout.pp, layout.tp, layout.world_size)
        delay = wire.seconds(message * workload.itemsize, 1)
        pipeline = layout.schedule, layout.pp, layout.chunks
        makespan = self._makespan(*pipeline, microbatches, (*map(tuple, (f, b, w)),), delay)

        ending, model = self._end(layout, gradient), Layers(1, workload.config.layers, 1)
        work = [_sum(*kinds) for kinds in zip(*actions)]
        busy = Time(*(scale * microbatches * total(model, each) / layout.pp for each in zip(*work)))
        return Timing(makespan + sum(ending), _sum(busy, ending))

    def at_least(self, layout: Layout, or_larger: bool = False) -> float:
        """A quick lower bound: a rank waits for its first input, and then never again.

        `or_larger` makes it hold for all larger micro-batches too. They wait longer, and can at
        best work as quickly as a single one.
        """
        workload = self.workload
        gradient = gradient_itemsize(workload, layout)
        if or_larger:  # a single micro-batch's gradients are not widened
            gradient = min(gradient, workload.itemsize)
        where = layout.pp, layout.dp, max(1, layout.zero), gradient
        stages, (count, scale, cut) = stages_of(workload, layout), self._microbatches(layout)
        _, (f, _, _), whole = self._actions(cut, *where)
        # Unless W may come later, its last gradient must also go back through the ranks before.
        passage = scale * (f if stages.splits_backward else whole).block
        if or_larger:
            cut = cut._replace(rows=-(-workload.batch_size // layout.dp))
            count, scale, whole = 1, 1, self._actions(cut, *where)[-1]
        loads = stages.loads.items()
        span = max(count * scale * total(load, whole) + ahead * passage for load, ahead in loads)
        return span + sum(self._end(layout, gradient))

    def _microbatches(self, layout: Layout) -> tuple[int, float, Cut]:
        """How many there are; the average one's share of the largest; and how that one is cut."""
        count = count_microbatches(self.workload, layout)
        rows = -(-self.workload.batch_size // layout.dp)
        largest = -(-rows // count)
        return count, rows / count / largest, cut_of(layout, largest)

    def _time_actions(
        self, cut: Cut, pp: int, dp: int, zero: int, gradient: int
    ) -> tuple[list[Layers[Time]], list[Layers[float]], Layers[float]]:
        """F, B and W in each kind of layer: in parts; in all; and the three together."""
        workload, (on_tp, on_dp) = self.workload, self._wires(cut.tp, pp, dp)
        sizes = shards(workload.config, cut.tp, 0).sizes
        # ZeRO 3 gathers a layer's weights for F and B, and ZeRO 2 scatters its gradients after W.
        rounds = zero == 3, zero == 3, zero >= 2
        widths = 1, 1, gradient / workload.itemsize

        def time(action: int, work: Work, parameters: int) -> Time:
            moved = self._moved(parameters, dp) * widths[action]
            return Time(
                self.compute(work) + self.hardware.layer_overhead * (action < 2),
                tp=on_tp.seconds(work.sent, work.rounds),
                dp=on_dp.seconds(moved, 1) * rounds[action],
            )

        costs = layer_costs(workload, cut)
        actions = [
            Layers(*(time(action, cost.work[action], size) for cost, size in zip(costs, sizes)))
            for action in range(3)
        ]
        seconds = [Layers(*map(sum, layers)) for layers in actions]
        return actions, seconds, Layers(*map(sum, zip(*seconds)))

    def compute(self, work: Work) -> float:
        hardware, touched = self.hardware, PASSES * work.activations + work.weights
        assert hardware.memory_bandwidth
        return (
            work.flops / hardware.flops + touched / hardware.memory_bandwidth
        ) / hardware.efficiency

    def _end(self, layout: Layout, gradient: int) -> Time:
        loads = tuple(stages_of(self.workload, layout).loads)
        mesh = layout.tp, layout.pp, layout.dp
        return self._ending(*mesh, layout.zero, layout.sequence_parallel, loads, gradient)

    def _time_ending(
        self,
        tp: int,
        pp: int,
        dp: int,
        zero: int,
        summed_on_tp: bool,
        loads: tuple[Layers[int]],
        gradient: int,
    ) -> Time:
        """What follows the last backward, on the rank with the most weights."""
        workload, config = self.workload, self.workload.config
        own, (on_tp, on_dp) = shards(config, tp, 0), self._wires(tp, pp, dp)
        held = partial(held_parameters, workload, tp)
        load = max(loads, key=held)
        part = 1 / dp if zero else 1
        wider = gradient / workload.itemsize
        # Half an all-reduce of gradients is a round, and so is an all-gather of weights.
        rounds = [(wider, wider), (wider, 1), (1,), ()][zero]
        update = Work(
            activations=int(held(load) * state_bytes(config.dtype, gradient, zero, dp)[2])
        )
        replicated = self._moved(total(load, own.replicated) * part, tp) * wider
        table = own.vocab * config.width * part * gradient
        tied_apart = config.tied and not any(load.embedding and load.head for load in loads)
        return Time(
            self.compute(update),
            tp=2 * on_tp.seconds(replicated, 1) * summed_on_tp,
            pp=self.hardware._between(pp, tp, tp * pp * dp).seconds(table, 2) * tied_apart,
            dp=sum(on_dp.seconds(self._moved(held(load), dp) * each, sum(load)) for each in rounds),
        )

    def _wires(self, tp: int, pp: int, dp: int) -> tuple[Wire, Wire]:
        world = tp * pp * dp
        return self.hardware._among(tp, 1, world), self.hardware._among(dp, tp * pp, world)

    def _moved(self, parameters: float, ranks: int) -> float:
        """The bytes that a rank sends to gather these, or to scatter them."""
        return parameters * self.workload.itemsize * (ranks - 1) / ranks


def step_flops(workload: Workload, recompute: str) -> float:
    """Of the whole model's matmuls, with those that are recomputed."""
    costs = layer_costs(workload, Cut(workload.batch_size, 1, 0, False, recompute))
    return total(Layers(1, workload.config.layers, 1), (together(*c.work).flops for c in costs))


def _sum(*times: Time) -> Time:
    return Time(*map(sum, zip(*times)))


def _makespan(
    schedule: str | Schedule,
    pp: int,
    chunks: int | None,
    microbatches: int,
    by_stage: tuple[tuple[float, ...], ...],
    delay: float,
) -> float:
    """Once a pipeline is full, each further pp micro-batches take as long as the last pp did."""
    costs, stages = dict(zip("FBW", by_stage)), len(by_stage[0])

    def of(count: int) -> Schedule:
        return make_schedule(schedule, pp, count, chunks) if isinstance(schedule, str) else schedule

    rounds, rest = divmod(microbatches, pp)
    if rounds < 5 or microbatches * stages <= LONGEST or not isinstance(schedule, str):
        return max(end_times(of(microbatches), costs, delay))
    # It takes pp micro-batches to fill, or twice as many if the ranks have several chunks.
    enough = max(2 + (stages > pp), LONGEST // 2 // stages // pp)
    short, long = (max(end_times(of(n * pp + rest), costs, delay)) for n in (enough - 1, enough))
    busy = [0.0] * pp
    for (kind, _, stage), rank, _ in of(1).order:
        busy[rank] += costs[kind][stage]
    return long + (rounds - enough) * max(long - short, pp * max(busy))
