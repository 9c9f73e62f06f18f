"""The paper's studies. Each is a few changes to a run's config, which share that run's stages."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from mmjax.experiment.config.loading import complete, flatten
from mmjax.sampling.presets import PRESETS

# The changed settings of each point, by its label.
type Points = dict[str, dict[str, Any]]

# The paper's Tables 3, 5 and 7. Its sigmas are multiples of the one that it uses elsewhere.
_SIGMA_FACTORS = (0.2, 0.6, 1, 2)
_CORRECTOR_STEPS = (1, 3, 10)
_RK4_STEPS = (10, 11, 12, 13, 14, 15, 20, 40, 50, 100)


class Study(NamedTuple):
    """`axis` is what its plot has along the bottom: "nfe", or the last corrected "step"."""

    title: str
    points: Callable[[ConfigDict], Points]
    axis: str = "nfe"


def _searching(config: ConfigDict, search: str) -> dict[str, Any]:
    most = config.schedule.max_corrections or 3
    return {"schedule.search": search, "schedule.max_corrections": most, "schedule.presets": ()}


def _search(search: str) -> Callable[[ConfigDict], Points]:
    return lambda config: {search: _searching(config, search)}


def _only(config: ConfigDict, corrector: str) -> dict[str, Any]:
    presets = (name for name in config.schedule.presets if PRESETS[name].corrector == corrector)
    return {"correctors": (corrector,), "schedule.presets": tuple(presets)}


def _sigma(config: ConfigDict) -> Points:
    sigmas = (float(f"{factor * config.score.sigma:.12g}") for factor in _SIGMA_FACTORS)
    only = _only(config, "score") | {"schedule.scale_presets": True}
    return {f"sigma {sigma:g}": only | {"score.sigma": sigma} for sigma in sigmas}


def _classifier_loss(config: ConfigDict) -> Points:
    terms = {"whole loss": (), "no PGD": ("adversarial",), "no alignment": ("alignment",)}
    only = _only(config, "classifier")
    return {label: only | {"classifier.without": left} for label, left in terms.items()}


def _parallel(config: ConfigDict) -> Points:
    used = {PRESETS[name][:2] for name in config.schedule.presets}
    presets = (name for name, each in PRESETS.items() if each.parallel and each[:2] in used)
    return {"parallel": {"schedule.parallel": True, "schedule.presets": tuple(presets)}}


def _flow_corrector(config: ConfigDict) -> Points:
    whole = _searching(config, "whole") | {"correctors": ("flow_corrector",)}
    return {
        f"{name} time, steps={steps}": whole
        | {"flow_corrector.at_steps": (step,), "flow_corrector.steps": steps}
        for name, step in [("first", 0), ("last", -1)]
        for steps in _CORRECTOR_STEPS
    }


def _rk4(config: ConfigDict) -> Points:
    changes = {
        "correctors": (),
        "schedule.presets": (),
        "sampler.solver": "rk4",
        "sampler.steps": _RK4_STEPS[0],
        "evaluation.solvers": ("rk4",),
        "evaluation.every_step_count": False,
        "evaluation.plain_budgets": tuple(4 * steps for steps in _RK4_STEPS),
    }
    return {"plain": changes}


def _reference(config: ConfigDict) -> Points:
    return {f"{split} split": {"evaluation.reference": split} for split in ("train", "test")}


STUDIES = {
    "alone": Study("Each time alone", _search("alone"), "step"),
    "cumulative": Study("All times up to each", _search("cumulative"), "step"),
    "repeated": Study("Several corrections at one time", _search("repeated")),
    "grid": Study("The paper's grid search", _search("grid")),
    "sigma": Study("The score corrector's sigma", _sigma),
    "classifier_loss": Study("The classifier's loss", _classifier_loss),
    "parallel": Study("Parallel sampling", _parallel),
    "interpolated": Study(
        "Interpolated backward marginals",
        lambda config: {"interpolated": {"marginals.interpolate": True}},
    ),
    "flow_corrector": Study("A flow as the corrector", _flow_corrector),
    "rk4": Study("Plain RK4 by step count", _rk4),
    "reference": Study("Against training and test data", _reference),
}


def study_configs(config: ConfigDict) -> Iterator[tuple[str, str, ConfigDict]]:
    """Yields the study, label and config of every point that `config` asks for."""
    settings = dict(flatten(config.to_dict())) | {"studies": (), "improve.budget": 0}
    for name in dict.fromkeys(config.studies):
        for label, changes in STUDIES[name].points(config).items():
            yield name, label, complete(settings | changes)
