"""The flow as its own denoiser: a corrector that needs no fitting.

A sample is taken for one of an earlier, noisier time, and one Euler step brings it back. For the
path t·data + (1 - t)·noise at t = 1, that is Tweedie's denoiser at the noise level sigma.
"""

from jaxtyping import ArrayLike, PyTree

from mmjax.fields import Batch, Field, Time


def denoiser_displacement(
    velocity: Field, sigma: ArrayLike, t: Time, x: Batch, *cond: PyTree
) -> Batch:
    earlier, scaled = t / (1 + sigma), x / (1 + sigma)
    return scaled + (t - earlier) * velocity(earlier, scaled, *cond) - x
