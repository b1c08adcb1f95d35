from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nesting import nested_in_any_order
from support import examples, on_mesh

from ref3d import Mesh, ParallelTensor, Partial, Ref3dError, Replicate, Shard, partition
from ref3d.sharding.geometry import Sharding, all_coords, sharding_of_shards
from ref3d.sharding.moves import route
from ref3d.testing.strategies import meshes, shapes


@st.composite
def shardings(draw, count=1):
    mesh, shape = draw(meshes(("a", "b", "c"), 24)), draw(shapes(0, 3, 0, 7))
    axes = tuple(mesh.items())
    return [Sharding.of(shape, axes, draw(nested_in_any_order(shape, mesh))) for _ in range(count)]


@given(st.integers(0, 30), st.integers(1, 5), st.integers(1, 5))
def test_default_cuts_are_array_splits_nested_in_mesh_order(length, outer, inner):
    sharding = Sharding.of((length,), (("a", outer), ("b", inner)), {"b": Shard(0), "a": Shard(-1)})
    values = np.arange(length)
    for i, j in all_coords(sharding.axes):
        expected = np.array_split(np.array_split(values, outer)[i], inner)[j]
        assert np.array_equal(values[sharding.slices((i, j))], expected)


def test_a_higher_level_cuts_the_pieces_of_an_axis_that_is_later_in_the_mesh():
    sharding = Sharding.of((10,), (("a", 2), ("b", 2)), {"a": Shard(0, level=7), "b": Shard(0)})
    assert sharding.by_axis() == {"a": Shard(0, level=1), "b": Shard(0)}
    starts = [sharding.slices(at)[0].start for at in all_coords(sharding.axes)]
    assert starts == [0, 5, 3, 8]
    outer_alone = sharding.updated({"a": Replicate()})
    assert [move.kind for move in route(outer_alone, sharding)] == ["slice"]
    assert [move.kind for move in route(sharding, outer_alone)] == ["all_gather"]


@examples(200)
@given(shardings())
def test_shards_cover_each_element_once_per_copy_and_give_their_sharding_back(drawn):
    [sharding] = drawn
    covered, coords = np.zeros(sharding.shape, int), all_coords(sharding.axes)
    for at in coords:
        covered[sharding.slices(at)] += 1
    kinds = zip(sharding.axes, sharding.placements)
    assert (covered == np.prod([n for (_, n), p in kinds if not isinstance(p, Shard)])).all()
    rough = {
        a: replace(p, sizes=None) if isinstance(p, Shard) else p
        for a, p in sharding.by_axis().items()
    }
    local_shapes = {at: sharding.local_shape(at) for at in coords}
    assert sharding_of_shards(local_shapes, sharding.axes, rough) == sharding


@examples(300)
@given(shardings(2))
def test_a_route_changes_one_axis_at_a_time_and_each_at_most_twice(drawn):
    now, target = drawn
    moves = route(now, target)
    for move in moves:
        changed = [i for i, p in enumerate(now.placements) if p != move.after.placements[i]]
        assert (move.before, changed) == (now, [move.axis])
        now = move.after
    assert now == target
    assert all(sum(move.axis == axis for move in moves) <= 2 for axis in range(3))


@pytest.mark.parametrize(
    ("before", "after", "kind"),
    [
        (Replicate(), Shard(0), "slice"),
        (Shard(0), Replicate(), "all_gather"),
        (Shard(0), Shard(1), "all_to_all"),
        (Shard(0), Shard(0, (1, 3)), "all_to_all"),
        (Partial(), Replicate(), "all_reduce"),
        (Partial(), Shard(1), "reduce_scatter"),
    ],
)
def test_one_change_is_one_textbook_move(before, after, kind):
    source, target = (Sharding.of((4, 4), (("tp", 2),), {"tp": p}) for p in (before, after))
    assert [move.kind for move in route(source, target)] == [kind]


