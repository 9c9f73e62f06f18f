"""The space of a generative sliced flow: the data's scale, range and conditions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Key, Shaped

from mmjax import randomness
from mmjax.errors import UserError
from mmjax.fields import Batch, BatchLike, Classes, as_state
from mmjax.metrics.scaling import Scaling, fit_scaling, is_spatial
from mmjax.sliced.conditions import Encoded
from mmjax.sliced.means import Centre, fit_centre
from mmjax.sliced.stage import Points

# The standard deviation of the source noise, in standardised units.
_SOURCE_STD = 0.5
# The default for files of format 1, which compress no values.
_NO_KNEE = np.array(1e30, np.float32)


class Space(NamedTuple):
    """The map between examples and the standardised points that a sliced flow moves.

    Attributes:
        centre: With `scale` and `knee`, the `Scaling` that standardises examples.
        low: With `high`, the range of each coordinate in the data. Samples are clipped to it.
        labels: The class labels. Empty without classes.
        frequencies: The fraction of the data in each class.
        known: True for the coordinates that inpainting is given.
        conditional_mean: The mean given the class and the known coordinates. It is subtracted
            first, so that samples follow their conditions. None for spatial data.
    """

    centre: Float[np.ndarray, "*shape"]
    scale: Float[np.ndarray, "*#shape"]
    low: Float[np.ndarray, "*shape"]
    high: Float[np.ndarray, "*shape"]
    labels: tuple[Any, ...]
    frequencies: tuple[float, ...]
    known: Bool[np.ndarray, "*shape"] | None
    knee: Float[np.ndarray, "*#shape"] = _NO_KNEE
    conditional_mean: Centre | None = None

    @classmethod
    def fit(
        cls,
        data: Float[np.ndarray, "count *shape"],
        labels: Shaped[ArrayLike, " count"] | None,
        mask: Bool[ArrayLike, "*#shape"] | None,
    ) -> "Space":
        if labels is not None and np.shape(labels) != (len(data),):
            raise UserError(
                f"Give one label for each of {len(data)} examples, not {np.shape(labels)}."
            )
        names, counts = np.unique([] if labels is None else labels, return_counts=True)
        if names.dtype.kind == "f" and np.any(names % 1):
            raise UserError("labels must be classes, not measurements. Put those in the data.")
        spatial = is_spatial(data)
        centre, scale, knee = map(np.asarray, fit_scaling(data, spatial))
        known = None if mask is None else _known(np.asarray(mask), centre.shape)
        classes = tuple(names.tolist()), tuple((counts / len(data)).tolist())
        space = cls(centre, scale, data.min(axis=0), data.max(axis=0), *classes, known, knee)
        if spatial or (labels is None and mask is None):
            return space
        given = space._given(space.encode(data, labels))
        rows = data.reshape(len(data), -1) * np.ravel(~space._known_mask)
        mean = fit_centre(rows, given, max(len(names), 1))
        residuals = data - np.asarray(mean(given)).reshape(data.shape)
        centre, scale, _ = map(np.asarray, fit_scaling(residuals))
        return space._replace(centre=centre, scale=scale, conditional_mean=mean)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.centre.shape

    def encode(self, x: BatchLike, labels: Shaped[ArrayLike, " batch"] | None) -> Points:
        classes = self._classes(labels, np.shape(x)[0])
        return Points(self._encode(jnp.asarray(x), classes), classes)

    def start(
        self,
        keys: Key[Array, " batch"],
        labels: Shaped[ArrayLike, "*#batch"] | None = None,
        images: BatchLike | None = None,
    ) -> Points:
        """Returns source noise with its conditions. Missing labels are drawn as in the data."""
        if not len(keys):
            raise UserError("Ask for one sample or more.")
        x = _SOURCE_STD * randomness.source_noise(keys, self.shape)
        if (images is None) != (self.known is None):
            raise UserError(
                "A flow fitted with a mask needs images to inpaint, and only such a flow can."
            )
        classes = self._classes(labels, len(x))
        if labels is None and self.labels:
            classes = self.draw_classes(keys)
        if images is not None:
            if (images := as_state(images)).shape != x.shape:
                raise UserError(f"Expected images of shape {x.shape}, not {images.shape}.")
            x = self._where_known(self._encode(images, classes), x)
            if not isinstance(x, jax.core.Tracer) and not jnp.isfinite(x).all():
                raise UserError("A known value is NaN or infinite. The mask is True where known.")
        return Points(x, classes)

    def draw_classes(self, keys: Key[Array, " batch"]) -> Classes:
        draws = jax.scipy.special.ndtr(randomness.normal(keys, 1, ()))
        return jnp.searchsorted(np.cumsum(self.frequencies[:-1]), draws)

    def clip(self, points: Points) -> Points:
        """Clips points to the data's range, so that later stages don't move outliers further."""
        scaling = self._scaling(points)
        x = jnp.clip(points.x, scaling.encode(self.low), scaling.encode(self.high))
        return points._replace(x=self._where_known(points.x, x))

    def decode(self, points: Points, images: BatchLike | None = None) -> Batch:
        x = self._scaling(points).decode(jnp.asarray(points.x))
        x = jnp.clip(x, self.low, self.high)
        return x if images is None else self._where_known(images, x)

    def _scaling(self, points: Points) -> Scaling:
        """Returns each point's scaling, which depends only on its class and known coordinates."""
        centre = self.centre
        if self.conditional_mean:
            centre = centre + self.conditional_mean(self._given(points)).reshape(points.x.shape)
        return Scaling(centre, self.scale, self.knee)

    def _given(self, points: Points) -> Encoded:
        count = len(points.x)
        classes = jnp.zeros(count, int) if points.classes is None else points.classes
        return Encoded(classes, points.x[:, self._known_mask], jnp.ones(count, bool))

    @property
    def _known_mask(self) -> Bool[np.ndarray, "*shape"]:
        return np.zeros(self.shape, bool) if self.known is None else self.known

    def _encode(self, x: Batch, classes: Array | None) -> Batch:
        # Known coordinates have no conditional mean, so this first pass already encodes them.
        rough = Points(Scaling(self.centre, self.scale, self.knee).encode(x), classes)
        return self._scaling(rough).encode(x) if self.conditional_mean else rough.x

    def _where_known(self, given: BatchLike, x: Batch) -> Batch:
        return x if self.known is None else jnp.where(self.known, given, x)

    def _classes(self, labels: Shaped[ArrayLike, "*#batch"] | None, count: int) -> Array | None:
        """Returns the class index of each label."""
        if labels is None:
            return None
        if not self.labels:
            raise UserError("This flow was fitted without labels, so it takes no labels=.")
        if np.shape(labels) not in [(), (count,)]:
            raise UserError(f"Give one label, or one for each of {count}, not {np.shape(labels)}.")
        matches = np.broadcast_to(labels, count)[:, None] == np.array(self.labels)
        if not matches.any(axis=1).all():
            raise UserError(f"This flow knows only the labels {list(self.labels)}.")
        return jnp.asarray(matches.argmax(axis=1))


def _known(mask: np.ndarray, shape: tuple[int, ...]) -> Bool[np.ndarray, "*shape"]:
    if len(shape) == 3 and mask.shape in [shape[:2], (*shape[:2], 1)]:
        mask = np.broadcast_to(mask.reshape(*shape[:2], 1), shape)
    if mask.shape != shape or not np.isin(mask, (0, 1)).all() or mask.all():
        raise UserError(
            f"The mask must have an example's shape, {shape}, with True where a value is known "
            "and False where it is to be filled in. At least one value must be False."
        )
    return mask.astype(bool)
