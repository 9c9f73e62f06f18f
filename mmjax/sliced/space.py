"""What a generative sliced flow knows of its data: its scale, its range and its conditions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Key, Shaped

from mmjax import randomness
from mmjax.errors import UserError
from mmjax.fields import Batch, BatchLike, as_state
from mmjax.sliced.leg import Points

# The noise that points start from, over the data's spread.
_START_SPREAD = 0.5


class Space(NamedTuple):
    """The flow works on (example - centre) / scale, and keeps each coordinate in its range.

    `labels` are the classes' names and `shares` their frequencies; both are empty without classes.
    `known` marks the coordinates that inpainting is given.
    """

    centre: Float[np.ndarray, "*shape"]
    scale: Float[np.ndarray, "*#shape"]
    low: Float[np.ndarray, "*shape"]
    high: Float[np.ndarray, "*shape"]
    labels: tuple[Any, ...]
    shares: tuple[float, ...]
    known: Bool[np.ndarray, "*shape"] | None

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
        if data.ndim > 2:
            centre = data.mean(axis=0, dtype=float).astype(np.float32)
            scale = np.sqrt(np.square(data - centre).mean(dtype=float))
        else:
            # Each column has its own units, and an outlier must not squeeze the rest of it.
            lower, centre, upper = np.quantile(data, [0.16, 0.5, 0.84], axis=0)
            scale = np.where(upper > lower, (upper - lower) / 2, data.std(axis=0, dtype=float))
        return cls(
            centre.astype(np.float32),
            np.where(scale > 0, scale, 1).astype(np.float32),
            data.min(axis=0),
            data.max(axis=0),
            tuple(names.tolist()),
            tuple((counts / len(data)).tolist()),
            None if mask is None else _known(np.asarray(mask), centre.shape),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.centre.shape

    def encode(self, x: BatchLike, labels: Shaped[ArrayLike, " batch"] | None) -> Points:
        scaled = (jnp.asarray(x) - self.centre) / self.scale
        return Points(scaled, self._classes(labels, len(scaled)))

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
        if images is not None:
            if (images := as_state(images)).shape != x.shape:
                raise UserError(f"Expected images of shape {x.shape}, not {images.shape}.")
            x = self._where_known(self.encode(images, None).x, x)
            if not isinstance(x, jax.core.Tracer) and not jnp.isfinite(x).all():
                raise UserError("A known value is NaN or infinite. The mask is True where known.")
        if labels is None and self.labels:
            draws = jax.scipy.special.ndtr(randomness.normal(keys, 1, ()))
            return Points(x, jnp.searchsorted(np.cumsum(self.shares[:-1]), draws))
        return Points(x, self._classes(labels, len(x)))

    def confine(self, points: Points) -> Points:
        """Draws strays back into the data's range, before later stages would carry them further."""
        low, high = ((bound - self.centre) / self.scale for bound in (self.low, self.high))
        x = jnp.clip(points.x, low, high)
        return points._replace(x=self._where_known(points.x, x))

    def decode(self, points: Points, images: BatchLike | None = None) -> Batch:
        x = jnp.clip(self.centre + self.scale * points.x, self.low, self.high)
        return x if images is None else self._where_known(images, x)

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
