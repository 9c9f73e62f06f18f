"""Matches each coordinate's marginal to a table's, so that its values get their frequencies.

A flow blurs a value that is rare or near another, and rounding then gives that value a wrong
share. An increasing map of each coordinate corrects the shares, and keeps the ranks.
"""

from typing import NamedTuple

import numpy as np

from mmjax.data.columns import Coordinates, Table


class Calibration(NamedTuple):
    """For each coordinate, the samples' `quantiles` that are moved to its `thresholds`."""

    quantiles: list[list[float]]
    thresholds: list[list[float]]

    @classmethod
    def fit(cls, table: Table, samples: Coordinates, data: Coordinates) -> "Calibration":
        """As large a share of the samples as of the data then lies below each threshold."""
        thresholds = [each for n in table.generated for each in table.columns[n].thresholds]
        quantiles = [
            np.quantile(ours, np.searchsorted(np.sort(real), edges) / len(real)).tolist()
            for ours, real, edges in zip(samples.T, data.T, thresholds, strict=True)
        ]
        return cls(quantiles, thresholds)

    def apply(self, z: Coordinates) -> Coordinates:
        moves = [
            np.interp(each, old, np.subtract(new, old)) if old else np.zeros(len(z))
            for each, old, new in zip(z.T, *self, strict=True)
        ]
        return z + np.transpose(moves)
