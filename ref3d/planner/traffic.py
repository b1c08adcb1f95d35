"""The bytes that a rank sends in a step for its weights and their gradients.

Nothing is restated here but when each redistribution happens. The shardings, the buckets and the
messages are the trainer's own.
"""

from collections import Counter

from ref3d.comm.direct import all_gather_bytes, all_reduce_bytes, reduce_scatter_bytes
from ref3d.nn import Parameter
from ref3d.sharding.fusion import Journey, Message, rounds
from ref3d.sharding.geometry import PIPELINE_AXIS, Coords, Sharding
from ref3d.sharding.placements import Partial, Replicate
from ref3d.tensor.autograd import collecting_sharding
from ref3d.training.buckets import gradient_buckets, in_buckets
from ref3d.training.layout import BATCH_AXES, SEQUENCE_AXIS, Layout
from ref3d.training.model import Model
from ref3d.training.zero import shardings_of, sums_each_microbatch


def bytes_for_weights(model: Model, at: Coords, microbatches: int) -> dict[str, int]:
    """On each mesh axis, for a model on paper."""
    layout = model.layout
    pipeline_rank = model.pipeline_rank_at(at)

    # How often each group of tensors is redistributed together. Like layers make like groups.
    times: Counter[tuple[Journey, ...]] = Counter()
    for bucket in gradient_buckets(model, pipeline_rank):
        early, late, updated = zip(*(_journeys(weight, layout) for weight in bucket))
        times[early] += microbatches if sums_each_microbatch(layout.zero) else 1
        times[late] += 1
        times[updated] += 1
    for layer in model.layers_of(pipeline_rank):
        for bucket in in_buckets(layer.weights, layout.bucket_bytes):
            lies = [(shardings_of(each.sharding, layout.zero), each.dtype) for each in bucket]
            gather = tuple(Journey(own.at_rest, own.in_use, dtype) for own, dtype in lies)
            times[gather] += 2 * microbatches  # for F, and again for B

    sent = dict.fromkeys(model.mesh.shape, 0)
    for journeys, count in times.items():
        for messages in rounds(journeys):
            for message in messages:
                sent[message.axis_name] += count * _bytes_of(message, at)

    for weight, holders in model.holders.items():
        if len(holders) > 1 and pipeline_rank in holders:  # a GPT ties one weight at most
            size = shardings_of(weight.sharding, layout.zero).state.local_size(at)
            itemsize = layout.dtype_of_gradient(weight.dtype).itemsize
            place = holders.index(pipeline_rank)
            sent[PIPELINE_AXIS] += all_reduce_bytes(size, itemsize, len(holders), place)
    return sent


def _journeys(weight: Parameter, layout: Layout) -> tuple[Journey, Journey, Journey]:
    """Of a gradient during backward; of the same after it; and of the updated weight."""
    lies = shardings_of(weight.sharding, layout.zero)
    dtype = layout.dtype_of_gradient(weight.dtype)
    arrives = _gradient_as_it_arrives(lies.in_use, layout)
    kept = (
        collecting_sharding(lies.state, (arrives,))
        if sums_each_microbatch(layout.zero)
        else lies.state
    )
    return (
        Journey(arrives, kept, dtype),
        Journey(kept, lies.state, dtype),
        Journey(lies.state, lies.at_rest, weight.dtype),
    )


def _gradient_as_it_arrives(weight: Sharding, layout: Layout) -> Sharding:
    """It is Partial wherever a copy of the weight meets only some of the tokens."""
    cutting_tokens = [*BATCH_AXES, SEQUENCE_AXIS] if layout.sequence_parallel else BATCH_AXES
    placements = weight.by_axis()
    pending = [axis for axis in cutting_tokens if placements.get(axis) == Replicate()]
    return weight.updated(dict.fromkeys(pending, Partial()))


def _bytes_of(message: Message, at: Coords) -> int:
    moves = list(message.moves.values())
    before = sum(move.before.local_size(at) for move in moves)
    after = sum(move.after.local_size(at) for move in moves)
    itemsize = message.dtype.itemsize
    axis = moves[0].axis
    ranks = moves[0].before.axes[axis][1]
    if message.kind == "all_reduce":
        return all_reduce_bytes(before, itemsize, ranks, at[axis])
    if message.kind == "reduce_scatter":
        return reduce_scatter_bytes(before * itemsize, after * itemsize)
    return all_gather_bytes(before * itemsize, ranks)
