"""The table of the correctors that a config can name."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from mmjax.correctors.flow import CALLS_PER_STEP
from mmjax.data.classes import ClassList
from mmjax.experiment.candidates import is_conditional
from mmjax.experiment.context import Context, Trained
from mmjax.experiment.network_correctors import fit_network, load_network
from mmjax.experiment.sliced_corrector import fit_sliced, load_sliced
from mmjax.fields import Field


class Corrector(NamedTuple):
    """How to fit one for a flow, how to load it from its stage, and the paper's count of calls.

    The first two are told how many classes it is conditioned on.
    """

    fit: Callable[[Context, Trained, str, int], Trained]
    load: Callable[[ConfigDict, str, int, tuple[int, ...], Path], Field]
    nfe: Callable[[ConfigDict], int]


CORRECTORS = {
    "score": Corrector(fit_network, load_network, lambda section: 1),
    "classifier": Corrector(fit_network, load_network, lambda section: 2),
    "guidance": Corrector(fit_network, load_network, lambda section: 2),
    "flow_corrector": Corrector(fit_network, load_network, lambda s: CALLS_PER_STEP * s.steps),
    "sliced": Corrector(fit_sliced, load_sliced, lambda section: 0),
}


def class_count(config: ConfigDict, name: str, classes: ClassList | None) -> int:
    """Returns how many classes the flow, or the corrector of this `name`, is conditioned on."""
    return len(classes.labels) if classes and is_conditional(config, name) else 0
