import os

from mmjax.storage.compilations import trim
from tests.helpers import python

# Compiles three programs as a command would, and prints how many came from the cache.
COMMAND = """
import os, warnings
for name in ("DIR", "MAX_SIZE"):
    del os.environ[f"JAX_COMPILATION_CACHE_{name}"]
import mmjax.main

def compile_three(flags):
    import jax, numpy as np
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    for function in (jax.numpy.sin, jax.numpy.cos, jax.numpy.exp):
        function(np.ones(3, "f"))
    warnings.warn("another warning")
    print(sum(event.endswith("cache_hits") for event in events))

mmjax.main._run = compile_three
mmjax.main.main(["run"])
"""


def hits():
    process = python("-c", COMMAND)
    assert "another warning" in process.stderr
    assert "compilation cache" not in process.stderr
    return int(process.stdout)


def test_the_commands_cache_heals_when_files_are_lost_or_cut_short(cache):
    assert hits() == 0
    cos, exp, _ = sorted((cache / "compiled").iterdir())
    cos.unlink()
    exp.write_bytes(exp.read_bytes()[:100])
    assert hits() == 1
    assert hits() == 3


def test_trimming_keeps_the_files_that_were_read_or_written_last(tmp_path):
    for name, read, written in [("old", 2, 1), ("read", 4, 0), ("written", 0, 3)]:
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (read, written))
    trim(tmp_path, 25)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["read", "written"]
