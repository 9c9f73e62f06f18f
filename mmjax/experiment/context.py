"""What every stage of a run is given."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from mmjax.data.splits import Splits
from mmjax.data.units import Units
from mmjax.experiment.features import Features
from mmjax.fields import Field
from mmjax.randomness import derive_seed


@dataclass(frozen=True)
class Context:
    config: ConfigDict
    workdir: Path
    splits: Splits
    units: Units
    features: Features

    def seed(self, purpose: str) -> int:
        return derive_seed(self.config.seed, purpose)


class Trained(NamedTuple):
    """A velocity or a corrector, the folder of its stage, and what results call it."""

    field: Field
    folder: Path
    kind: str
