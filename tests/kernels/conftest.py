import functools
import importlib

import cudnn_standin
import pytest

from ref3d.backends.cuda import gpu_problem
from ref3d.kernels.cuda import fused_attention


@pytest.fixture
def cupy():
    if why := gpu_problem():
        pytest.skip(why)
    import cupy

    return cupy


@pytest.fixture
def cudnn(cupy, monkeypatch):
    """The real one if it can run here, and else the stand-in. No verdict on it is left behind."""
    try:
        importlib.import_module("cudnn").create_handle()
    except (ImportError, RuntimeError):
        monkeypatch.setattr(fused_attention, "library", lambda: cudnn_standin)
    choice = importlib.import_module("ref3d.kernels.cuda.attention")
    monkeypatch.setattr(
        choice, "_can_be_trusted", functools.cache(choice._can_be_trusted.__wrapped__)
    )