@pytest.mark.parametrize(
    ("given_placements", "message"),
    [
        ({"pp": Shard(0)}, "no axis 'pp'"),
        ({"tp": Shard(2)}, "dim 2 is out of range"),
        ({"tp": Shard(0, (1, 1))}, "add up to 5"),
        ({"tp": Shard(0, (5,))}, "give 2 sizes"),
        ({"tp": Replicate}, r"must be Replicate\(\)"),
        ([Shard(0)], "must map axis names"),
    ],
)
def test_bad_placements_say_what_to_do(given_placements, message):
    with pytest.raises(Ref3dError, match=message):
        Sharding.of((5, 3), (("tp", 2),), given_placements)


GRID = {"r": 2, "c": 2}


@pytest.mark.parametrize(
    ("made", "offsets", "last_shape"),
    [
        (partition.by_row((5, 4), {"tp": 2}), [(0, 0), (3, 0)], (2, 4)),
        (partition.by_column((5, 4), {"tp": 3}), [(0, 0), (0, 2), (0, 3)], (5, 1)),
        (partition.by_batch((3, 4, 2), {"dp": 2}), [(0, 0, 0), (2, 0, 0)], (1, 4, 2)),
        (partition.by_sequence((3, 4, 2), {"tp": 2}), [(0, 0, 0), (0, 2, 0)], (3, 2, 2)),
        (partition.by_row((4, 4), GRID, "c"), [(0, 0), (2, 0), (0, 0), (2, 0)], (2, 4)),
        (partition.by_block((5, 3), GRID), [(0, 0), (0, 2), (3, 0), (3, 2)], (2, 1)),
        (partition.by_sizes((2, 6), {"tp": 3}, [1, 0, 5], dim=1), [(0, 0), (0, 1), (0, 1)], (2, 5)),
        (partition.auto((3, 100), {"tp": 2}), [(0, 0), (0, 50)], (3, 50)),
        (partition.auto((8, 8), GRID), [(0, 0), (0, 4), (4, 0), (4, 4)], (4, 4)),
        (partition.auto((1, 8), GRID), [(0, 0), (0, 2), (0, 4), (0, 6)], (1, 2)),
    ],
)
def test_a_partition_lists_the_shards_that_ranks_really_get(made, offsets, last_shape):
    assert [shard.offset for shard in made.shards] == offsets
    assert made.shards[-1].shape == last_shape
    dense = np.arange(np.prod(made.shape)).reshape(made.shape)
    held = on_mesh(
        lambda m: ParallelTensor.from_dense(dense, m, made.placements).local, **made.mesh
    )
    for rank, offset, shape in made.shards:
        box = tuple(slice(start, start + length) for start, length in zip(offset, shape))
        assert np.array_equal(held[rank], dense[box])


def test_a_partition_does_not_guess_its_axis():
    with pytest.raises(Ref3dError, match="which of the axes r, c"):
        partition.by_row((4, 4), GRID)
    with pytest.raises(Ref3dError, match="two axes"):
        partition.by_block((4, 4), {"tp": 2})


@pytest.mark.parametrize("axis", ["cp", "ep", "dp_replicate", "other"])
def test_an_axis_that_the_mesh_lacks_is_refused(axis):
    mesh = Mesh(tp=1)
    for key in axis, ("tp", axis):
        with pytest.raises(ValueError, match=f"no axis '{axis}'"):
            ParallelTensor.zeros(4, mesh, {key: Shard(0)})
    with pytest.raises(ValueError, match=f"no axis '{axis}'"):
        mesh.group(axis)


def test_a_tuple_of_axes_gives_each_the_placement_and_may_not_repeat_one():
    axes = ("a", 2), ("b", 3), ("c", 2)
    together = Sharding.of((7, 2), axes, {("a", "b"): Shard(0), "c": Shard(1)})
    assert together is Sharding.of((7, 2), axes, {"a": Shard(0), "b": Shard(0), "c": Shard(1)})
    with pytest.raises(ValueError, match="'b' twice"):
        Sharding.of((7, 2), axes, {("a", "b"): Shard(0), "b": Shard(1)})
