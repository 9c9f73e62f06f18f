"""A run that fits a sliced-Wasserstein flow: data → flow → new samples → metrics."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Shaped

from mmjax.data.dataset import Examples
from mmjax.data.image_files import read_image
from mmjax.data.images import as_rgb
from mmjax.data.reading import Reading
from mmjax.errors import UserError, explaining
from mmjax.experiment.context import Context
from mmjax.experiment.metrics import SampleMetrics, stored_row
from mmjax.experiment.workdir import PREVIEW
from mmjax.randomness import one_key_each
from mmjax.sliced.space import Space
from mmjax.sliced.stage import Points
from mmjax.storage.samples import write_npz
from mmjax.storage.tensors import Tensors, digest, write_tensors
from mmjax.swf.fitting import PREVIEWS, Fitting, HeldOutSamples, Settings

TASKS = ("unconditional", "classes", "inpainting")
_ABLATION = {"swf_plain": {"local": False, "pyramid": False}, "swf_local": {"pyramid": False}}
Position = Float[np.ndarray, "height width"]

# Inpainting masks, by the part that is filled in. Each says which pixels are known.
MASKS: dict[str, Callable[[Position, Position], Bool[np.ndarray, "height width"]]] = {
    "bottom": lambda down, across: down < 0.5,
    "right": lambda down, across: across < 0.5,
    "centre": lambda down, across: np.maximum(abs(down - 0.5), abs(across - 0.5)) > 0.25,
}


class SlicedRun:
    """Checks its data and mask when it is built, and does the long work in `results`."""

    def __init__(self, run: Context) -> None:
        self._run, section, units = run, run.config.swf, run.units
        train = run.splits.train.at_most(section.examples or len(run.splits.train)).load()
        x, count = units.encode(train.examples), run.config.evaluation.count
        self._x = np.concatenate([x, x[:, :, ::-1]]) if run.config.data.flip else x
        self._labels = self._asked = self._mask = self._given = None
        if section.task == "classes" and train.labels is not None:
            self._labels = np.resize(train.labels, len(self._x))
            self._asked = np.resize(np.random.RandomState(0).permutation(train.labels), count)
        if section.task == "inpainting":
            self._mask = known_pixels(section.mask, *units.shape[:2])
            # Held out from the fit, and not the reference, which their known halves would flatter.
            images = run.splits.validation.at_most(count)[:]
            self._given = units.encode(np.resize(images, (count, *units.shape)))

    def results(self) -> dict[str, Any]:
        section = self._run.config.swf
        metrics = SampleMetrics(self._run, self._run.config.evaluation.count)
        settings = Settings(section.particles, section.directions, section.knots)
        variants: dict[str, Any] = {"swf": {}}
        variants |= _ABLATION if section.ablation and self._run.units.images else {}
        rows, folders = [], {}
        for name, changes in variants.items():
            seed = self._run.seed("swf")
            fitting = Fitting(self._x, self._labels, self._mask, replace(settings, **changes), seed)
            folders[name], measures, samples = self._samples(fitting)
            rows.append(self._row(name, fitting) | measures | metrics.of_row(samples, self._asked))
        networks = {name: folder.name for name, folder in folders.items()}
        unused: dict[str, Any] = {"tuning": None, "diverged": []}
        return {"rows": rows, "chosen": "swf", **metrics.summary(), "networks": networks} | unused

    def _samples(self, fitting: Fitting) -> tuple[Path, dict[str, Any], Path]:
        """Returns the flow's folder, the time that a new sample took, and the samples' file."""
        run, count = self._run, self._run.config.evaluation.count
        keys = one_key_each(jax.random.key(run.seed("evaluation")), count)
        given = {} if self._given is None else {"images": self._given}
        asked = {"count": count, "seed": run.config.seed, "conditions": digest(given)}
        recorded = fitting.record_gigabytes <= run.config.swf.max_record_gb
        # The training split is there for the check for copies, which depends on all of it.
        data = {"units": run.units.record(), "train": run.splits.train.digest()}
        inputs = fitting.identity() | data | ({} if recorded else {"riders": asked})
        flow = run.store.stage("swf", inputs, announce=True).folder
        model = fitting.record(flow) if recorded else None

        def draw(samples: Path) -> dict[str, float]:
            space = model.space if model else fitting.space
            start = space.start(keys, self._asked, self._given)
            moved = fitting.apply(start, flow, model)
            examples = run.units.decode(space.decode(moved.points, self._given))
            write_npz(samples, [examples], count)
            if run.units.images:
                grids = self._image_grids(space, moved, examples)
                write_tensors(samples.with_name(PREVIEW), grids, {})
            return {"seconds": moved.seconds / count}

        return flow, *stored_row(run.store.stage("samples", asked | {"flow": flow.name}), draw)

    def _image_grids(self, space: Space, moved: HeldOutSamples, examples: Examples) -> Tensors:
        """Returns grids of images, each [rows, columns, ...], under their captions."""
        decode = self._run.units.decode
        classes = None if moved.points.classes is None else moved.points.classes[:PREVIEWS]
        previews = (space.decode(Points(x, classes)) for x in jnp.asarray(moved.previews))
        stages = np.stack([decode(x) for x in previews])
        grids = {"New samples through the stages, from left to right": stages.swapaxes(0, 1)}
        if self._asked is not None:
            grids["A class in each column"] = _by_class(examples, self._asked)
        if self._given is not None and space.known is not None:
            originals = decode(self._given[:PREVIEWS])
            masked = np.where(space.known, originals, np.uint8(128))
            caption = "What was given, its inpainting, and the held-out original"
            grids[caption] = np.stack([masked, examples[:PREVIEWS], originals])
        return grids

    def _row(self, name: str, fitting: Fitting) -> dict[str, Any]:
        return {
            "name": name,
            "flow": "SWF",
            "solver": "sliced",
            "steps": sum(stage.steps for stage in fitting.stages),
            "directions": fitting.directions,
            "corrector": None,
            "corrections": [],
            "nfe": 0,
            "cost": 0,
            "baseline": None,
        }


def _by_class(examples: Examples, labels: Shaped[np.ndarray, " count"]) -> np.ndarray:
    columns = [examples[labels == label] for label in np.unique(labels)[:12]]
    return np.stack([np.resize(column, (6, *examples.shape[1:])) for column in columns], axis=1)


def known_pixels(mask: str, height: int, width: int) -> Bool[np.ndarray, "height width"]:
    if mask in MASKS:
        down, across = np.indices((height, width)) + 0.5
        return MASKS[mask](down / height, across / width)
    with explaining(f"swf.mask must be one of {', '.join(MASKS)}, or an image, but {mask} fails"):
        if not (path := Path(mask).expanduser()).is_file():
            raise UserError("there is no such file.")
        grey = as_rgb(path, read_image(path), Reading()).mean(axis=-1)
        known = grey > grey.max() / 2
        if known.shape != (height, width) or known.all() or not known.any():
            raise UserError(f"it must be {width}x{height}, white where known and black elsewhere.")
    return known
