"""The sliced corrector: a sliced-Wasserstein flow from forward to backward samples at each time.

It has no network and no loss. Its displacement is the whole move, so alpha = 1 completes it.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mmjax.fields import Batch, Classes, Time
from mmjax.sliced.pyramid import Stage
from mmjax.sliced.stage import FittedStage, Points, fit_stage
from mmjax.sliced.transport import MapOptions


def fit_transport(
    forward: Points,
    backward: Points,
    stages: Sequence[Stage],
    seed: Sequence[int],
    *,
    options: MapOptions,
    on_step: Callable[[int], object] = lambda directions: None,
) -> tuple[list[FittedStage], Points]:
    """Returns the fitted stages, and where they have taken `forward`."""
    legs, particles = [], forward
    for number, stage in enumerate(stages):
        leg, particles = fit_stage(
            particles,
            backward,
            stage,
            (*seed, number),
            options=options,
            on_step=on_step,
        )
        legs.append(leg)
    return legs, particles


def sliced_displacement(
    times: Float[Array, " times"],
    transports: Sequence[Sequence[FittedStage]],
    t: Time,
    x: Batch,
    classes: Classes | None = None,
) -> Batch:
    """Replays the transport that was fitted nearest to `t`."""
    branches = [partial(replay, legs) for legs in transports]
    return jax.lax.switch(jnp.abs(times - t).argmin(), branches, Points(x, classes)) - x


def replay(legs: Sequence[FittedStage], points: Points) -> Batch:
    for leg in legs:
        points = leg(points)
    return points.x
