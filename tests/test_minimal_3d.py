"""examples/minimal_3d.py: its backward is right, and its check catches a wrong run."""

import importlib.util
import itertools
import re
from types import SimpleNamespace

import numpy as np
import pytest
from support import ROOT, python

import ref3d

SCRIPT = ROOT / "examples" / "minimal_3d.py"


@pytest.fixture
def example(monkeypatch):
    """A fresh copy of the script as a module, whose ranks are threads and so start quickly."""
    monkeypatch.setenv("REF3D_BACKEND", "threads")
    spec = importlib.util.spec_from_file_location("minimal_3d", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def largest_difference(report):
    return float(re.search(r"Largest difference .*: (\S+)", report)[1])


@pytest.mark.slow
def test_the_script_learns_its_text_and_equals_its_dense_run(tmp_path):
    result = python(SCRIPT, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "dp=2, pp=2, tp=2" in result.stdout
    losses = [float(loss) for loss in re.findall(r"^ *\d+ +(\S+) +\S+$", result.stdout, re.M)]
    assert losses[-1] < losses[0] / 2
    assert largest_difference(result.stdout) < 1e-9


def test_the_backward_of_every_weight_matches_finite_differences(example):
    """The dense run shares the backward, so comparing the two runs can't show that it is right."""

    def program(comm):
        dp, pp, tp = example.make_groups(comm, example.Layout())
        tokens, targets = example.rows_of_replica(0, dp)
        weights = example.make_weights(pp, tp)
        named = {(layer, name): w for layer in weights for name, w in weights[layer].items()}
        rng = np.random.default_rng(0)
        for weight in named.values():  # gains start at 1, which would hide a forgotten factor
            weight.data += rng.normal(0, 0.1, weight.data.shape)

        def loss_with(weight, data):
            original, weight.data = weight.data, data
            loss, _ = example.run_stage(tokens, targets, weights, pp, tp)
            weight.data = original
            return loss

        example.run_pipeline(tokens, targets, weights, 2, pp, tp)
        slopes, expected = {}, {}
        for name, weight in named.items():
            direction = rng.normal(size=weight.data.shape)
            step = 1e-8  # so short that no relu's input changes sign
            above = loss_with(weight, weight.data + step * direction)
            below = loss_with(weight, weight.data - step * direction)
            expected[name] = (above - below) / (2 * step)
            slopes[name] = (weight.grad * direction).sum()
        return slopes, expected

    [(slopes, expected)] = ref3d.launch(program, 1)
    assert slopes == pytest.approx(expected, rel=1e-5, abs=1e-6)


def test_no_token_sees_a_later_one(example):
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, example.SEQ, example.WIDTH))
    before, _ = example.attend(q, k, v)
    k[:, -1] += 1
    v[:, -1] += 1
    after, _ = example.attend(q, k, v)
    assert np.array_equal(before[:, :-1], after[:, :-1])
    assert not np.allclose(before[:, -1], after[:, -1])


@pytest.mark.parametrize(
    "sizes",
    [
        {"tp": 4},
        {"dp": 8},
        {"pp": 4, "microbatches": 8},
        {"dp": 2, "pp": 4},
        {"pp": 2, "tp": 4, "microbatches": 4},
        {"dp": 4, "tp": 2, "microbatches": 2},
    ],
    ids=str,
)
def test_other_layouts_equal_the_dense_run(example, sizes, capsys):
    example.main(example.Layout(**sizes), steps=3)
    assert largest_difference(capsys.readouterr().out) < 1e-9


def test_the_stages_together_return_every_weight(example):
    results = example.run(example.Layout(pp=4), steps=1)
    [(_, dense_weights)] = example.run(example.Layout(), steps=1)
    assert [name for _, weights in results for name in weights] == list(dense_weights)


def skipping_one_all_reduce(function, skipped):
    """`function`, whose last argument is a group, without that group's all-reduce `skipped`."""

    def wrong(*arguments):
        *others, group = arguments
        calls = itertools.count()

        def all_reduce(x):
            return x if next(calls) == skipped else group.all_reduce(x)

        return function(*others, SimpleNamespace(all_reduce=all_reduce))

    return wrong


@pytest.mark.parametrize(
    ("name", "skipped"),
    [
        pytest.param("attention", 0, id="g of attention"),
        pytest.param("attention", 1, id="f of attention"),
        pytest.param("mlp", 0, id="g of the MLP"),
        pytest.param("mlp", 1, id="f of the MLP"),
        pytest.param("update", 0, id="the gradients' sum over dp"),
    ],
)
def test_the_check_fails_when_one_all_reduce_is_left_out(example, monkeypatch, name, skipped):
    monkeypatch.setattr(example, name, skipping_one_all_reduce(getattr(example, name), skipped))
    # After one step a wrong gradient has reached no loss, so the weights must give it away.
    with pytest.raises(SystemExit, match="trained different models"):
        example.main(example.Layout(dp=2, pp=2, tp=2, microbatches=2), steps=1)


@pytest.mark.parametrize("sizes", [{"tp": 8}, {"pp": 3}, {"dp": 4, "microbatches": 4}], ids=str)
def test_a_layout_that_does_not_cut_evenly_is_refused(example, sizes):
    with pytest.raises(ValueError, match="does not cut evenly"):
        example.run(example.Layout(**sizes), steps=1)


def test_the_files_to_read_next_exist():
    paths = re.findall(r"^#   (\S+/\S+)", SCRIPT.read_text(), re.M)
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
