"""Reading what format 1 stored in another layout than today's. The files are never changed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmjax.fields import Params
from mmjax.sampling.spec import CorrectionSpec
from mmjax.storage.tensors import read_params, read_tensors

# Its samplers name their denoisers, and don't store the noise levels.
_DENOISER_SIGMAS = {"denoiser 0.1": 0.1, "denoiser 0.3": 0.3, "denoiser 0.7": 0.7}
_SCORES = ("fd", "precision", "recall", "detail")


def read_sampler(path: Path) -> Params:
    """Returns the content of a saved sampler's file, with today's named fields."""
    arrays, record = read_tensors(path)
    conditions, old = arrays.get("conditions", {}), arrays | record
    corrections = [CorrectionSpec(*each)._asdict() for each in old["plan"]]
    sampler = {"solver": old["solver"], "times": old["grid"], "steps": len(old["grid"]) - 1}
    return {
        "sampler": sampler | {"corrections": corrections},
        "shape": old["shape"],
        "budget": None,
        "plain_times": {},
        "findings": _findings(old["findings"], bool(corrections)),
        "correctors": {
            each["corrector"]: _corrector(each["corrector"], old) for each in corrections
        },
        "source": {"points": old.get("points"), "conditions": conditions},
        "conditions_structure": old["conditions"],
        "fingerprint": {
            "outputs": old["probe"],
            "conditions": {name: rows[[0, -1]] for name, rows in conditions.items()},
        },
    }


def sliced_params(folder: Path, steps: Sequence[int], times: np.ndarray) -> Params:
    """Returns the parameters of a run's sliced corrector, which had one file for each time."""
    transports = {}
    for index, step in enumerate(steps):
        stages = read_params(folder / f"step-{step}.safetensors")
        transports[str(index)] = _transport(stages, np.arange(stages["legs"][0]["classes"]))
    return {"times": times, "transports": transports}


def _corrector(name: str, old: Params) -> Params:
    if name in _DENOISER_SIGMAS:
        return {"method": "denoiser", "settings": {"sigma": _DENOISER_SIGMAS[name]}, "params": {}}
    transport = _transport(old, old["labels"]) | {"affine": old["affine"]}
    params = {"times": np.ones(1, np.float32), "transports": {"0": transport}}
    return {"method": "sliced", "settings": {}, "params": params}


def _transport(old: Params, labels: np.ndarray) -> Params:
    codes = np.eye(max(len(labels), 1), len(labels), dtype=np.float32)
    stages = {"shape": old["shape"], "legs": old["legs"], "maps": old.get("maps", {})}
    return {"conditions": {"labels": labels, "class_codes": codes}, "stages": stages}


def _findings(old: list[Any], helped: bool) -> dict[str, Any]:
    solver, grid, samples, real, plain, corrected, error, reason = old
    scores = {"real": real, "plain": plain, "corrected": corrected}
    named = {key: each and dict(zip(_SCORES, each, strict=False)) for key, each in scores.items()}
    reason = "no correction passed the check" if corrected else reason
    return named | {
        "solver": solver,
        "grid": grid,
        "samples": samples,
        "gain": plain[0] - corrected[0] if corrected else 0.0,
        "error": error,
        "helped": helped,
        "reason": "" if helped else reason,
    }
