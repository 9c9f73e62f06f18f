"""`export`: a scheduler for diffusers, from a finished run or straight from a pipeline."""

from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from mmjax.data.dataset import Subset
from mmjax.data.sources import read_source
from mmjax.data.units import Units
from mmjax.errors import UserError, explaining
from mmjax.experiment.saved import load
from mmjax.export.files import check_folder
from mmjax.pretrained.pipelines import read_pipeline, with_channels_last
from mmjax.sampling.sampler import Sampler
from mmjax.search.improve import default_count, improve
from mmjax.search.result import ImprovedSampler


def export_run(workdir: str, out: str, row: str | None, flow: str | None) -> None:
    sampler = load(workdir, flow, row=row)
    if not isinstance(sampler, Sampler):
        raise UserError("A sliced flow has no solver, so there is no scheduler to export.")
    sampler.export(out)


def improve_pipeline(
    model: str,
    out: str | Path,
    *,
    budget: float,
    data: str | None,
    count: int | None,
    batch_size: int | None,
    features: Literal["pixels"] | None,
    seed: int,
    workdir: str | None,
    **options: Any,
) -> ImprovedSampler:
    """Improves the named pipeline, and exports the result. `options` go to `from_diffusers`."""
    check_folder(out)
    with explaining(f"Cannot load the pipeline {model}"):
        flow = read_pipeline(model, **options)
    assert flow.shape
    images = None
    if data is not None:
        if flow.has_several_conditions:
            raise UserError(
                "With several prompts or classes, each image of --data needs its own. Give one "
                "--prompt, leave out --data, or call mmjax.improve(flow, images, cond=...)."
            )
        *sides, channels = shape = np.shape(
            with_channels_last(flow).decode(np.zeros((1, *flow.shape), np.float32))
        )[1:]
        with explaining(f"Cannot read {data} as {model}'s images of shape {shape}"):
            source = read_source(data, image_size=sides[0] * (sides[0] == sides[1]), images="yes")
            examples = Subset.whole(source.train)
            if examples.example_shape not in (shape, (*sides, 1)):
                raise UserError(f"its examples have shape {examples.example_shape}.")
        most = 2 * (count or default_count(flow, flow.shape))
        images = Units.fit(examples, standardise=False).encode(examples.at_most(most)[:])
        images = np.broadcast_to(np.moveaxis(images, -1, 1), (len(images), channels, *sides))
    settings: dict[str, Any] = {"count": count, "batch_size": batch_size, "workdir": workdir}
    sampler = improve(
        flow, images, key=jax.random.key(seed), budget=budget, features=features, **settings
    )
    sampler.export(out)
    return sampler
