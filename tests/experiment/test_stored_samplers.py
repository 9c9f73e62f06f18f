"""Saved samplers and sliced flows of format 2 must keep giving their samples. Never remake these.

The fixture's sampler has a transport with modes, classes and a continuous condition. Its sliced
flow has classes and a known column. Both were fitted to synthetic rows.
"""

import tarfile

import jax
import jax.numpy as jnp
import numpy as np

import mmjax
from tests.helpers import ROOT, gaussian_velocity

KEY, COUNT = jax.random.key(0), 100
COND = {"class": np.arange(COUNT) % 2, "value": np.linspace(-2, 2, COUNT, dtype=np.float32)}


def velocity(t, x, cond):
    weights = jnp.zeros((3, 5_000))
    return gaussian_velocity(t, x) + x @ weights @ weights.T


def samples(folder):
    sampler, flow = mmjax.load(folder / "sampler", velocity), mmjax.swf.load(folder / "sliced")
    given = np.tile(COND["value"][:, None], 3)
    return sampler(KEY, COUNT, cond=COND), flow.inpaint(KEY, given, labels=COND["class"])


def test_a_sampler_and_a_sliced_flow_give_the_samples_that_they_gave(tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/format_2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for found, expected in zip(samples(tmp_path), np.load(tmp_path / "samples.npy"), strict=True):
        # Rounding may send a sample to another mode.
        assert np.isclose(found, expected, atol=1e-2).all(axis=1).mean() > 0.95
