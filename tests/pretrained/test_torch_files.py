"""Files built by hand in PyTorch's format. Those that PyTorch writes are in tests/peers."""

import zipfile

import numpy as np
import pytest

from mmjax import UserError
from mmjax.pretrained.torch_files import read_torch_file


def tensor(offset, size, stride):
    """The pickle of a vector that views storage 0."""
    storage = "(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nI6\ntQ"
    return f"ctorch._utils\n_rebuild_tensor_v2\n({storage}I{offset}\n(I{size}\nt(I{stride}\nttR"


def read(folder, values=range(6), **pickles):
    items = "".join(f"V{name}\n{pickled}" for name, pickled in pickles.items())
    with zipfile.ZipFile(folder / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", f"({items}d.")
        archive.writestr("a/data/0", np.array(values, "<f4").tobytes())
    return read_torch_file(folder / "a.pt")


@pytest.mark.parametrize(
    "call",
    [
        "cos\nmkdir\n(Vran\ntR",
        "(Vran\nios\nmkdir\n",
        "cbuiltins\nexec\n(Vopen('ran', 'w')\ntR",
        "cbuiltins\ngetattr\n(cpathlib\nPath\n(Vran\ntRVtouch\ntR(tR",
        "cmakes_a_file\nanything\n",
    ],
)
def test_a_checkpoint_runs_and_imports_nothing(tmp_path, monkeypatch, call):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "makes_a_file.py").write_text("anything = open('ran', 'w').close()")
    tensors = read(tmp_path, args=call, weight=tensor(1, 3, 2))
    assert {name: list(values) for name, values in tensors.items()} == {"weight": [1, 3, 5]}
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("stored", "view"), [(6, (2, 3, 2)), (6, (-1, 1, 1)), (6, (0, 2, -1)), (0, (0, 9, 1))]
)
def test_a_tensor_cannot_reach_outside_its_storage(tmp_path, stored, view):
    with pytest.raises(UserError, match="outside its storage"):
        read(tmp_path, range(stored), weight=tensor(*view))
