"""A fitted sliced-Wasserstein flow, as a generative model that needs its data no more."""

from dataclasses import dataclass
from pathlib import Path

from jaxtyping import ArrayLike, PRNGKeyArray, Shaped

from mmjax.errors import UserError
from mmjax.fields import Batch, BatchLike, as_state
from mmjax.randomness import one_key_each
from mmjax.sliced.means import Centre
from mmjax.sliced.space import Space
from mmjax.sliced.stage import FittedStage, Points
from mmjax.storage.paths import as_path
from mmjax.storage.sliced import read_stages, write_stages
from mmjax.storage.tensors import check_replaceable

_ARRAYS = ("centre", "scale", "low", "high", "known", "knee")


@dataclass(frozen=True, eq=False)
class SlicedFlow:
    space: Space
    legs: tuple[FittedStage, ...]

    def sample(
        self, key: PRNGKeyArray, count: int, *, labels: Shaped[ArrayLike, "*#count"] | None = None
    ) -> Batch:
        """Draws new samples in one batch, of one class or of one each if `labels` are given."""
        return self.space.decode(self.apply(self.space.start(one_key_each(key, count), labels)))

    def inpaint(
        self,
        key: PRNGKeyArray,
        images: BatchLike,
        *,
        labels: Shaped[ArrayLike, "*#batch"] | None = None,
    ) -> Batch:
        """Fills in what the mask left unknown. The values of `images` there are not read."""
        images = as_state(images)
        start = self.space.start(one_key_each(key, len(images)), labels, images)
        return self.space.decode(self.apply(start), images)

    def apply(self, points: Points) -> Points:
        for leg in self.legs:
            points = self.space.confine(leg(points))
        return points

    def save(self, path: str | Path) -> None:
        """Writes one safetensors file. It replaces no other file than a sliced flow's."""
        check_replaceable(as_path(path), "sliced flow", "classes")
        space = self.space
        arrays = {name: array for name in _ARRAYS if (array := getattr(space, name)) is not None}
        if space.conditional_mean:
            arrays["conditional_mean"] = space.conditional_mean._asdict()
        classes = {"labels": space.labels, "shares": space.shares}
        write_stages(as_path(path), self.legs, space.shape, arrays, classes=classes)


def load(path: str | Path) -> SlicedFlow:
    """Reads what `save` wrote."""
    legs, arrays, record = read_stages(as_path(path))
    if "classes" not in record:
        raise UserError(f"{path} is a corrector or a part of a fit, not a whole sliced flow.")
    arrays |= {name: tuple(values) for name, values in record["classes"].items()}
    if "conditional_mean" in arrays:
        arrays["conditional_mean"] = Centre(**arrays["conditional_mean"])
    return SlicedFlow(Space(known=arrays.pop("known", None), **arrays), tuple(legs))
