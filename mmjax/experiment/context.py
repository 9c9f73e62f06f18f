"""What every stage of a run is given."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from mmjax.data.classes import ClassList
from mmjax.data.dataset import Subset
from mmjax.data.splits import Splits
from mmjax.data.units import Units
from mmjax.experiment.candidates import Candidate
from mmjax.experiment.features import Features
from mmjax.fields import Field
from mmjax.randomness import derive_seed
from mmjax.sampling.sampler import Sampler
from mmjax.sampling.source import SourceDistribution
from mmjax.storage.tensors import digest


class Trained(NamedTuple):
    """A velocity or a corrector, the folder of its stage, and what results call it.

    `use` names the settings that change the field and not its weights.
    """

    field: Field
    folder: Path
    kind: str
    use: str = ""

    @property
    def name(self) -> str:
        """What later stages depend on."""
        return self.folder.name + self.use


@dataclass(frozen=True)
class Context:
    """`classes` are there if anything is conditioned on them, and `source` in place of noise.

    `names` has those that the data gives its columns or its labels.
    """

    config: ConfigDict
    workdir: Path
    splits: Splits
    units: Units
    features: Features
    tuning_features: Features
    classes: ClassList | None = None
    source: Splits | None = None
    names: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def seed(self, purpose: str) -> int:
        return derive_seed(self.config.seed, purpose)

    def sampler(
        self,
        candidate: Candidate,
        flow: Trained,
        origin: SourceDistribution,
        correctors: Mapping[str, Trained] = {},
    ) -> Sampler:
        fields = {name: corrector.field for name, corrector in correctors.items()}
        return candidate.sampler(self.config, flow.field, self.units.shape, origin, fields)

    def starts(self, split: str, count: int) -> "Starts":
        """Returns where `count` samples start. A source gives each point of its `split` once."""
        conditions = self.classes and self.classes.population()
        if not self.source:
            return Starts(SourceDistribution(None, conditions), count, {})
        points: Subset = getattr(self.source, split).at_most(count)
        origin = SourceDistribution(self.units.encode(points[:]), conditions)
        return Starts(origin, len(points), {"source": points.digest()})

    def train_classes(self) -> np.ndarray:
        assert self.classes
        return self.classes.numbers(self.splits.train)

    def labels_digest(self) -> str:
        return digest({"classes": self.train_classes()})


class Starts(NamedTuple):
    """An origin, how many samples to draw from it, and what a stage that does so depends on."""

    origin: SourceDistribution
    samples: int
    inputs: dict[str, Any]
