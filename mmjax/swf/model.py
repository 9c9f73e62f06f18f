"""A fitted sliced-Wasserstein flow: a generative model that no longer needs its data."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxtyping import ArrayLike, PRNGKeyArray, Shaped

from mmjax.errors import UserError
from mmjax.fields import Batch, BatchLike, as_state
from mmjax.randomness import one_key_each
from mmjax.sliced.means import Centre
from mmjax.sliced.space import Space
from mmjax.sliced.stage import FittedStage, Points, stages_from_params, stages_to_params
from mmjax.storage.paths import as_path
from mmjax.storage.tensors import Tensors, check_replaceable, read_tensors, write_tensors

_ARRAYS = ("centre", "scale", "low", "high", "known", "knee")


@dataclass(frozen=True, eq=False)
class SlicedFlow:
    """A fitted sliced-Wasserstein flow, as `swf.fit` and `swf.load` return it.

    Example:
        >>> flow = mmjax.swf.fit(data, key=key, particles=500, directions=20)
        >>> flow.sample(key, 64).shape
        (64, 2)
    """

    space: Space
    stages: tuple[FittedStage, ...]

    def sample(
        self, key: PRNGKeyArray, count: int, *, labels: Shaped[ArrayLike, "*#count"] | None = None
    ) -> Batch:
        """Draws new samples, in one batch.

        Args:
            key: One random key, or [count] keys.
            count: The number of samples.
            labels: One class for all samples, or [count] classes. By default, classes are drawn
                with their frequencies in the data.

        Returns:
            [count, *shape], in the data's units.
        """
        return self.space.decode(self.apply(self.space.start(one_key_each(key, count), labels)))

    def inpaint(
        self,
        key: PRNGKeyArray,
        images: BatchLike,
        *,
        labels: Shaped[ArrayLike, "*#batch"] | None = None,
    ) -> Batch:
        """Fills in the values at which the flow's mask is False.

        Args:
            key: One random key, or [batch] keys.
            images: [batch, *shape]. Only the values at which the mask is True are read.
            labels: One class for all images, or [batch] classes.

        Returns:
            [batch, *shape], with the known values unchanged.
        """
        images = as_state(images)
        start = self.space.start(one_key_each(key, len(images)), labels, images)
        return self.space.decode(self.apply(start), images)

    def apply(self, points: Points) -> Points:
        for stage in self.stages:
            points = self.space.clip(stage(points))
        return points

    def save(self, path: str | Path) -> None:
        """Writes the flow as one safetensors file.

        Args:
            path: The file to write. An existing file is replaced only if it is a sliced flow.
        """
        check_replaceable(as_path(path), "sliced flow", "classes")
        space = self.space
        arrays = {name: array for name in _ARRAYS if (array := getattr(space, name)) is not None}
        if space.conditional_mean:
            arrays["conditional_mean"] = space.conditional_mean._asdict()
        classes = {"labels": space.labels, "shares": space.frequencies}
        write_stages(as_path(path), self.stages, space.shape, arrays, classes=classes)


def load(path: str | Path) -> SlicedFlow:
    """Reads a flow that `SlicedFlow.save` wrote.

    Args:
        path: The safetensors file.

    Returns:
        The `SlicedFlow`.

    Example:
        >>> mmjax.swf.fit(data, key=key, particles=500, directions=20).save("flow.safetensors")
        >>> mmjax.swf.load("flow.safetensors").sample(key, 64).shape
        (64, 2)
    """
    stages, arrays, record = read_stages(as_path(path))
    if (classes := record.get("classes")) is None:
        raise UserError(f"{path} is a corrector or a part of a fit, not a whole sliced flow.")
    arrays |= {"labels": tuple(classes["labels"]), "frequencies": tuple(classes["shares"])}
    if "conditional_mean" in arrays:
        arrays["conditional_mean"] = Centre(**arrays["conditional_mean"])
    return SlicedFlow(Space(known=arrays.pop("known", None), **arrays), tuple(stages))


def write_stages(
    path: Path,
    stages: Sequence[FittedStage],
    shape: tuple[int, ...],
    arrays: Tensors,
    **record: Any,
) -> None:
    """Stores `stages` for examples of `shape`, with the caller's other arrays and values."""
    params = stages_to_params(stages, shape)
    write_tensors(path, arrays | {"maps": params.pop("maps")}, record | params)


def read_stages(path: Path) -> tuple[list[FittedStage], Tensors, dict[str, Any]]:
    """Returns the stages, and the other arrays and values. An array `known` is the stages' mask."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. A saved sliced flow is one safetensors file.")
    arrays, record = read_tensors(path)
    if "legs" not in record:
        raise UserError(f"{path} does not hold a sliced flow.")
    params = record | {"maps": arrays.pop("maps", {})}
    return stages_from_params(params, arrays.get("known")), arrays, record
