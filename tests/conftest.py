import os
import shutil
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread
from types import SimpleNamespace

import jax
import pytest
from filelock import FileLock
from hypothesis import settings
from jax.experimental.compilation_cache import compilation_cache

import mmjax
from tests.helpers import tiny_config

# The closed forms need full precision, which GPUs and TPUs don't give by default.
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
jax.config.update("jax_default_matmul_precision", "highest")
# Several test processes share one accelerator.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared(tmp_path_factory, worker_id):
    """A folder that all test processes see."""
    base = tmp_path_factory.getbasetemp()
    return base if worker_id == "master" else base.parent


@pytest.fixture(scope="session", autouse=True)
def compile_once(shared):
    """Many tests train the same small networks."""
    jax.config.update("jax_compilation_cache_dir", str(shared / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # With a limit, JAX locks the folder.
    jax.config.update("jax_compilation_cache_max_size", 2**31)
    compilation_cache.reset_cache()


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty cache folder, in place of the user's."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("MMJAX_CACHE", str(folder))
    return folder


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture
def server(tmp_path_factory, monkeypatch):
    """Serves `.folder` on loopback, and notes `.requests`. With `.cut`, it hangs up half way."""
    state = SimpleNamespace(folder=tmp_path_factory.mktemp("served"), requests=[], cut=False)

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            state.requests.append(self.path)

        def copyfile(self, source, destination):
            content = source.read()
            destination.write(content[: len(content) // 2] if state.cut else content)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=state.folder)) as http:
        state.url = f"http://127.0.0.1:{http.server_port}"
        Thread(target=http.serve_forever, args=[0.01]).start()
        yield state
        http.shutdown()


@pytest.fixture(scope="session")
def finished(shared):
    """An undisturbed run of the tiny config, made once for all test processes. Don't change it."""
    workdir = shared / "finished"
    with FileLock(workdir.with_suffix(".lock")):
        if not (workdir / "results.json").exists():
            mmjax.run(tiny_config(), workdir)
    return workdir


@pytest.fixture
def workdir(finished, tmp_path):
    """A copy of that run, in another place."""
    return shutil.copytree(finished, tmp_path / "copy")


@pytest.fixture
def compiled(tmp_path):
    """Variables with which processes that come one after another compile each program once."""
    return {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
