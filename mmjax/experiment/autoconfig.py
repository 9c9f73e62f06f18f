"""The settings that a config leaves to be chosen once the data has been read."""

import logging
import math

from ml_collections import ConfigDict

from mmjax.data.splits import Splits
from mmjax.evaluation.examples import FEWEST
from mmjax.experiment.config.defaults import NETWORKS
from mmjax.experiment.tables import transforms_columns
from mmjax.nets import suits_unet

AUTO = "auto"
# The values with which a config leaves the flow's training to be chosen.
AUTOMATIC = {"flow.coupling": AUTO, "flow.batch_size": 0, "flow.learning_rate": 0}
# A UNet folds pixels into channels down to this side, while they still fit through its width.
_FOLDED_SIDE, _FOLDED_CHANNELS = 8, 48

_USUAL = {"coupling": "exact", "learning_rate": 2e-3}
_FOR_TABLES = {"coupling": "independent", "learning_rate": 5e-3}
_USUAL_BATCH, _TABLE_BATCH, _VALIDATE_EVERY = 64, 256, 100

_log = logging.getLogger(__name__)


def autoconfigure(config: ConfigDict, splits: Splits) -> None:
    """Chooses each network of kind "auto", and its width, depth and fold where those are 0.

    It also chooses the settings of the flow's training that are "auto" or 0.
    """
    shape, images = splits.train.example_shape, splits.train.dataset.images
    if config.flow.net.kind == AUTO and config.improve.budget and len(splits.validation) < FEWEST:
        _log.warning("improve is skipped: it needs %d validation examples or more.", FEWEST)
        config.improve.budget = 0.0
    _choose_training(config, splits)
    for net in (config[name].net for name in NETWORKS if config[name].net.kind == AUTO):
        # Floats keep their layout, and one such as [4, 8, 8] has its channels first.
        if suits_unet(shape) and (images or shape[0] == shape[1] or shape[2] < min(shape[:2])):
            widest = math.isqrt(_FOLDED_CHANNELS // shape[2])
            fold = min(math.ceil(max(shape[:2]) / _FOLDED_SIDE), widest)
            net.kind, sizes = "unet", {"width": 64, "depth": 1, "fold": fold}
        else:
            size = shape[0] if images else math.prod(shape)
            net.kind, sizes = "mlp", {"width": 128 if size <= 64 else 256, "depth": 4, "fold": 1}
        net.update({key: net[key] or size for key, size in sizes.items()})


def _choose_training(config: ConfigDict, splits: Splits) -> None:
    flow, train = config.flow, splits.train
    is_table = transforms_columns(config) and len(train.example_shape) == 1
    batch_size = max(min(len(train), _TABLE_BATCH), _USUAL_BATCH) if is_table else _USUAL_BATCH
    chosen = {"batch_size": batch_size, **(_FOR_TABLES if is_table else _USUAL)}
    flow.update({key: value for key, value in chosen.items() if flow[key] in (AUTO, 0)})
    if config.data.condition_columns:
        # It knows only classes.
        config.diagnosis.count = 0
    if is_table and len(splits.validation) >= FEWEST:
        flow.validate_every = flow.validate_every or _VALIDATE_EVERY
