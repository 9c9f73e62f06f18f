import sys

import numpy as np
import pytest

from tests.helpers import python

WORK = """
import re, sys, pathlib
import mmjax, numpy as np
from mmjax.data.batches import examples_at
from mmjax.data.sources import read_source
from mmjax.data.splits import split_source
from mmjax.data.units import Units
from mmjax.training.marginals import fill_store
from mmjax.metrics.distances import summarise
from mmjax.storage.marginal_store import MarginalStore

data = split_source(read_source(path := pathlib.Path(sys.argv[1]))).train
units = Units.fit(data, standardise=False)
summarise((units.encode(batch[:, 0, :, 0]) for batch in data.batches()), len(data))
store = MarginalStore(path.with_suffix(""), (1, len(data), *units.shape))
sampler = mmjax.Sampler(lambda t, x: -x, units.shape, np.linspace(0, 1, 2), "euler")
ends = lambda start, stop: (examples_at(data, units, False, 0, start, stop), None)
fill_store(store, sampler, ends, [0], backwards=True, batch_size=256)
assert store.filled == len(data)
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak from /proc.")
def test_ten_times_the_data_takes_little_more_memory(tmp_path):
    images, peaks = np.random.default_rng(0).integers(0, 256, (8_000, 32, 32, 3), "u1"), []
    for times in (1, 10):
        np.savez(path := tmp_path / f"{times}.npz", np.tile(images, (times, 1, 1, 1)))
        # With the cache, only the first peak would include the compiler's memory.
        process = python("-c", WORK, path, JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="0")
        assert process.returncode == 0, process.stderr
        peaks.append(int(process.stdout))
    assert peaks[1] < 1.2 * peaks[0]
