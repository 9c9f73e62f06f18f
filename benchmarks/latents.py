"""The memory and time of `improve` on large latents, with the corrector that a pipeline gets.

The flow is a closed form, so the figures leave out a network's own.

    python benchmarks/latents.py --count=512
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import jax

import mmjax


def velocity(t: jax.Array, x: jax.Array) -> jax.Array:
    """From N(0, 1) to N(0, 0.5²)."""
    return (t / 4 - (1 - t)) / ((1 - t) ** 2 + t**2 / 4) * x


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def measure(side: int, count: int) -> str:
    flow, improve = mmjax.Flow(velocity, shape=(16, side, side), flops=1e12), mmjax.improve
    before, started = peak_gb(), time.process_time()
    options = {"correctors": ["moments"], "solvers": ["euler"], "count": count, "batch_size": 16}
    sampler = improve(flow, key=jax.random.key(0), budget=4, **options)
    return (
        f"16x{side}x{side}: {peak_gb() - before:.2f} GB, {time.process_time() - started:.0f} "
        f"CPU-seconds, {len(sampler.corrections)} corrections"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=512)
    count = parser.parse_args().count
    # A new process for each size, since a peak never falls.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for side in (32, 64, 128):
            print(pool.submit(measure, side, count).result(), flush=True)


if __name__ == "__main__":
    main()
