"""The normalisation between the user's examples and the space that a flow works in."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float, Float32

from mmjax.data.calibration import Calibration
from mmjax.data.columns import Table
from mmjax.data.dataset import Examples, Subset
from mmjax.errors import UserError

# exp(88) is about the largest float32.
_LARGEST_LOG = 88
_MAX_CHANNELS = 16


@dataclass(frozen=True)
class Units:
    """example = centre + scale · x, or expm1(centre + scale · x) with `log1p`.

    `centre` and `scale` are nested lists that broadcast to `shape`. Images are rounded to uint8.
    A `table`, which transforms each column of rows, takes the place of that map. One sampler's
    `calibration` comes before its decoding.
    """

    shape: tuple[int, ...]
    centre: tuple[Any, ...]
    scale: tuple[Any, ...]
    log1p: bool = False
    images: bool = False
    table: Table | None = None
    calibration: Calibration | None = None

    @classmethod
    def of_table(cls, table: Table) -> "Units":
        return cls((len(table.columns),), (0.0,), (1.0,), table=table)

    @classmethod
    def fit(cls, data: Subset, standardise: bool, log1p: bool = False) -> "Units":
        """Images go to [-1, 1]. With `standardise`, floats go to zero mean and unit variance."""
        if data.dataset.images:
            return cls(data.example_shape, (127.5,), (127.5,), images=True)
        plain = cls(data.example_shape, (0.0,), (1.0,), log1p)
        if not standardise:
            return plain
        pooled = _spatial_axes(data.example_shape)
        sums = (batch.sum(axis=0, dtype=float) for batch in map(plain.encode, data.batches()))
        mean = np.sum(list(sums), 0).mean(pooled, keepdims=True) / len(data)
        squares = (((plain.encode(batch) - mean) ** 2).sum(axis=0) for batch in data.batches())
        deviation = np.sqrt(np.sum(list(squares), 0).mean(pooled, keepdims=True) / len(data))
        return replace(plain, centre=tuple(mean.tolist()), scale=tuple(deviation.tolist()))

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Units":
        if "table" in record:
            return cls.of_table(Table.from_record(record["table"]))
        shape, centre, scale = (tuple(record[key]) for key in ("shape", "centre", "scale"))
        images = record.get("images", len(shape) == 3)
        return cls(shape, centre, scale, record.get("log1p", False), images)

    def record(self) -> dict[str, Any]:
        if self.table:
            return {"shape": self.shape, "table": self.table.record()}
        # Stages are named by this record, in which three axes mean images unless it says otherwise.
        record = {key: value for key, value in vars(self).items() if value and key != "images"}
        return record | ({"images": False} if len(self.shape) == 3 and not self.images else {})

    @property
    def encoded_shape(self) -> tuple[int, ...]:
        return (self.table.width(self.table.generated),) if self.table else self.shape

    @property
    def condition_width(self) -> int:
        return self.table.width(self.table.given) if self.table else 0

    def conditions(self, examples: Examples) -> Float32[np.ndarray, "batch width"] | None:
        """Returns the coordinates of the columns that the flow is given, if there are any."""
        table = self.table
        return table.encode(examples, table.given) if table and table.given else None

    def encode(self, examples: Examples) -> Float32[np.ndarray, "batch *shape"]:
        if self.table:
            return self.table.encode(examples, self.table.generated)
        if self.log1p:
            if examples.min() < 0:
                raise UserError(f"data.log1p is for values from 0 up, not {examples.min():g}.")
            examples = np.log1p(examples)
        # A constant column has scale 0: it encodes to 0, and decodes to its constant.
        scale = np.array(self.scale, np.float32)
        return (examples - np.array(self.centre, np.float32)) / np.where(scale, scale, 1)

    def decode(self, x: Float[ArrayLike, "batch *shape"]) -> Examples:
        if self.table:
            z = self.calibration.apply(np.asarray(x)) if self.calibration else np.asarray(x)
            return self.table.decode(z, self.table.generated)
        centre, scale = np.array(self.centre, np.float32), np.array(self.scale, np.float32)
        values = np.asarray(x) * scale + centre
        if self.log1p:
            return np.expm1(values.clip(0, _LARGEST_LOG))
        return np.clip(np.rint(values), 0, 255).astype(np.uint8) if self.images else values


def _spatial_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the long axes of a shape that is clearly a grid with a few channels, or else ().

    A convolution needs one scale over the grid. Elsewhere a scale for each coordinate is safer,
    since a long axis may hold features in different units.
    """
    long = tuple(axis for axis, size in enumerate(shape) if size > _MAX_CHANNELS)
    return long if 2 <= len(long) < len(shape) else ()
