"""Every setting, with the default that suits small data on a CPU. See docs/configuration.md."""

from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from mmjax.errors import UserError

NETWORKS = ("flow", "score", "classifier", "guidance", "flow_corrector")


def default_config() -> ConfigDict:
    """Makes the config that an experiment starts from.

    Returns:
        A `ConfigDict` of every setting with its default. It refuses unknown keys.

    Example:
        >>> config = mmjax.default_config()
        >>> config.data.source = "digits"
    """
    settings = {
        "method": "marginal_matching",
        "seed": 0,
        "batch_size": 512,
        "data": {
            "source": "",
            "image_size": 0,
            "crop": 0,
            "max_side": 0,
            "images": "",
            "pixel_range": (),
            "channels": "",
            "sheet": "",
            "id_columns": (),
            "label_column": "",
            "category_columns": (),
            "header": "",
            "decimal": "",
            "flip": False,
            "standardise": True,
            "log1p": False,
            "transform_columns": False,
            "unbounded_columns": (),
            "condition_columns": (),
            "validation_fraction": 0.15,
        },
        "flow": _network(depth=4)
        | {
            "pretrained": "",
            "coupling": "exact",
            "sinkhorn_epsilon": 0.01,
            "path": "linear",
            "path_sigma": 0.0,
            "source": "",
            "conditional": False,
            "label_dropout": 0.1,
            "mixed_precision": False,
            "validate_every": 0,
        },
        "pretrained": {"ema": True, "heads": 0, "head_channels": 0},
        "pipeline": {
            "pytorch": False,
            "prompt": "",
            "negative_prompt": "",
            "guidance_scale": 0.0,
            "height": 0,
            "width": 0,
        },
        "sampler": {
            "solver": "midpoint",
            "steps": 4,
            "guidance_scale": 1.0,
            "mixed_precision": False,
        },
        "marginals": {"backward_count": 0, "forward_count": 0, "interpolate": False},
        "correctors": ("score", "classifier"),
        "score": _network(depth=2) | {"at_steps": (), "sigma": 0.05},
        "classifier": _robust_classifier(),
        "guidance": _robust_classifier() | {"input_noise": 0.6},
        "flow_corrector": _network(depth=2) | {"at_steps": (-1,), "steps": 3},
        "sliced": {"at_steps": (-1,), "directions": 2_000, "windows": (7, 4, 2, 1), "knots": 16},
        "swf": {
            "task": "unconditional",
            "mask": "bottom",
            "examples": 0,
            "particles": 40_000,
            "directions": 0,
            "knots": 16,
            "ablation": False,
            "max_record_gb": 4.0,
        },
        "schedule": {
            "presets": (),
            "scale_presets": False,
            "search": "greedy",
            "grid_stride": 1,
            "parallel": False,
            "max_corrections": 3,
            "betas": (0.03, 0.1),
            "negative_alphas": False,
            "count": 5_000,
            "metric": "fd",
            "features": "",
        },
        "evaluation": {
            "count": 10_000,
            "features": "pixels",
            "feature_weights": "",
            "reference": "test",
            "reference_count": 0,
            "solvers": ("fixed_step",),
            "every_step_count": True,
            "plain_budgets": (),
        },
        "improve": {
            "budget": 0.0,
            "count": 20_000,
            "solvers": ("fixed_step",),
            "correctors": (),
            "fit_solver": False,
        },
        "diagnosis": {"count": 500},
        "studies": (),
    }
    return ConfigDict(settings).lock()


def _robust_classifier() -> dict[str, Any]:
    return _network(depth=2) | {
        "at_steps": (),
        "sigma": 0.01,
        "pgd_radius": 0.01,
        "pgd_steps": 2,
        "input_noise": 0.0,
        "clip_final": False,
        "without": (),
    }


def _network(depth: int) -> dict[str, Any]:
    return {
        "net": {
            "kind": "mlp",
            "width": 128,
            "depth": depth,
            "dropout": 0.0,
            # The rest is for the UNet alone.
            "multipliers": (1, 2),
            "attention_levels": (),
            "head_channels": 32,
            "groups": 4,
            "fold": 2,
            "time_scale": 30.0,
            "remat": False,
        },
        "train_steps": 2_000,
        "batch_size": 128,
        "microbatch": 0,
        "learning_rate": 3e-3,
        "warmup_steps": 100,
        "linear_decay": True,
        "clip_norm": 1.0,
        "ema_decay": 0.995,
        "checkpoint_every": 2_000,
    }


def shrink(config: ConfigDict) -> None:
    """Makes any config into its `:smoke` variant: the same stages, in about a minute on a CPU."""
    for name in NETWORKS:
        section = config[name]
        section.update(train_steps=40, batch_size=16, learning_rate=2e-3, warmup_steps=5)
        section.net.update(width=16, depth=1, multipliers=(1,), head_channels=16, groups=4, fold=4)
        section.net.attention_levels = ()
    for section in (config.classifier, config.guidance):
        section.pgd_steps = min(section.pgd_steps, 1)
    config.improve.update(count=128, solvers=("midpoint",))
    config.diagnosis.count = min(config.diagnosis.count, 32)
    config.studies, config.schedule.grid_stride = config.studies[:1], 10
    config.sliced.directions = min(config.sliced.directions, 500)
    config.swf.update(examples=500, particles=500, directions=5_000)
    config.marginals.update(backward_count=128, forward_count=128)
    config.schedule.update(count=128, max_corrections=min(config.schedule.max_corrections, 1))
    config.evaluation.update(count=64, reference_count=1_000, every_step_count=False)
    config.evaluation.update(solvers=("euler", "midpoint"), plain_budgets=())
    # Nothing is downloaded: a flow that isn't local gives way to a trained one.
    config.evaluation.update(features="pixels", feature_weights="")
    config.schedule.features = ""
    flow = config.flow.pretrained
    config.flow.pretrained = flow if ":" in flow or Path(flow).expanduser().exists() else ""


def swf_config(
    source: str, variants: tuple[str, ...], tasks: tuple[str, ...], **full: int
) -> ConfigDict:
    """Makes the config of a sliced-Wasserstein flow.

    Args:
        source: The data source.
        variants: One of `tasks`, and "full" for the paper's sizes in place of a CPU's.
        tasks: The tasks that this data allows, of "classes" and "inpainting".
        **full: The `swf` settings of the variant "full".

    Returns:
        A `ConfigDict` of every setting.

    Example:
        >>> mmjax.swf_config("mnist", ("classes",), ("classes", "inpainting")).swf.task
        'classes'
    """
    chosen = [variant for variant in variants if variant != "full"]
    if len(chosen) > 1 or not set(chosen) <= set(tasks):
        raise UserError(f"Its variants are full, smoke and one of: {', '.join(tasks)}.")
    config = default_config()
    config.method, config.data.source, config.batch_size = "swf", source, 2_000
    config.swf.update(task=chosen[0] if chosen else "unconditional", ablation=not chosen)
    config.swf.update(examples=20_000, particles=20_000)
    config.evaluation.count = 5_000
    if "full" in variants:
        config.swf.update(full, examples=0)
        config.evaluation.update(count=50_000, features="inception", reference="train")
        # FID needs all the training images, and only inpainting needs any held out.
        config.data.validation_fraction *= config.swf.task == "inpainting"
    return config
