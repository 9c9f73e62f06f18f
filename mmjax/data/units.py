"""The map between users' examples and the space that a flow works in."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float, Float32

from mmjax.data.dataset import Examples, Subset


@dataclass(frozen=True)
class Units:
    """example = centre + scale · x, rounded to uint8 where the examples are images."""

    shape: tuple[int, ...]
    centre: tuple[float, ...]
    scale: tuple[float, ...]

    @classmethod
    def fit(cls, data: Subset, standardise: bool) -> "Units":
        """Images go to [-1, 1]. With `standardise`, rows go to zero mean and unit variance."""
        if len(data.example_shape) == 3:
            return cls(data.example_shape, (127.5,), (127.5,))
        if not standardise:
            return cls(data.example_shape, (0.0,), (1.0,))
        mean = np.sum([batch.sum(axis=0, dtype=float) for batch in data.batches()], 0) / len(data)
        squares = np.sum([((batch - mean) ** 2).sum(axis=0) for batch in data.batches()], 0)
        deviation = np.sqrt(squares / len(data))
        return cls(data.example_shape, tuple(map(float, mean)), tuple(map(float, deviation)))

    @classmethod
    def from_record(cls, record: dict[str, list]) -> "Units":
        return cls(**{key: tuple(value) for key, value in record.items()})

    def record(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def images(self) -> bool:
        return len(self.shape) == 3

    def encode(self, examples: Examples) -> Float32[np.ndarray, "batch *shape"]:
        # A constant column has scale 0: it encodes to 0, and decodes to its constant.
        scale = np.array([value or 1 for value in self.scale], np.float32)
        return (examples - np.array(self.centre, np.float32)) / scale

    def decode(self, x: Float[ArrayLike, "batch *shape"]) -> Examples:
        values = np.asarray(x) * np.array(self.scale, np.float32) + np.array(
            self.centre, np.float32
        )
        return np.clip(np.rint(values), 0, 255).astype(np.uint8) if self.images else values
