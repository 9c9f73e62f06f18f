"""Sliced-Wasserstein flows beside a textbook JAX step. Run each part on idle cores:

python benchmarks/sliced_flows.py speed [--data=fashion_mnist]
python benchmarks/sliced_flows.py memory
"""

import argparse
import resource
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import mmjax
from mmjax import swf

POINTS, DIRECTIONS = 20_000, 1_000


@jax.jit
def textbook_step(x: jax.Array, data: jax.Array, directions: jax.Array) -> jax.Array:
    """The exact update for equal counts: each particle goes to the example of its own rank."""
    projections, targets = directions @ x.T, jnp.sort(directions @ data.T)
    lines = jnp.arange(len(directions))[:, None]
    matched = jnp.zeros_like(targets).at[lines, jnp.argsort(projections)].set(targets)
    return x + x.shape[1] / len(directions) * (matched - projections).T @ directions


def timed(work: Callable[[], jax.Array], repeats: int) -> tuple[float, jax.Array]:
    """Returns the best time, and the result."""
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = jax.block_until_ready(work())
        seconds.append(time.perf_counter() - started)
    return min(seconds), result


def error(x: jax.Array, moved: jax.Array, exact: jax.Array) -> float:
    return float(jnp.linalg.norm(moved - exact) / jnp.linalg.norm(exact - x))


def problem(particles: int, directions: int, size: int) -> tuple[jax.Array, jax.Array]:
    random = np.random.default_rng(0)
    lines = random.standard_normal((directions, size), np.float32)
    x = jnp.asarray(random.standard_normal((particles, size), np.float32))
    return 0.1 * x, jnp.asarray(lines / np.linalg.norm(lines, axis=1, keepdims=True))


def speed(images: np.ndarray) -> None:
    data = jnp.asarray(images.reshape(len(images), -1))
    x, directions = problem(len(data), DIRECTIONS, data.shape[1])
    textbook, exact = timed(lambda: textbook_step(x, data, directions), repeats=3)
    ours, moved = timed(lambda: swf.step(x, data, directions), repeats=3)
    print(f"One step: {ours:.2f} s against {textbook:.2f} s, {textbook / ours:.1f}x.")
    print(f"From noise, its update is {error(x, moved, exact):.2%} from the exact one.")

    started = time.perf_counter()
    flow = swf.fit(images, key=jax.random.key(0), particles=len(images))
    ours, count = time.perf_counter() - started, sum(each.stage.directions for each in flow.stages)
    # The textbook step costs the same at every stage. Drawing its directions is not timed.
    textbook *= count / DIRECTIONS
    print(f"A pyramid of {count:,} directions, with drawing and compiling: {ours:.0f} s")
    print(f"against {textbook:.0f} s for as many in textbook steps, {textbook / ours:.0f}x.")

    # The hardest case: little is left to do, and the exact update is mostly sampling noise.
    x = flow.sample(jax.random.key(1), len(data)).reshape(data.shape)
    exact = textbook_step(x, data, directions)
    for knots in (32, 128):
        late = error(x, swf.step(x, data, directions, knots=knots), exact)
        print(f"From that flow's samples, with {knots} knots, a step is {late:.1%} from exact.")


def memory(images: np.ndarray) -> None:
    data = jnp.asarray(images.reshape(len(images), -1))
    x, directions = problem(250_000, 10_000, data.shape[1])
    seconds, _ = timed(lambda: swf.step(x, data, directions), repeats=1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"10,000 directions and 250,000 particles: {seconds:.0f} s, and {peak:.1f} GB at most.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "memory"])
    parser.add_argument("--data", default="fashion_mnist")
    flags = parser.parse_args()
    examples = mmjax.load_data(flags.data, "train").examples[:POINTS]
    {"speed": speed, "memory": memory}[flags.part](examples / np.float32(127.5) - 1)
