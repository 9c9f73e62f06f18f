import importlib.metadata
import json
import re
import sys
from types import SimpleNamespace

import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize("notebook", ["tour", "cifar10"])
@pytest.mark.parametrize(
    ("installed", "wanted"),
    [
        ("jax_cuda12_plugin", "jax[cuda12]"),
        ("jax-cuda13-plugin", "jax[cuda13]"),
        ("libtpu", "jax[tpu]"),
        ("numpy", "jax[]"),
    ],
)
def test_a_notebook_upgrades_jaxs_plugin_with_jax(notebook, installed, wanted, monkeypatch):
    def pip(line):
        commands.append(line)
        sys.modules["mmjax"] = SimpleNamespace()

    commands = []
    cells = json.loads((ROOT / f"notebooks/{notebook}.ipynb").read_bytes())["cells"]
    code = "".join(cells[1]["source"]).replace('PACKAGE = ""', 'PACKAGE = "a.whl"')
    monkeypatch.setitem(sys.modules, "mmjax", None)
    found = [SimpleNamespace(name=installed)]
    monkeypatch.setattr(importlib.metadata, "distributions", lambda: found)
    exec(re.sub("%pip (.*)", r"pip(f'\1')", code), {"pip": pip})
    assert commands == [f'install --quiet a.whl "{wanted}"']
