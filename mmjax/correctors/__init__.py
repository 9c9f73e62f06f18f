"""Corrector methods, one in each file, and the table of their names."""

from mmjax.correctors.classifier import ClassifierCorrector
from mmjax.correctors.denoiser import Denoiser
from mmjax.correctors.flow import FlowCorrector
from mmjax.correctors.guidance import ClassGuidance
from mmjax.correctors.interface import CorrectorMethod
from mmjax.correctors.moments import MomentsCorrector
from mmjax.correctors.score import ScoreCorrector
from mmjax.correctors.sliced import SlicedCorrector

CORRECTORS: dict[str, type[CorrectorMethod]] = {
    "score": ScoreCorrector,
    "classifier": ClassifierCorrector,
    "guidance": ClassGuidance,
    "flow_corrector": FlowCorrector,
    "sliced": SlicedCorrector,
    "moments": MomentsCorrector,
    "denoiser": Denoiser,
}
"""The corrector methods by name. Add a `CorrectorMethod` to use it wherever these are used.

Example:
    >>> mmjax.CORRECTORS["denoiser"](sigma=0.1)
    Denoiser(sigma=0.1)
"""
