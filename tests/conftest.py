import gc
import os
import signal

# Ranks on `threads` take turns, and test arrays are tiny: BLAS threads would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# The tests start hundreds of interpreters. With no .pyc files, each would compile ref3d anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import pytest
from hypothesis import HealthCheck, settings

# A shell's background job ignores Ctrl-C, and so would its children. Several tests send one.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Properties are seeded, so a run is repeatable. REF3D_EXAMPLES=2000 makes each of them that long.
settings.register_profile(
    "ref3d", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("ref3d")


def pytest_collection_finish():
    """Spare the garbage collector, which takes 7% of a training test's time by default."""
    gc.freeze()  # the modules and the tests stay to the end
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("posix") and not hasattr(os, "fork"):
        pytest.skip("needs fork, or POSIX's signals, pipes or locks")


@pytest.fixture(params=["threads", pytest.param("shm", marks=pytest.mark.posix)])
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def no_defaults_from_outside(monkeypatch):
    monkeypatch.delenv("REF3D_BACKEND", raising=False)
    monkeypatch.delenv("REF3D_DEVICE", raising=False)
