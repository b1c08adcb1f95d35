"""The examples that train a user's own model."""

import importlib
import re
from dataclasses import replace

import numpy as np
import pytest
from support import ROOT, TINY, python, saved_model

from ref3d import Mesh, nn
from ref3d.inference import export, load_model
from ref3d.testing import assert_trains_like_dense
from ref3d.training import Layout, Trainer

EXAMPLES = ROOT / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.mark.slow
def test_the_encoder_learns_in_3d():
    result = python(EXAMPLES / "encoder.py")
    assert "trains like the dense model" in result.stdout, result.stderr
    assert float(re.search(r"new sequences: (.*)%", result.stdout)[1]) > 95


def test_the_encoder_trains_like_dense_and_padding_changes_nothing(example):
    encoder = example("encoder")
    inputs, targets = encoder.padded_batch(0, rows=5)
    layout = Layout(tp=2, pp=2, sequence_parallel=True, recompute="full", schedule="zb-h1")
    model = encoder.make_layers, encoder.loss
    assert_trains_like_dense(*model, [(inputs, targets)], layout, count=encoder.count)

    trainer = Trainer(Mesh().comm, *model, count=encoder.count)
    repadded = inputs | {"ids": np.where(inputs["is_real"], inputs["ids"], 0)}
    assert (repadded["ids"] != inputs["ids"]).any()
    assert trainer.evaluate(repadded, targets) == trainer.evaluate(inputs, targets)


@pytest.mark.parametrize("family", ["gpt2", pytest.param("llama", marks=pytest.mark.slow)])
def test_lora_saves_whole_adapters_that_give_a_dense_model_its_loss(family, example, tmp_path):
    config = replace(TINY, family=family, layers=1, vocab=256, seq_len=8, dtype="float32")
    export(saved_model(config), tmp_path / "model")
    result = python(EXAMPLES / "lora.py", tmp_path / "model", tmp_path / "adapters.npz")
    assert "trains like the dense model" in result.stdout, result.stderr
    before, after = map(float, re.search(r"loss (.*) before, and (\S*)", result.stdout).groups())
    assert after < before - 0.1

    lora, pretrained = example("lora"), load_model(tmp_path / "model")
    tokens = np.array(pretrained.tokenizer.encode(lora.TEXT)[:36]).reshape(4, 9)
    batch = tokens[:, :-1], tokens[:, 1:]
    untouched = nn.cross_entropy(pretrained.build(Mesh())(batch[0]), batch[1])
    assert untouched.to_dense() == pytest.approx(before, abs=1e-4)

    adapters = np.load(tmp_path / "adapters.npz")
    assert len(adapters) == 8 and all("lora_" in name for name in adapters)
    layers = lambda mesh: lora.with_adapters(mesh, pretrained).layers  # noqa: E731
    dense = Trainer(Mesh().comm, layers, nn.cross_entropy)
    dense.load_weights(adapters)
    assert dense.evaluate(*batch) == pytest.approx(after, abs=1e-4)
