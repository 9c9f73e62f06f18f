"""Sliced-Wasserstein flows beside a textbook JAX step, whose work doesn't depend on the data."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
import numpy as np
from sliced_flows import problem, textbook_step
from timing import Row, timed

from mmjax import swf

SHAPE, PARTICLES = (24, 24, 1), 20_000


def rows(scratch: Path) -> Iterator[Row]:
    images = np.random.default_rng(1).standard_normal((PARTICLES, *SHAPE), np.float32)
    data = jax.device_put(images.reshape(PARTICLES, -1))
    x, directions = problem(PARTICLES, 1_000, data.shape[1])
    steps = (partial(step, x, data, directions) for step in (swf.step, textbook_step))
    ours, textbook = timed(*steps, repeats=1)
    yield Row("A sliced step of 1,000 given directions", ours, "A textbook step", textbook)

    flows = []
    fit = partial(swf.fit, images, key=jax.random.key(0), particles=PARTICLES)
    (ours,) = timed(lambda: flows.append(fit()), repeats=1, warm=False)
    count = sum(each.stage.directions for each in flows[0].stages)
    as_many = textbook.per(len(directions) / count)
    yield Row(f"A fit of {count:,} directions, with compiling", ours, "Textbook steps", as_many)

    if jax.default_backend() != "cpu":
        x, directions = problem(250_000, 10_000, data.shape[1])
        yield Row("A step at the authors' size", *timed(partial(swf.step, x, data, directions)))
