"""A rival starts after the first writer, and finishes while that one is still at work."""

import errno
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mmjax
from mmjax import UserError
from mmjax.experiment import generation, inversion
from mmjax.storage.files import atomic_write
from mmjax.storage.samples import write_csv, write_npz, write_pngs

IMAGES = np.zeros((2, 4, 4, 1), np.uint8)


def interrupted_by(rival):
    yield IMAGES
    rival()
    yield IMAGES


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("write", [write_npz, write_csv])
def test_the_first_to_finish_leaves_its_whole_file_and_the_other_is_refused(
    write, overwrite, tmp_path
):
    write(tmp_path / "alone", [IMAGES + 7], 2)
    batches = interrupted_by(lambda: write(tmp_path / "out", [IMAGES + 7], 2, (), overwrite))
    with pytest.raises(UserError, match="Another process wrote"):
        write(tmp_path / "out", batches, 4, (), overwrite)
    assert (tmp_path / "out").read_bytes() == (tmp_path / "alone").read_bytes()
    assert names(tmp_path) == ["alone", "out"]


@pytest.mark.parametrize("hard_links", [True, False])
def test_without_overwrite_another_programs_file_is_kept(hard_links, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not hard_links:
        monkeypatch.setattr(Path, "hardlink_to", unsupported)
    batches = interrupted_by(lambda: (tmp_path / "taken").write_text("mine"))
    with pytest.raises(UserError, match="Another process wrote"):
        write_csv(tmp_path / "taken", batches, 4, overwrite=False)
    write_csv(tmp_path / "free", [np.ones((1, 2))], 1, overwrite=False)
    found = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert found == {"taken": "mine", "free": "1,1\n"}


def test_a_rival_that_fails_does_no_harm_and_a_killed_ones_draft_is_cleared(tmp_path):
    def fail():
        with pytest.raises(ZeroDivisionError):
            write_csv(tmp_path / "out", interrupted_by(lambda: 1 / 0), 4)

    never_closed = atomic_write(tmp_path / "out")
    never_closed.__enter__().write(b"half")
    write_csv(tmp_path / "out", interrupted_by(fail), 4)
    np.testing.assert_array_equal(np.loadtxt(tmp_path / "out", delimiter=","), np.zeros((4, 16)))
    assert names(tmp_path) == ["out"]


def test_a_folder_gets_the_pictures_of_one_writer(tmp_path):
    def rival(message):
        with pytest.raises(UserError, match=message):
            write_pngs(tmp_path, [IMAGES + 7] * 6, 12)

    write_pngs(tmp_path, interrupted_by(lambda: rival("Another process")), 4)
    rival("not empty")
    assert names(tmp_path) == ["0.png", "1.png", "2.png", "3.png"]
    assert not any(np.any(Image.open(path)) for path in tmp_path.iterdir())


@pytest.mark.parametrize("command", [generation, inversion])
def test_a_command_keeps_a_file_that_appears_after_its_first_check(
    command, finished, tmp_path, monkeypatch
):
    out, open_run = tmp_path / "out.npz", command.open_run

    def open_run_while_a_rival_finishes(*arguments, **options):
        out.write_text("mine")
        return open_run(*arguments, **options)

    def call(**options):
        if command is generation:
            return mmjax.generate(finished, out, count=11, **options)
        return mmjax.invert_data(finished, tmp_path / "x.npy", out, solver="euler", **options)

    np.save(tmp_path / "x.npy", np.eye(2))
    monkeypatch.setattr(command, "open_run", open_run_while_a_rival_finishes)
    with pytest.raises(UserError, match="Another process wrote"):
        call()
    assert out.read_text() == "mine"
    call(overwrite=True)
    assert np.load(out).files
