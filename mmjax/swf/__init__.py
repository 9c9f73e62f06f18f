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
    """Fits a sliced-Wasserstein flow from noise to `data`.

    Args:
        data: Floating-point images [count, height, width, channels], signals, or rows [count,
            features]. Samples are in the same units.
        key: The random key for the particles and the directions.
        labels: [count], a class for each example, so that `sample` can be asked for a class.
        mask: An example's shape, or [height, width]. True for the pixels or columns that `inpaint`
            will be given.
        workdir: A folder from which the fit resumes after an interruption.
        max_record_gb: A flow whose recorded maps would take more gigabytes is refused.
        **settings: `particles` (40,000) is the number of points that are moved during the fit.
            `directions` is the total number of directions, by default d · particles / 50 for data
            of dimension d, up to a million. `knots` (16) is the number of quantiles of each 1-D
            map. `local` (True) keeps directions within small windows, and `pyramid` (True) goes
            from coarse to fine resolution.

    Returns:
        The fitted `SlicedFlow`.

    Example:
        >>> flow = mmjax.swf.fit(data, key=key, particles=500, directions=20)
        >>> flow.sample(key, 64).shape
        (64, 2)
    """
    fitting = Fitting(data, labels, mask, Settings(**settings), seed_of(key))
    if fitting.record_gigabytes > max_record_gb:
        raise UserError(
            f"This flow's recorded maps would take {fitting.record_gigabytes:.3g} GB. Raise "
            "max_record_gb, lower directions, or use sample_while_fitting, which records no maps."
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
    """Returns what `fit(...).sample(key, count)` or `.inpaint` would, without storing the flow.

    Each stage is applied to the samples as soon as it is fitted, and is then dropped. So this also
    works for a flow that is too large to store.

    Args:
        data: [examples, *shape], as in `fit`.
        key: The random key for the fit and for the samples.
        count: The number of samples.
        labels: [examples], as in `fit`.
        mask: As in `fit`.
        sample_labels: One class for all samples, or [count] classes.
        images: [count, *shape], the examples to inpaint, if there is a `mask`.
        workdir: A folder from which the fit resumes after an interruption.
        **settings: As in `fit`.

    Returns:
        [count, *shape], the samples.

    Example:
        >>> small = {"particles": 500, "directions": 20}
        >>> mmjax.swf.sample_while_fitting(data, key=key, count=64, **small).shape
        (64, 2)
    """
    fitting = Fitting(data, labels, mask, Settings(**settings), seed_of(key))
    held_out = fitting.space.start(one_key_each(key, count), sample_labels, images)
    asked = digest({name: part for name, part in held_out._asdict().items() if part is not None})
    with _folder(workdir, fitting.identity() | {"riders": asked}) as folder:
        return fitting.space.decode(fitting.apply(held_out, folder).points, images)


@contextmanager
def _folder(workdir: str | Path | None, inputs: dict[str, Any]) -> Iterator[Path | None]:
    if workdir is None:
        yield None
    else:
        with locked_stage(workdir, "swf", inputs) as stage:
            yield stage.folder
