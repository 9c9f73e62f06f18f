"""What every stage of a run is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from mmjax.correctors import CORRECTORS
from mmjax.data.classes import ClassList
from mmjax.data.dataset import Subset
from mmjax.data.splits import Splits
from mmjax.data.units import Units
from mmjax.evaluation.examples import Examples
from mmjax.experiment.features import Features
from mmjax.fields import Field, ignoring_cond
from mmjax.flows.flow import Flow, as_flow
from mmjax.randomness import derive_seed
from mmjax.sampling.sampler import Sampler
from mmjax.sampling.source import SourceDistribution
from mmjax.sampling.spec import SamplerSpec
from mmjax.storage.store import Store
from mmjax.storage.tensors import digest
from mmjax.training.batching import apply_in_batches

_MOST_EXAMPLES = 5_000


class Trained(NamedTuple):
    """A flow or a corrector, the folder of its stage, and what results call it.

    `use` names the settings that change its outputs and not its weights.
    """

    field: Any
    folder: Path
    kind: str
    use: str = ""

    @property
    def name(self) -> str:
        """What later stages depend on."""
        return self.folder.name + self.use


class Starts(NamedTuple):
    """A source, how many samples to draw from it, and what a stage that does so depends on."""

    source: SourceDistribution
    samples: int
    inputs: dict[str, Any]


@dataclass(frozen=True)
class Context:
    """A run's settings and data.

    Attributes:
        classes: Present if the flow or a corrector is conditioned on them.
        source: The data that the flow starts from, if not from noise.
        names: The names that the data gives its columns, its categories or its labels.
        latent_flow: The user's flow, if it works on latents, which it then encodes.
    """

    config: ConfigDict
    workdir: Path
    splits: Splits
    units: Units
    features: Features
    tuning_features: Features
    classes: ClassList | None = None
    source: Splits | None = None
    names: dict[str, Sequence[Any]] = field(default_factory=dict)
    latent_flow: Flow | None = None

    @property
    def store(self) -> Store:
        return stages_of(self.workdir)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of one `x` that the velocity takes."""
        return self.latents(self.units.encode(self.splits.train[:1])).shape[1:]

    @property
    def is_table(self) -> bool:
        return bool(self.units.table) or "columns" in self.names

    @cached_property
    def training_examples(self) -> Examples:
        return self.states(self.splits.train)

    def seed(self, purpose: str) -> int:
        return derive_seed(self.config.seed, purpose)

    def latents(self, x: np.ndarray) -> np.ndarray:
        flow = self.latent_flow
        return apply_in_batches(flow.encode, x, self.config.batch_size) if flow else x

    def examples(self, part: Subset, count: int, flip: bool = False) -> Examples:
        """Returns up to `count` examples in the flow's units, mirrored too with `flip`."""
        part = part.at_most(count)
        x = self.units.encode(part[:])
        if self.units.condition_width:
            return Examples(x, self.units.conditions(part[:]))
        x = np.concatenate([x, x[:, :, ::-1]]) if flip else x
        return Examples(x, np.resize(self.classes.indices(part), len(x)) if self.classes else None)

    def states(self, part: Subset) -> Examples:
        """Returns as many examples as the search scores against, as the velocity takes them."""
        x, cond = self.examples(part, _MOST_EXAMPLES)
        return Examples(self.latents(x), cond)

    def sampler(
        self,
        spec: SamplerSpec,
        flow: Trained,
        source: SourceDistribution,
        correctors: Mapping[str, Trained] = {},
    ) -> Sampler:
        fields = {name: corrector.field for name, corrector in correctors.items()}
        velocity = taking_classes(self.config, flow.field, bool(self.classes))
        return spec.build(velocity, self.shape, source, fields)

    def starts(self, split: str, count: int) -> Starts:
        """Returns where `count` samples start. A source gives each point of its `split` once."""
        if self.units.condition_width:
            return Starts(SourceDistribution(None, self.training_examples.cond), count, {})
        conditions = self.classes and self.classes.population()
        if not self.source:
            return Starts(SourceDistribution(None, conditions), count, {})
        points: Subset = getattr(self.source, split).at_most(count)
        source = SourceDistribution(self.latents(self.units.encode(points[:])), conditions)
        return Starts(source, len(points), {"source": points.digest()})

    def train_classes(self) -> np.ndarray:
        assert self.classes
        return self.classes.indices(self.splits.train)

    def labels_digest(self) -> str:
        return digest({"classes": self.train_classes()})


def stages_of(workdir: Path) -> Store:
    return Store(workdir / "stages")


def base_spec(config: ConfigDict) -> SamplerSpec:
    """Returns the plain sampler that the run's correctors are fitted for."""
    return SamplerSpec.of(config.sampler.solver, config.sampler.steps)


def is_conditional(config: ConfigDict, *names: str) -> bool:
    """Whether the flow, or any of the correctors with these `names`, takes a class."""
    return config.flow.conditional or any(
        CORRECTORS[name].adds_classes for name in names if name in CORRECTORS
    )


def class_count(config: ConfigDict, name: str, classes: ClassList | None) -> int:
    """Returns how many classes the "flow", or the corrector of this `name`, is conditioned on."""
    return len(classes.labels) if classes and is_conditional(config, name) else 0


def taking_classes(config: ConfigDict, velocity: Field, has_classes: bool) -> Field:
    """Lets an unconditional flow be given the classes that guidance needs."""
    ignores = has_classes and not config.flow.conditional
    return as_flow(velocity).wrapped(ignoring_cond) if ignores else velocity
