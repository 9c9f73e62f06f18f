"""How far forward marginals are from backward ones, from equally many samples of each."""

import numpy as np
from jaxtyping import Float, PRNGKeyArray
from threadpoolctl import threadpool_limits

from mmjax.fields import BatchLike, as_state, bind
from mmjax.flows.couplings import exact
from mmjax.metrics.distances import random_directions, sliced_wasserstein, sorted_projections
from mmjax.randomness import one_key_each
from mmjax.sampling import bounds
from mmjax.sampling.sampler import Sampler
from mmjax.training.marginals import Paths

type Samples = Float[np.ndarray, "paths *shape"]

_MOST_EMBEDDED = 200
_LARGEST_LIPSCHITZ = 500


def marginal_distances(forward: Paths, backward: Paths) -> tuple[list[float], list[float]]:
    """Returns the sliced W2 distance at each time, and what it is once the sides are shuffled."""
    times, paths = forward.shape[:2]
    pooled = np.concatenate([forward, backward], axis=1).reshape(times, 2 * paths, -1)
    directions = random_directions(pooled.shape[-1])

    def between_halves(rows: np.ndarray) -> float:
        return sliced_wasserstein(*(sorted_projections(h, directions) for h in np.split(rows, 2)))

    shuffled = pooled[:, np.random.RandomState(0).permutation(2 * paths)]
    return list(map(between_halves, pooled)), list(map(between_halves, shuffled))


def in_the_plane(forward: Samples, backward: Samples) -> Float[np.ndarray, "2 points 2"]:
    """Returns both sets as they are if they have two coordinates, and else a t-SNE of some."""
    # Imported here because it takes most of a second.
    from sklearn.manifold import TSNE

    sides = np.stack([forward, backward]).reshape(2, len(forward), -1)
    if sides.shape[-1] == 2:
        return sides
    rows = np.concatenate(sides[:, :_MOST_EMBEDDED])
    tsne = TSNE(perplexity=min(30, len(rows) / 4), max_iter=400, init="random", random_state=0)
    # Its threads would make the plot depend on the machine.
    with threadpool_limits(1):
        return tsne.fit_transform(rows).reshape(2, -1, 2)


def exact_w2(a: BatchLike, b: BatchLike) -> float:
    a, b = np.asarray(a, float), np.asarray(b, float)
    return float(np.sqrt(np.sum((a[exact(np.random.default_rng(0), a, b)] - b) ** 2) / len(a)))


def bounds_beside_exact(
    sampler: Sampler, forward: Paths, backward: Paths, key: PRNGKeyArray
) -> dict[str, float | list[float]]:
    """Returns exact W2 on arrival at each time, with and without corrections, and its bounds.

    The theorem's reductions are those that the sampler's corrections are measured to make. There
    are no bounds for a flow with no derivative, or with one so large that they overflow.
    """
    flow, times = bind(sampler.velocity, None), np.asarray(sampler.grid)
    seen = zip(times, np.concatenate([forward, backward], axis=1), strict=True)
    try:
        lipschitz = np.max([bounds.sampled_lipschitz(flow, t, as_state(x)) for t, x in seen]).item()
    except (TypeError, ValueError, NotImplementedError):
        return {}
    if not lipschitz < _LARGEST_LIPSCHITZ:
        return {}

    x, keys = as_state(forward[0]), one_key_each(key, len(forward[0]))
    arrived, left = [], []
    for step in range(sampler.steps):
        arrived.append(exact_w2(x, backward[step]))
        left.append(exact_w2(sampler.correct_at(x, keys, step), backward[step]))
        x = sampler.run(as_state(forward[0]), keys, stop=step + 1)
    before, after = np.array(arrived), np.array(left)
    start = arrived[0], lipschitz, times
    return {
        "lipschitz": lipschitz,
        "plain": list(map(exact_w2, forward, backward)),
        "lemma": bounds.growth_bound(*start).tolist(),
        "corrected": [*arrived, exact_w2(x, backward[-1])],
        "additive": bounds.additive_bound(*start, before - after).tolist(),
        "multiplicative": bounds.multiplicative_bound(*start, 1 - after / before).tolist(),
    }
