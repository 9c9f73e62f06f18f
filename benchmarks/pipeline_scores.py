"""Draws a pipeline's images with any scheduler, and scores them in two pretrained networks."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from transformers import AutoModel

from mmjax.metrics.distances import kernel_distance
from mmjax.metrics.neighbours import precision_and_recall
from mmjax.storage.store import Store

DEVICE = torch.accelerator.current_accelerator(True) or "cpu"
IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
# The batches that each round of screening draws. A third of the schedulers go on to the next.
SCREENING_BATCHES = (1, 3, 9)
SCORING_SEED, SCREENING_SEED = 0, 1
# [count, height, width, 3], in uint8.
type Images = np.ndarray


class Scorer:
    """Keeps each batch of images, with its features, in `folder`. All schedulers share noise."""

    def __init__(
        self, unet: Any, networks: Sequence[str], reference: Images, batch: int, folder: Path
    ) -> None:
        self._unet, self._batch, self._store = unet, batch, Store(folder)
        self._extractors = [_feature_extractor(name) for name in networks]
        self._reference = self._real("reference", reference)

    def real_row(self, images: Images) -> dict[str, Any]:
        return self._scores(self._real("real", images))

    def row(self, name: str, scheduler: Any, steps: int, count: int) -> dict[str, Any]:
        return self._scores(self._drawn(name, scheduler, steps, SCORING_SEED, count // self._batch))

    def screen(self, schedulers: dict[str, Any], steps: int, network: int) -> list[str]:
        """Returns the names by their KID in that network, the best first."""

        def kid(name: str, batches: int) -> float:
            drawn = self._drawn(name, schedulers[name], steps, SCREENING_SEED, batches)
            return kernel_distance(drawn[str(network)], self._reference[str(network)])[0]

        names, kept = list(schedulers), len(schedulers)
        for batches in SCREENING_BATCHES:
            if kept > 1:
                names[:kept] = sorted(names[:kept], key=partial(kid, batches=batches))
                kept = round(kept / 3)
        return names

    def _scores(self, drawn: dict[str, np.ndarray]) -> dict[str, Any]:
        pairs = [(drawn[str(n)], self._reference[str(n)]) for n in range(len(self._extractors))]
        return {
            "kid": [kernel_distance(*pair) for pair in pairs],
            "precision_recall": [precision_and_recall(x, y[: len(x)]) for x, y in pairs],
            "images": drawn["images"],
        }

    def _real(self, name: str, images: Images) -> dict[str, np.ndarray]:
        def batch(number: int) -> Images:
            return images[number * self._batch : (number + 1) * self._batch]

        return self._described({"name": name}, batch, len(images) // self._batch)

    def _drawn(
        self, name: str, scheduler: Any, steps: int, seed: int, batches: int
    ) -> dict[str, np.ndarray]:
        def batch(number: int) -> Images:
            rng = np.random.default_rng([seed, number])
            shape = self._batch, 3, *[self._unet.config.sample_size] * 2
            return _sample(self._unet, scheduler, steps, rng.standard_normal(shape, np.float32))

        # So that a sampler that was fitted anew is drawn anew.
        table = json.dumps(scheduler.config.get("_table"))
        inputs = {"name": name, "steps": steps, "seed": seed, "table": table}
        return self._described(inputs, batch, batches)

    def _described(
        self, inputs: dict, batch: Callable[[int], Images], batches: int
    ) -> dict[str, np.ndarray]:
        def describe(number: int) -> dict[str, np.ndarray]:
            images = batch(number)
            features = {str(n): extract(images) for n, extract in enumerate(self._extractors)}
            return features | {"images": images}

        stage = self._store.stage("images", inputs | {"batch": self._batch})
        parts = [stage.params(f"{n}.safetensors", partial(describe, n)) for n in range(batches)]
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def stock_schedulers(config: Any) -> Iterator[tuple[str, Any]]:
    multistep = {
        "DPM-Solver++": diffusers.DPMSolverMultistepScheduler,
        "UniPC": diffusers.UniPCMultistepScheduler,
        "DEIS": diffusers.DEISMultistepScheduler,
    }
    for spacing in ("leading", "linspace", "trailing"):
        ddim = diffusers.DDIMScheduler.from_config(config, timestep_spacing=spacing)
        yield f"DDIM, {spacing}", ddim
        for (name, kind), order in itertools.product(multistep.items(), (2, 3)):
            scheduler = kind.from_config(config, timestep_spacing=spacing, solver_order=order)
            yield f"{name}, order {order}, {spacing}", scheduler


@torch.inference_mode()
def _sample(unet: Any, scheduler: Any, steps: int, noise: np.ndarray) -> Images:
    scheduler.set_timesteps(steps)
    x, calls = torch.tensor(noise, device=DEVICE) * scheduler.init_noise_sigma, 0
    for k in scheduler.timesteps:
        x = scheduler.step(unet(scheduler.scale_model_input(x, k), k).sample, k, x).prev_sample
        calls += 1
    assert calls <= steps
    return (127.5 * (x.nan_to_num().clamp(-1, 1) + 1)).round().byte().movedim(1, -1).cpu().numpy()


def _feature_extractor(name: str) -> Callable[[Images], np.ndarray]:
    """Runs in PyTorch, so that it shares no code with the features that `improve` fits to."""
    network = AutoModel.from_pretrained(name, dtype=torch.float32).to(DEVICE).eval()
    mean, std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD], device=DEVICE)[..., None, None]

    @torch.inference_mode()
    def features(images: Images) -> np.ndarray:
        x = torch.tensor(images, device=DEVICE).movedim(-1, 1) / 255
        x = torch.nn.functional.interpolate(x, 224, mode="bicubic").clamp(0, 1)
        return network((x - mean) / std).pooler_output.flatten(1).cpu().numpy()

    return features
