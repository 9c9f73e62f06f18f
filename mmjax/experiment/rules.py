"""The values that each setting may have, whatever the others are."""

import math
from collections.abc import Callable, Collection
from fnmatch import fnmatch
from typing import Any

from ml_collections import ConfigDict

from mmjax.correctors import CORRECTORS
from mmjax.correctors.classifier import ROBUST_TERMS
from mmjax.errors import UserError
from mmjax.experiment.autoconfig import AUTO, AUTOMATIC
from mmjax.experiment.config.loading import flatten
from mmjax.experiment.features import FEATURES
from mmjax.experiment.studies import STUDIES
from mmjax.experiment.swf import TASKS
from mmjax.flows.couplings import COUPLINGS
from mmjax.flows.paths import PATHS
from mmjax.nets import NETS
from mmjax.sampling.presets import PRESETS
from mmjax.search.tuning import STRATEGIES
from mmjax.solvers import FIXED_STEP, SOLVERS

Rule = tuple[Callable[[Any], bool], str]


def _one_of(names: Collection[str]) -> Rule:
    return (lambda value: value in list(names)), f"one of {', '.join(names)}"


def _whole(least: int) -> Rule:
    return (lambda value: type(value) is int and value >= least), f"a whole number from {least} up"


_TEXT: Rule = (lambda value: True, "text")
_POSITIVE: Rule = (lambda value: 0 < value < math.inf, "above 0")
_FRACTION: Rule = (lambda value: 0 <= value < 1, "from 0 to below 1")
_SIZE: Rule = (lambda v: isinstance(v, int | float) and 0 <= v < math.inf, "a number from 0 up")

# The first pattern that matches a key gives its rule. A tuple's rule is for each of its items.
_RULES: dict[str, Rule] = {
    "method": _one_of(["marginal_matching", "swf"]),
    "swf.task": _one_of(TASKS),
    "pipeline.*prompt": _TEXT,
    "pipeline.width": _whole(0),
    "*.at_steps": _whole(-1),
    "flow.coupling": _one_of(COUPLINGS),
    "flow.path": _one_of(PATHS),
    "*.without": _one_of(ROBUST_TERMS),
    "studies": _one_of(STUDIES),
    "schedule.search": _one_of([*STRATEGIES, "whole"]),
    "schedule.features": (lambda value: value in ("", *FEATURES), f"one of {', '.join(FEATURES)}"),
    "schedule.grid_stride": (lambda value: 1 <= value <= 10, "from 1 to 10"),
    "diagnosis.count": (lambda value: value == 0 or 8 <= value <= 5_000, "0, or from 8 to 5,000"),
    "*.kind": _one_of([*NETS, AUTO]),
    "data.images": _TEXT,
    "data.pixel_range": (lambda v: isinstance(v, int | float) and math.isfinite(v), "numbers"),
    "*.solver": _one_of(SOLVERS),
    "*.solvers": (lambda value: value in (FIXED_STEP, *SOLVERS), f"one of {', '.join(SOLVERS)}"),
    "*correctors": _one_of(CORRECTORS),
    "schedule.presets": _one_of(PRESETS),
    "schedule.metric": _one_of(["fd", "kid"]),
    "evaluation.features": _one_of(FEATURES),
    "evaluation.reference": _one_of(["test", "train"]),
    **dict.fromkeys(["*.count", "*.width", "*.particles", "*.knots"], _whole(2)),
    **dict.fromkeys(["*.attention_levels", "pretrained.head*"], _whole(0)),
    **dict.fromkeys(["*batch_size", "*.train_steps", "*.checkpoint_every", "*.steps"], _whole(1)),
    **dict.fromkeys(["*.depth", "*.multipliers", "*.head_channels"], _whole(1)),
    **dict.fromkeys(["*.groups", "*.fold", "*.windows", "sliced.directions"], _whole(1)),
    **dict.fromkeys(["*.learning_rate", "*.clip_norm", "*.sigma", "*_epsilon"], _POSITIVE),
    **dict.fromkeys(["*dropout", "*.ema_decay", "*_fraction"], _FRACTION),
    **dict.fromkeys(["*.source", "flow.pretrained", "*_weights", "*.mask", "*.sheet"], _TEXT),
    **dict.fromkeys(["data.*_column*", "data.channels", "data.header", "data.decimal"], _TEXT),
    "*": _SIZE,
}


def check_values(config: ConfigDict) -> None:
    for key, value in flatten(config.to_dict()):
        net, _, size = key.rpartition(".")
        if size in ("width", "depth", "fold") and value == 0 and config[net].get("kind") == AUTO:
            continue
        if key in AUTOMATIC and value == AUTOMATIC[key]:
            continue
        accepts, wanted = next(rule for pattern, rule in _RULES.items() if fnmatch(key, pattern))
        for item in value if isinstance(value, tuple) else [value]:
            if not accepts(item):
                raise UserError(f"{key} must be {wanted}, not {item!r}.")
