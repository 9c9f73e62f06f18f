"""Conditional sliced-Wasserstein flows: generative models with no network."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxtyping import ArrayLike, Bool, PRNGKeyArray, Shaped

from mmjax.errors import UserError
from mmjax.fields import Batch, BatchLike
from mmjax.randomness import one_key_each, seed_of
from mmjax.sliced.step import step
from mmjax.storage.store import locked_stage
from mmjax.storage.tensors import digest
from mmjax.swf.fitting import Fitting, Settings
from mmjax.swf.model import SlicedFlow, load

__all__ = ["SlicedFlow", "fit", "load", "sample_while_fitting", "step"]


def fit(
    data: BatchLike,
    *,
    key: PRNGKeyArray,
    labels: Shaped[ArrayLike, " examples"] | None = None,
    mask: Bool[ArrayLike, "*#shape"] | None = None,
    workdir: str | Path | None = None,
    max_record_gb: float = 4.0,
    **settings: Any,
) -> SlicedFlow:
    """Fits a flow from noise to `data`, whose samples are in the same units.

    Args:
        data: Floating-point NHWC images, or rows.
        key: The source of the particles and the directions.
        labels: A class for each example, so that `sample` can be asked for one.
        mask: True for the pixels or columns that `inpaint` will be given.
        workdir: A folder in which the fit resumes after a kill.
        max_record_gb: A larger flow is refused.
        **settings: `particles`, `directions`, `knots`, `local` and `pyramid`.
    """
    fitting = Fitting(data, labels, mask, Settings(**settings), seed_of(key))
    if fitting.record_gigabytes > max_record_gb:
        raise UserError(
            f"This flow's record would take {fitting.record_gigabytes:.3g} GB. Raise "
            "max_record_gb, lower directions, or use sample_while_fitting, which keeps none."
        )
    with _folder(workdir, fitting.identity() if workdir else {}) as folder:
        return fitting.record(folder)


def sample_while_fitting(
    data: BatchLike,
    *,
    key: PRNGKeyArray,
    count: int,
    labels: Shaped[ArrayLike, " examples"] | None = None,
    mask: Bool[ArrayLike, "*#shape"] | None = None,
    sample_labels: Shaped[ArrayLike, "*#count"] | None = None,
    images: BatchLike | None = None,
    workdir: str | Path | None = None,
    **settings: Any,
) -> Batch:
    """Returns what `fit(...).sample(key, count)` or `.inpaint` would, and keeps no record."""
    fitting = Fitting(data, labels, mask, Settings(**settings), seed_of(key))
    riders = fitting.space.start(one_key_each(key, count), sample_labels, images)
    asked = digest({name: part for name, part in riders._asdict().items() if part is not None})
    with _folder(workdir, fitting.identity() | {"riders": asked}) as folder:
        return fitting.space.decode(fitting.apply(riders, folder).points, images)


@contextmanager
def _folder(workdir: str | Path | None, inputs: dict[str, Any]) -> Iterator[Path | None]:
    if workdir is None:
        yield None
    else:
        with locked_stage(workdir, "swf", inputs) as stage:
            yield stage.folder
