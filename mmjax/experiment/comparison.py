"""Every metric between two data sources."""

from pathlib import Path
from typing import Any

import numpy as np

from mmjax.data.columns import Standardised, Table
from mmjax.data.dataset import Subset
from mmjax.data.reading import columns_like, images_like
from mmjax.data.sources import read_source
from mmjax.data.splits import split_source
from mmjax.data.units import Units
from mmjax.errors import UserError, look_up
from mmjax.experiment.features import FEATURES, PIXELS, check_size, load_features
from mmjax.experiment.metrics import ReferenceSet, c2st_of, find_copies
from mmjax.experiment.tables import MOST_ROWS, has_empty_cells
from mmjax.metrics.distances import MAX_KEPT
from mmjax.metrics.neighbours import precision_and_recall
from mmjax.metrics.scaling import fit_scaling
from mmjax.storage.samples import Categories


def compare(
    samples: str | Path,
    reference: str | Path,
    *,
    features: str = PIXELS,
    weights: str | Path = "",
    split: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Measures the distance between two data sources. This is the command `mmjax compare`.

    Of a source that its makers split, the training part is taken, as it is for FID.

    Args:
        samples: A data source.
        reference: Another.
        features: "pixels", "inception", "dinov2" or "classifier".
        weights: The Inception weights file, or a DINOv2 model's folder or hub name.
        split: Takes that split of the reference, as `load_data` does.
        **options: How to read both, as in `load_data`. `crop` is for the reference alone.

    Returns:
        `fd`, `kid`, `kid_se`, `precision`, `recall`, `swd`, `copies`, for rows `c2st`, and the
        `protocol`.

    Example:
        >>> mmjax.compare("samples.npz", "digits", split="test")["fd"]  # doctest: +SKIP
    """
    look_up(dict.fromkeys(FEATURES), features, "features")
    source = read_source(reference, **options)
    shape = source.train.examples.shape[1:]
    columns, images = columns_like(source.columns, shape), images_like(source.train.images, shape)
    of_samples = options | {"crop": None, "columns": columns, "images": images}
    drawn = Subset.whole(read_source(samples, **of_samples, categories=source.categories).train)
    splits = split_source(source)
    real = look_up(splits._asdict(), split, "split") if split else Subset.whole(source.train)
    if drawn.example_shape != real.example_shape:
        raise UserError(
            f"{samples} has examples of shape {drawn.example_shape}, and {reference} of "
            f"{real.example_shape}. They must be the same. --image-size resizes folders, but grey "
            "and colour images don't compare."
        )
    if min(len(drawn), len(real)) < 2:
        raise UserError(f"Each side needs 2 examples or more, not {len(drawn)} and {len(real)}.")
    check_size(features, real.example_shape, max(len(drawn), len(real)))
    # Whichever split is the reference, copies are of what a model could have been trained on.
    train = splits.train if split else real
    sides = [side.dataset.examples for side in (real, drawn)]
    if source.categories or any(map(has_empty_cells, sides)):
        # Categories and empty cells have no units of their own to be measured in.
        units = standardised = Units.of_table(_table_of_both(drawn, real, source.categories))
    else:
        units, standardised = Units.fit(real, standardise=False), Units.fit(train, standardise=True)
    reference_set = ReferenceSet(real, load_features(features, str(weights), splits.train, units))
    _, nearest = find_copies(drawn, train, standardised)
    metrics, protocol = reference_set.metrics(drawn), reference_set.protocol | {"count": len(drawn)}
    if not units.images:
        metrics |= _standardised_precision_and_recall(drawn, real, units)
    if len(shape) == 1:
        metrics["c2st"] = c2st_of(drawn, real)
    return metrics | {"copies": nearest.copies, "protocol": protocol}


def _table_of_both(samples: Subset, reference: Subset, categories: Categories) -> Table:
    """Numbers take the reference's scale. Either side's categories and empty cells count."""
    ours, real = (side.at_most(MOST_ROWS)[:] for side in (samples, reference))
    every_column = range(real.shape[1])
    own, both = (
        Table.fit(rows, categories, unbounded=every_column).columns
        for rows in (real, np.vstack([real, ours]))
    )
    return Table(
        tuple(
            either._replace(transform=transform) if isinstance(transform, Standardised) else either
            for (transform, _), either in zip(own, both, strict=True)
        )
    )


def _standardised_precision_and_recall(
    samples: Subset, reference: Subset, units: Units
) -> dict[str, float]:
    """In a table's own units, its widest column alone would decide which rows are neighbours."""
    count = min(len(samples), len(reference), MAX_KEPT)
    ours, real = (
        units.encode(side.at_most(count)[:]).reshape(count, -1) for side in (samples, reference)
    )
    precision, recall = precision_and_recall(*map(fit_scaling(real).encode, (ours, real)))
    return {"precision": precision, "recall": recall}
