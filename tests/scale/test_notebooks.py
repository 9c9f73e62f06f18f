import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

from tests.helpers import ROOT


@pytest.mark.smoke
@pytest.mark.parametrize(("name", "figures"), [("tour", 3), ("cifar10", 1)])
def test_a_notebook_runs_and_shows_its_figures_and_report(name, figures, tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).integers(0, 99, (200, 32, 32, 3), "u1"))
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)
    (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    cell.source += "\nVARIANT, COUNT, DATA = ':smoke', 200, 'x.npy'"
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", ())]
    assert sum("image/png" in data for data in shown) == figures
    assert any("Marginal Matching on" in data.get("text/html", "") for data in shown)
