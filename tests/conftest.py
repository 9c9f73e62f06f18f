import os

import jax
import pytest
from hypothesis import settings

# The closed forms need full precision, which GPUs and TPUs don't give by default.
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
jax.config.update("jax_default_matmul_precision", "highest")
# Several test processes share one accelerator.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield
