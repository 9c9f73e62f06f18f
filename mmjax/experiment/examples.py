"""A run's data and features, as `improve` and the check take them."""

import numpy as np

from mmjax.data.dataset import Subset
from mmjax.evaluation.evaluator import Extract
from mmjax.evaluation.examples import Examples
from mmjax.experiment.context import Context
from mmjax.experiment.features import PIXELS


def encoded(run: Context, part: Subset, count: int, flip: bool = False) -> Examples:
    """Returns up to `count` examples in the flow's space, and with `flip` their mirror images."""
    part = part.at_most(count)
    x = run.units.encode(part[:])
    x = np.concatenate([x, x[:, :, ::-1]]) if flip else x
    return Examples(x, np.resize(run.classes.numbers(part), len(x)) if run.classes else None)


def tuning_features(run: Context) -> Extract | None:
    """Returns None for pixels, in place of which the evaluator has features of its own."""
    if run.tuning_features.protocol["features"] == PIXELS:
        return None
    return lambda x: np.concatenate(list(run.tuning_features.extract([run.units.decode(x)])))
