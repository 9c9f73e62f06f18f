"""Scoring samples against real examples, together with their conditions."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float

from mmjax.data.splits import first_occurrences
from mmjax.errors import UserError
from mmjax.evaluation.examples import FEWEST, Examples
from mmjax.evaluation.natural_images import Network
from mmjax.metrics.components import COMPONENTS, Rows, fit_features
from mmjax.metrics.distances import Gaussian, fit_gaussian, frechet_distance, kernel_distance
from mmjax.metrics.neighbours import precision_and_recall
from mmjax.metrics.scaling import channels_last, fit_scaling, is_spatial
from mmjax.sliced.conditions import fit_conditions
from mmjax.sliced.means import fit_centre
from mmjax.training.batching import DivergenceError

type Extract = Callable[[np.ndarray], Float[ArrayLike, "batch *features"]]

# Of the examples that features are fitted to, and of the reference where features are costly.
_MOST_EXAMPLES = 5_000
_MOST_NUMBERS = 2**22
# Conditions that hardly vary, such as a flag that is set once, must not be magnified.
_LEAST_CODE_SPREAD = 0.5
# Detail within this many times real data's FD can't be told from real data's.
_AS_IF_REAL = 2


class Scores(NamedTuple):
    """How near a set of samples is to real examples.

    Only the check measures `c2st`, `marginal`, `coverage` and `objective`.

    Attributes:
        fd: The Fréchet distance in the features.
        precision: The fraction of samples that lie among the real examples.
        recall: The fraction of real examples that lie among the samples.
        detail: The FD in fine detail alone, or 0 for examples of 64 numbers or fewer.
        c2st: Boosted trees' held-out accuracy at telling samples from real examples. 0.5 is ideal.
        marginal: The largest W1 distance of one coordinate, in units of its spread.
        coverage: The lowest ratio of a region's samples to its real examples, up to 1.
        objective: The value of the user's objective, if one was given.
        kid: For natural images, the kernel distance (KID) in a pretrained network's features.

    Example:
        >>> findings = mmjax.improve(velocity, data, key=key, budget=8).findings  # doctest: +SKIP
        >>> findings.plain.c2st, findings.corrected.c2st  # doctest: +SKIP
    """

    fd: float
    precision: float
    recall: float
    detail: float = 0.0
    c2st: float | None = None
    marginal: float | None = None
    coverage: float | None = None
    objective: float | None = None
    kid: float | None = None


def allowed_detail(baseline: Scores, real: Scores) -> float:
    """Detail is a small part of the FD, so blur or noise could lower the FD and look worse."""
    return max(baseline.detail, _AS_IF_REAL * real.detail)


class Described(NamedTuple):
    """Examples as the measures see them. Each array has a row for each example.

    Attributes:
        features: Those in which the FD is taken, followed by the code of the conditions.
        default: The default features, followed by that code.
        detail: The part of those that describes fine detail.
        coordinates: Standardised, followed by their distances from the conditional mean.
        code: Of the conditions.
        pretrained: A pretrained network's standardised features, if it is used.
    """

    features: Rows
    default: Rows
    detail: Rows
    coordinates: Rows
    code: Rows
    pretrained: Rows


class Reference(NamedTuple):
    described: Described
    gaussian: Gaussian


class Evaluator:
    """A search scores against the `training` examples, which leaves `validation` for the check.

    The FD is taken in `features`, or else in the principal components and fine detail of the
    standardised examples. With a pretrained `network`, the loss is the KID in its features. A
    user's `objective` takes the place of either.
    """

    def __init__(
        self,
        data: Examples,
        validation: Examples,
        features: Extract | None,
        batch_size: int,
        objective: Callable[..., float] | None = None,
        network: Network | None = None,
    ) -> None:
        self.objective = objective and partial(_checked_objective, objective)
        self._features, self._batch_size = features, batch_size
        most = max(_MOST_EXAMPLES, 0 if features or network else _MOST_NUMBERS // data.x[0].size)
        self.data, self.held_out = data.at_most(most), validation
        self.network, pretrained = network, None
        if network:
            self.network, pretrained = _standardised_network(network, self.data.x)
        self.spatial = is_spatial(x := channels_last(self.data.x))
        self._scaling = fit_scaling(x, self.spatial)
        self._conditions, self._centre = fit_conditions(data.cond), None
        if data.cond is not None and not self.spatial:
            given = self._conditions.encode(self.data.cond, len(x))
            classes = len(self._conditions.class_codes)
            self._centre = fit_centre(self.data.x.reshape(len(x), -1), given, classes)
            self._residual_scaling = fit_scaling(self._residuals(self.data))
        self._limit = float(self._scaling.knee.max()) + 1
        some = self.data.take(slice(_MOST_EXAMPLES))
        self._default = fit_features(self._clipped(self._standardised(some)[-1]))
        # The conditions weigh as much as all the features together.
        parts = self._parts(self.data, pretrained)
        self._weights = [
            _spread(rows) / max(_spread(parts.code), _LEAST_CODE_SPREAD)
            for rows in (parts.features, parts.default)
        ]
        self.training, self.validation = (
            Reference(described, fit_gaussian([described.features]))
            for described in (self._joined(parts), self.describe(validation))
        )
        references = self.training, self.validation
        self._size = min(len(_distinct(each.described.features)) for each in references)

    @property
    def has_continuous_conditions(self) -> bool:
        return self._conditions.scaling is not None

    def describe(self, examples: Examples) -> Described:
        return self._joined(self._parts(examples))

    def standardise(self, x: np.ndarray) -> np.ndarray:
        return self._scaling.encode(channels_last(x))

    def loss(self, samples: Examples) -> float:
        if self.objective:
            return self.objective(samples)
        if self.network:
            return kid_of(self._pretrained(samples.x), self.training.described.pretrained)
        return self.distance("fd", samples)

    def residuals(self, samples: Examples) -> Rows:
        """Returns φ(sample) - E φ(example), for the features φ whose mean a solver fit matches."""
        if self.network:
            return self._pretrained(samples.x)
        centred = self.describe(samples).features - self.training.gaussian.mean
        # The absolute deviations let a mean see each feature's spread too.
        return np.hstack([centred, np.abs(centred) - self._mean_deviation])

    def distance(self, metric: str, samples: Examples) -> float:
        """Returns the "fd" or the "kid" of `samples` to the training examples."""
        described = self.describe(samples)
        if metric == "fd":
            return self.fd(described, self.training)
        return kid_of(described.features, self.training.described.features)

    def fingerprint(self) -> np.ndarray:
        """Returns a few values that change with the features and the objective."""
        values = [self.objective(x) for x in (self.held_out, self.data)] if self.objective else []
        return np.append(self.validation.described.features[:FEWEST], values)

    def fd(self, samples: Described, reference: Reference) -> float:
        return frechet_distance(fit_gaussian([samples.features]), reference.gaussian)

    def scores(self, samples: Described, reference: Reference) -> Scores:
        """Precision and recall depend on the sets' size, so all have that of the smallest."""
        real = reference.described
        ours, theirs = (
            _distinct(each.pretrained if self.network else each.features)[: self._size]
            for each in (samples, real)
        )
        fractions = precision_and_recall(ours, theirs[: len(ours)])
        scores = Scores(self.fd(samples, reference), *fractions, fd_of(samples.detail, real.detail))
        kid = kid_of(samples.pretrained, real.pretrained) if self.network else None
        return scores._replace(kid=kid)

    def _parts(self, examples: Examples, pretrained: Rows | None = None) -> Described:
        count, standardised = len(examples.x), self._standardised(examples)
        default = self._default(self._clipped(standardised[-1]))
        return Described(
            self._extract(examples.x) if self._features else default,
            default,
            default[:, COMPONENTS:],
            np.hstack([each.reshape(count, -1) for each in standardised]),
            np.asarray(self._conditions.code(self._conditions.encode(examples.cond, count))),
            self._pretrained(examples.x) if pretrained is None else pretrained,
        )

    def _pretrained(self, x: np.ndarray) -> Rows:
        return self.network(x) if self.network else np.zeros((len(x), 0), np.float32)

    @cached_property
    def _mean_deviation(self) -> Float[np.ndarray, " features"]:
        described, gaussian = self.training
        return np.abs(described.features - gaussian.mean).mean(axis=0)

    def _joined(self, parts: Described) -> Described:
        features, default = (
            np.hstack([rows, weight * parts.code])
            for rows, weight in zip(parts[:2], self._weights, strict=True)
        )
        return parts._replace(features=features, default=default)

    def _standardised(self, examples: Examples) -> list[Float[np.ndarray, "count *shape"]]:
        scaled = self.standardise(examples.x)
        if self._centre is None:
            return [scaled]
        return [scaled, self._residual_scaling.encode(self._residuals(examples))]

    def _clipped(self, z: Float[np.ndarray, "count *shape"]) -> Float[np.ndarray, "count *shape"]:
        """An FD squares distances, so even compressed outliers would decide it."""
        return z.clip(-self._limit, self._limit)

    def _residuals(self, examples: Examples) -> Float[np.ndarray, "count *shape"]:
        assert self._centre
        centre = self._centre(self._conditions.encode(examples.cond, len(examples.x)))
        return examples.x - np.asarray(centre).reshape(examples.x.shape)

    def _extract(self, x: np.ndarray) -> Rows:
        assert self._features
        size = self._batch_size
        parts = [np.asarray(self._features(x[n : n + size].copy())) for n in range(0, len(x), size)]
        if any(part.ndim < 2 for part in parts) or sum(map(len, parts)) != len(x):
            raise UserError("features= must return a row of numbers for each example of a batch.")
        rows = np.concatenate(parts).reshape(len(x), -1)
        if not np.isfinite(rows).all():
            raise DivergenceError(
                "features= gave NaN or infinite values. It must also take samples that lie "
                "beyond the data's range."
            )
        return rows


