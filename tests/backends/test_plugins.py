import json
import os
import re

import pytest
from support import ROOT, python


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The manual's backend and a broken one, as pip would install their package."""
    manual = (ROOT / "docs" / "backends.md").read_text()
    (tmp_path / "queues.py").write_text(
        re.search(r"```python\n(# queues.py.*?)```", manual, re.S)[1]
    )
    group, name, target = re.search(r'entry-points\."(.*)"\]\n(\w+) = "(.*)"', manual).groups()
    (info := tmp_path / "queues-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: queues\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        f"[{group}]\n{name} = {target}\nbroken = absent:backend\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


@pytest.mark.slow
def test_the_manuals_backend_conforms_and_trains(installed):
    check = "from ref3d.testing import *; assert_backend_conforms('queues', world_sizes=[1, 3])"
    result = python("-c", check)
    assert result.returncode == 0, result.stderr
    flags = "--backend queues --tp 2 --pp 2 --batch-size 2 --layers 2 --width 16"
    assert python("-m", "ref3d", "verify", *flags.split()).returncode == 0


def test_a_broken_plugin_is_listed_and_spoils_no_other(installed):
    rows = json.loads(python("-m", "ref3d", "backends", "--json").stdout)
    on_cpu = {row["backend"]: row for row in rows if row["device"] != "cuda"}
    assert all(on_cpu[name]["available"] for name in ("threads", "queues"))
    assert on_cpu["shm"]["available"] == hasattr(os, "fork")
    assert "absent:backend fails to load" in on_cpu["broken"]["problem"]
    assert re.search(r"^queues +cpu +yes", python("-m", "ref3d", "backends").stdout, re.M)
