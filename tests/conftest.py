import gc
import os
import shutil
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from types import SimpleNamespace

import jax
import pytest
from filelock import FileLock
from hypothesis import settings
from jax.experimental.compilation_cache import compilation_cache

import mmjax
from tests.helpers import tiny_config


def configure_jax(**options):
    """Sets JAX's options for this process, and for the processes that tests start."""
    for name, value in options.items():
        jax.config.update(f"jax_{name}", value)
        os.environ[f"JAX_{name.upper()}"] = str(value)


# The closed forms need full precision, which GPUs and TPUs don't give by default.
configure_jax(default_matmul_precision="highest")
# Several test processes share one accelerator.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

# The tests' programs are small, so optimising them takes longer than it saves. With XLA_FLAGS set,
# even to nothing, they are compiled as it says.
QUICK_COMPILATION = [
    "--xla_backend_optimization_level=0",
    "--xla_cpu_parallel_codegen_split_count=1",
]
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILATION))
# Tracing makes many short-lived objects, and by default Python looks for cycles after every 700.
gc.set_threshold(50_000)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_xdist_setupnodes():
    # Each worker has one core, and a library's idle threads would spin on the other workers'.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_runtest_teardown(item, nextitem):
    # All the long tests' compiled programs together would exhaust a process's memory maps.
    is_long = item.get_closest_marker("slow") or item.get_closest_marker("smoke")
    if is_long and nextitem and nextitem.path != item.path:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def shared(tmp_path_factory, worker_id):
    """A folder that all test processes see."""
    base = tmp_path_factory.getbasetemp()
    return base if worker_id == "master" else base.parent


@pytest.fixture(scope="session", autouse=True)
def compile_once(shared):
    """Many tests train the same small networks. Name a folder to keep them for the next session."""
    configure_jax(
        compilation_cache_dir=os.environ.get("JAX_COMPILATION_CACHE_DIR", str(shared / "compiled")),
        persistent_cache_min_compile_time_secs=0.0,
        # With a limit, JAX reads the whole folder at every write.
        compilation_cache_max_size=-1,
    )
    compilation_cache.reset_cache()


@pytest.fixture(autouse=True)
def undrawn_figures(request, monkeypatch):
    """Reports build their figures, but only the smoke runs and `finished` turn them into pixels."""
    if not request.node.get_closest_marker("smoke"):
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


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
    """Serves `.folder` on loopback, and notes `.requests` and the bytes `.sent`.

    Each request takes one of `.faults`: "busy" is a 503, "cut" hangs up half way, and "whole"
    ignores a range.
    """
    folder = tmp_path_factory.mktemp("served")
    state = SimpleNamespace(folder=folder, requests=[], faults=[], sent=0)

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            state.requests.append(self.path)
            fault, path = state.faults.pop(0) if state.faults else "", folder / self.path[1:]
            if fault == "busy" or not path.is_file():
                return self.send_error(503 if fault == "busy" else 404)
            content, version = path.read_bytes(), f'"{path.stat().st_size}"'
            resumes = fault != "whole" and self.headers["If-Range"] == version
            if resumes:
                content = content[int(self.headers["Range"].removeprefix("bytes=")[:-1]) :]
            self.send_response(206 if resumes else 200)
            self.send_header("Content-Length", str(len(content)))
            if not resumes:
                self.send_header("ETag", version)
            self.end_headers()
            content = content[: len(content) // 2] if fault == "cut" else content
            state.sent += len(content)
            self.wfile.write(content)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as http:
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
