"""`improve` on a real diffusers pipeline, beside diffusers' own schedulers.

    python benchmarks/few_steps.py cifar10 --budgets 4 8

It needs the diffusers extra and, at these defaults, a GPU. Each result is exported and run by the
pipeline. Samples are scored in two pretrained networks that `improve` never sees.
"""

import argparse
import copy
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import diffusers
import jax
import numpy as np
import torch
from PIL import Image
from transformers import AutoModel

import mmjax
from mmjax.data.sources import read_source
from mmjax.metrics.distances import kernel_distance
from mmjax.metrics.neighbours import precision_and_recall

DEVICE = torch.accelerator.current_accelerator(True) or "cpu"
BATCH, REFERENCE, FITTING, SCREENING = 250, 1_000, 3_000, 250
IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
# [count, height, width, 3], in uint8.
Images = np.ndarray


def feature_extractor(name: str) -> Callable[[Images], np.ndarray]:
    network = AutoModel.from_pretrained(name, dtype=torch.float32).to(DEVICE).eval()
    mean, std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD], device=DEVICE)[..., None, None]

    @torch.inference_mode()
    def features(images: Images) -> np.ndarray:
        batches = (torch.tensor(images, device=DEVICE).permute(0, 3, 1, 2) / 255).split(BATCH)
        resized = (torch.nn.functional.interpolate(x, 224, mode="bicubic") for x in batches)
        pooled = [network((x.clamp(0, 1) - mean) / std).pooler_output for x in resized]
        return torch.cat(pooled).flatten(1).cpu().numpy()

    return features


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


def to_uint8(images: np.ndarray) -> Images:
    return np.round(255 * np.clip(np.nan_to_num(images), 0, 1)).astype(np.uint8)


@torch.inference_mode()
def stock_images(unet: Any, scheduler: Any, steps: int, count: int, seed: int) -> Images:
    """DDPMPipeline passes `step` a generator, which most schedulers don't take."""
    generator, batches = torch.manual_seed(seed), []
    shape = BATCH, 3, unet.config.sample_size, unet.config.sample_size
    for _ in range(count // BATCH):
        x = torch.randn(shape, generator=generator).to(DEVICE)
        scheduler.set_timesteps(steps)
        for k in scheduler.timesteps:
            x = scheduler.step(unet(x, k).sample, k, x).prev_sample
        batches.append(x.permute(0, 2, 3, 1).cpu().numpy())
    return to_uint8(np.concatenate(batches) / 2 + 0.5)


def exported_images(pipe: Any, sampler: mmjax.Sampler, steps: int, count: int) -> Images:
    pipe = copy.copy(pipe)
    with tempfile.TemporaryDirectory() as folder:
        sampler.export(folder)
        pipe.scheduler = mmjax.DiffusersScheduler.from_pretrained(folder)
    options = {"generator": torch.manual_seed(0), "num_inference_steps": steps, "output_type": "np"}
    return to_uint8(np.concatenate([pipe(BATCH, **options).images for _ in range(count // BATCH)]))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a data source of 4,000 images or more")
    parser.add_argument("--model", default="google/ddpm-cifar10-32")
    parser.add_argument(
        "--networks", nargs=2, default=["facebook/dinov2-small", "microsoft/resnet-50"]
    )
    parser.add_argument("--budgets", nargs="*", type=int, default=[4, 8])
    parser.add_argument("--stock-steps", nargs="*", type=int, default=[4, 6, 8, 10, 24])
    parser.add_argument("--targets", nargs="*", default=["teacher", "data"])
    parser.add_argument("--stock", nargs="+", help='such as "UniPC, order 2, leading"')
    parser.add_argument("--workdir", help="where improve resumes")
    parser.add_argument("--count", type=int, default=2_000, help=f"a multiple of {BATCH}")
    parser.add_argument("--picture", default="few_steps.png")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    pipe = diffusers.DDPMPipeline.from_pretrained(arguments.model).to(DEVICE)
    pipe.set_progress_bar_config(disable=True)
    flow, count = mmjax.from_diffusers(pipe), arguments.count
    images = np.asarray(read_source(arguments.data).train.examples[: REFERENCE + FITTING])
    reference, fitting = np.split(images, [REFERENCE])
    extractors = [feature_extractor(name) for name in arguments.networks]
    targets, rows = [extract(reference) for extract in extractors], []

    def report(name: str, samples: Images) -> None:
        features = [extract(samples) for extract in extractors]
        kids = ["{:.3g} ± {:.2g}".format(*kid) for kid in map(kernel_distance, features, targets)]
        shares = [f"{share:.2f}" for share in precision_and_recall(features[0], targets[0])]
        print("|", " | ".join([name, *kids, *shares]), "|", flush=True)
        rows.append(np.concatenate(samples[:16], axis=1))
        Image.fromarray(np.concatenate(rows)).save(arguments.picture)

    def screening_kid(scheduler: Any, steps: int) -> float:
        samples = stock_images(pipe.unet, scheduler, steps, SCREENING, seed=1)
        return kernel_distance(extractors[0](samples), targets[0])[0]

    print("| Sampler | KID | KID in the second network | Precision | Recall |")
    report("Real images", fitting[:count])
    data = {"teacher": None, "data": fitting.transpose(0, 3, 1, 2) / np.float32(127.5) - 1}
    for budget, target in itertools.product(arguments.budgets, arguments.targets):
        started = time.perf_counter()
        options = {"key": jax.random.key(0), "budget": budget, "workdir": arguments.workdir}
        sampler = mmjax.improve(flow, data[target], **options)
        print(f"Fitted in {time.perf_counter() - started:.0f} s. {sampler.findings}")
        report(
            f"improve to the {target}, budget {budget}",
            exported_images(pipe, sampler, budget, count),
        )
    stock = dict(stock_schedulers(pipe.scheduler.config))
    names = arguments.stock or list(stock)
    for steps in arguments.stock_steps:
        best = names[0]
        if len(names) > 1:
            best = min(names, key=lambda name: screening_kid(stock[name], steps))
        report(f"{best}, {steps} steps", stock_images(pipe.unet, stock[best], steps, count, seed=0))


if __name__ == "__main__":
    main()
