"""What a generative sliced flow knows of its data: its scale, its range and its conditions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Key, Shaped

from mmjax import randomness
from mmjax.errors import UserError
from mmjax.fields import Batch, BatchLike, as_state
from mmjax.metrics.scaling import Scaling, fit_scaling, is_spatial
from mmjax.sliced.conditions import Encoded
from mmjax.sliced.means import Centre, fit_centre
from mmjax.sliced.stage import Points

# The noise that points start from, over the data's spread.
_START_SPREAD = 0.5
# Format 1 compresses no values.
_NO_KNEE = np.array(1e30, np.float32)


class Space(NamedTuple):
    """The flow works on examples that a `Scaling` standardises, and keeps them in their range.

    `labels` are the classes' names and `shares` their frequencies; both are empty without classes.
    `known` marks the coordinates that inpainting is given. `conditional_mean`, given those and the
    class, is subtracted first, so that samples keep to their conditions. Images have none.
    """

    centre: Float[np.ndarray, "*shape"]
    scale: Float[np.ndarray, "*#shape"]
    low: Float[np.ndarray, "*shape"]
    high: Float[np.ndarray, "*shape"]
    labels: tuple[Any, ...]
    shares: tuple[float, ...]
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
            raise UserError("labels must be classes, not measurements. Those can be columns.")
        spatial = is_spatial(data)
        centre, scale, knee = map(np.asarray, fit_scaling(data, spatial))
        space = cls(
            centre,
            scale,
            data.min(axis=0),
            data.max(axis=0),
            tuple(names.tolist()),
            tuple((counts / len(data)).tolist()),
            None if mask is None else _known(np.asarray(mask), centre.shape),
            knee,
        )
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
        """Returns noise with its conditions. Classes that aren't given are drawn as in the data."""
        if not len(keys):
            raise UserError("Ask for one sample or more.")
        x = _START_SPREAD * randomness.source_noise(keys, self.shape)
        if (images is None) != (self.known is None):
            raise UserError(
                "A flow that was fitted with a mask needs images to inpaint, and no other can."
            )
        classes = self._classes(labels, len(x))
        if labels is None and self.labels:
            draws = jax.scipy.special.ndtr(randomness.normal(keys, 1, ()))
            classes = jnp.searchsorted(np.cumsum(self.shares[:-1]), draws)
        if images is not None:
            if (images := as_state(images)).shape != x.shape:
                raise UserError(f"Expected images of shape {x.shape}, not {images.shape}.")
            x = self._where_known(self._encode(images, classes), x)
            if not isinstance(x, jax.core.Tracer) and not jnp.isfinite(x).all():
                raise UserError("A known value is NaN or infinite. The mask is True where known.")
        return Points(x, classes)

    def confine(self, points: Points) -> Points:
        """Draws strays back into the data's range, before later stages would carry them further."""
        scaling = self._scaling(points)
        x = jnp.clip(points.x, scaling.encode(self.low), scaling.encode(self.high))
        return points._replace(x=self._where_known(points.x, x))

    def decode(self, points: Points, images: BatchLike | None = None) -> Batch:
        x = self._scaling(points).decode(jnp.asarray(points.x))
        x = jnp.clip(x, self.low, self.high)
        return x if images is None else self._where_known(images, x)

    def _scaling(self, points: Points) -> Scaling:
        """Only the classes and the known coordinates of `points` are read."""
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
        # Known coordinates have no conditional mean, so this already has them right.
        rough = Points(Scaling(self.centre, self.scale, self.knee).encode(x), classes)
        return self._scaling(rough).encode(x) if self.conditional_mean else rough.x

    def _where_known(self, given: BatchLike, x: Batch) -> Batch:
        return x if self.known is None else jnp.where(self.known, given, x)

    def _classes(self, labels: Shaped[ArrayLike, "*#batch"] | None, count: int) -> Array | None:
        if labels is None:
            return None
        if not self.labels:
            raise UserError(
                "This flow was fitted without labels, so it can't be asked for a class."
            )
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
            "and False where it is to be filled in, which must be somewhere."
        )
    return mask.astype(bool)