def _checked_objective(objective: Callable[..., float], samples: Examples) -> float:
    cond = () if samples.cond is None else (samples.cond,)
    value = np.asarray(objective(samples.x.copy(), *cond))
    if value.size != 1 or value.dtype.kind not in "iuf":
        raise UserError(f"objective= must return one number for a batch, not {value!r:.80}.")
    if not np.isfinite(value):
        raise DivergenceError("objective= gave NaN or an infinite value.")
    return float(value.item())


def _standardised_network(
    network: Network, data: np.ndarray
) -> tuple[Callable[[np.ndarray], Rows], Rows]:
    """Centres the features on `data`, and gives each layer's a mean variance of 1.

    Also returns those of `data`, which take long to compute.
    """
    layers = network(data)
    centre, scale = layers.mean(axis=0), np.sqrt(layers.var(axis=0).mean(axis=1, keepdims=True))

    def rows(layers: np.ndarray) -> Rows:
        return ((layers - centre) / scale).reshape(len(layers), -1)

    return lambda x: rows(network(x)), rows(layers)


def kid_of(first: Rows, second: Rows) -> float:
    return kernel_distance(first, second)[0]


def fd_of(first: Rows, second: Rows) -> float:
    return frechet_distance(fit_gaussian([first]), fit_gaussian([second])) if first.size else 0.0


def _distinct(rows: Rows) -> Rows:
    """A repeated row would be its own nearest neighbour, with a ball of no size."""
    return rows[np.unique(first_occurrences(rows))]


def _spread(rows: Rows) -> float:
    return float(np.sqrt(rows.var(axis=0).sum()))
