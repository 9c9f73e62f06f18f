import jax
import numpy as np
import pytest

import mmjax
from tests.helpers import assert_same_run, python

ON_FOUR_DEVICES = """
import sys
import jax, mmjax
from mmjax.devices import split_over
from tests.helpers import tiny_config

assert split_over(jax.devices()).shard_shape((32,)) == (8,)
config = tiny_config()
config.batch_size = 50
mmjax.run(config, sys.argv[1])
mmjax.generate(sys.argv[1], sys.argv[2], count=13, batch_size=5)
"""


@pytest.mark.slow
def test_four_devices_give_the_run_of_one_and_their_checkpoints_load_on_it(finished, tmp_path):
    workdir, out = tmp_path / "run", tmp_path / "samples.npz"
    process = python(
        "-c", ON_FOUR_DEVICES, workdir, out, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4"
    )
    assert process.returncode == 0, process.stderr
    assert_same_run(workdir, finished)
    samples = mmjax.load(workdir)(jax.random.key(0), 13)
    np.testing.assert_allclose(samples, np.load(out)["samples"], atol=1e-5)
