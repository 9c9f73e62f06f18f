import os
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread
from types import SimpleNamespace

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
