"""A user's loss gives the result of one micro-batch, or is refused."""

from functools import partial

import numpy as np
import pytest
from support import TINY, rough_gpt, token_batches

import ref3d
from ref3d import ParallelTensor, Ref3dError, nn
from ref3d.testing import assert_trains_like_dense
from ref3d.training import Layout, Trainer

[(INPUTS, TARGETS)] = token_batches(TINY, 4, steps=1)
TARGETS[1, :2] = -100  # so that the rows differ in how many targets count
LAYOUTS = [Layout(pp=2), Layout(dp=2, tp=2, microbatches=2, zero=2)]


def sum_over_count(logits, targets):
    return nn.cross_entropy(logits, targets, reduction="sum") / (targets != -100).sum()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_microbatch_of_ignored_targets_counts_for_nothing(layout):
    targets = np.where(np.arange(4)[:, None] < 2, -100, TARGETS)
    assert_trains_like_dense(rough_gpt(TINY), sum_over_count, [(INPUTS, targets)] * 2, layout)


def outcome(loss, targets, layout, **options):
    """From every rank: the message of a refusal, and the steps that then count as taken."""

    def program(comm):
        trainer = Trainer(comm, rough_gpt(TINY), loss, layout=layout, **options)
        try:
            trainer.step(INPUTS, targets)
        except Ref3dError as error:
            return str(error), trainer.steps_taken
        return None, trainer.steps_taken

    return set(ref3d.launch(program, layout.world_size, backend="threads"))


def in_16_bits(change):
    return lambda y, t: nn.cross_entropy(change(y.astype("bfloat16")), t)


PADDED = np.where(TARGETS == -100, 0, np.maximum(TARGETS, 1))
NO_MEANS = {
    "a sum": (partial(nn.cross_entropy, reduction="sum"), TARGETS, {}),
    "ignores 0": (partial(nn.cross_entropy, ignore_index=0), PADDED, {}),
    "ignores what the trainer counts": (nn.cross_entropy, TARGETS, {"ignore_index": None}),
    "counts what the trainer ignores": (nn.cross_entropy, PADDED, {"ignore_index": 0}),
    "a sum beside a mean": (lambda y, t: nn.cross_entropy(y, t) + len(y), TARGETS, {}),
    "a slight interaction in 16 bits": (in_16_bits(lambda y: y - y.mean(0) / 128), TARGETS, {}),
    "a root of a mean": (lambda y, t: nn.cross_entropy(y, t).sqrt(), TARGETS, {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", NO_MEANS)
def test_a_loss_that_is_no_mean_is_refused_on_all_ranks_where_that_would_matter(kind, layout):
    loss, targets, options = NO_MEANS[kind]
    [(message, steps)] = outcome(loss, targets, layout, **options)
    assert "not a mean" in message and "ignore_index" in message and steps == 0
    assert outcome(loss, targets, Layout(dp=2), **options) == {(None, 1)}


def test_the_refusal_of_a_guard_against_dividing_by_zero_names_it():
    def guarded(logits, targets):
        count = (targets != -100).sum().astype("float64")
        return nn.cross_entropy(logits, targets, reduction="sum") / (count + 1e-6)

    [(message, _)] = outcome(guarded, TARGETS, Layout(microbatches=4))
    assert "mask.sum() + 1e-6, leave that out" in message


def test_the_check_waits_for_a_batch_in_which_some_target_counts():
    loss = NO_MEANS["a sum"][0]
    trainer = Trainer(ref3d.Mesh().comm, rough_gpt(TINY), loss, layout=Layout(microbatches=2))
    assert trainer.step(INPUTS, np.full_like(TARGETS, -100)).loss == 0
    with pytest.raises(Ref3dError, match="not a mean"):
        trainer.step(INPUTS, TARGETS)


@pytest.mark.parametrize("padding", [0, -1])
def test_the_check_runs_again_when_padding_first_comes(padding):
    loss = partial(nn.cross_entropy, ignore_index=padding)
    trainer = Trainer(ref3d.Mesh().comm, rough_gpt(TINY), loss, layout=Layout(microbatches=2))
    trainer.step(INPUTS, np.maximum(TARGETS, 1))
    with pytest.raises(Ref3dError, match="not a mean"):
        trainer.step(INPUTS, np.where(PADDED == 0, padding, PADDED))


def test_one_ignored_target_in_any_microbatch_shows():
    inputs, targets = np.zeros((32, 5), int), np.ones((32, 5), int)
    targets[21, 3] = 7
    loss = partial(nn.cross_entropy, ignore_index=7)
    trainer = Trainer(ref3d.Mesh().comm, rough_gpt(TINY), loss, layout=Layout(microbatches=8))
    with pytest.raises(Ref3dError, match=r"not a mean.* rows 20:24"):
        trainer.step(inputs, targets)


def test_evaluate_refuses_a_loss_that_is_no_mean():
    loss = NO_MEANS["a sum"][0]
    trainer = Trainer(ref3d.Mesh().comm, rough_gpt(TINY), loss, layout=Layout(microbatches=2))
    with pytest.raises(Ref3dError, match="not a mean"):
        trainer.evaluate(INPUTS, TARGETS)


def with_noise(logits, targets):
    return nn.cross_entropy(nn.Dropout(0.5)(logits), targets)


def for_two_rows_alone(logits, targets):
    return nn.cross_entropy(logits + ParallelTensor.zeros((2, 1, 1), logits.mesh), targets)


@pytest.mark.parametrize(
    ("loss", "targets", "options"),
    [
        (sum_over_count, TARGETS, {}),
        (partial(nn.cross_entropy, ignore_index=0), PADDED, {"ignore_index": 0}),
        (lambda y, t: 3 * nn.cross_entropy(y, t) + 1, TARGETS, {}),
        (lambda y, t: nn.cross_entropy(y.astype("bfloat16"), t), TARGETS, {}),
        (
            lambda y, t: (y - y.mean(2, keepdims=True)).mean(),
            abs(TARGETS),
            {},
        ),  # 0, but for rounding
        (lambda y, t: (y.astype("bfloat16") ** 2 + 9).mean().astype(y.dtype), abs(TARGETS), {}),
        (lambda y, t: nn.cross_entropy(y.astype("float32"), t).astype(y.dtype), TARGETS, {}),
        (with_noise, TARGETS, {}),
        (for_two_rows_alone, TARGETS, {}),
    ],
)
def test_a_loss_that_is_a_mean_is_accepted(loss, targets, options):
    assert outcome(loss, targets, Layout(pp=2), **options) == {(None, 1)}


def test_a_loss_may_communicate_and_once_it_has_passed_sees_only_real_rows():
    def program(comm):
        seen = []

        def loss(logits, targets):
            seen.append(comm.all_reduce(targets.shape[0]).item() // comm.size)
            return nn.cross_entropy(logits, targets)

        trainer = Trainer(comm, rough_gpt(TINY), loss, layout=Layout(dp=3, microbatches=2))
        trainer.evaluate(INPUTS, TARGETS)
        seen.clear()
        trainer.evaluate(INPUTS, TARGETS)
        return sum(seen), trainer.step(INPUTS, TARGETS).step

    assert ref3d.launch(program, 3, backend="threads") == [(4, 1)] * 3
