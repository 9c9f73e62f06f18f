"""The table of the correctors that a config can name."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from mmjax.correctors.flow import NFE_PER_STEP
from mmjax.data.classes import ClassList
from mmjax.experiment.candidates import is_conditional
from mmjax.experiment.context import Context, Trained
from mmjax.experiment.network_correctors import fit_network, load_network, network_needs
from mmjax.experiment.sliced_corrector import fit_sliced, load_sliced, sliced_needs
from mmjax.fields import Field


class Corrector(NamedTuple):
    """The marginals that it still needs, how to fit and load it, and the paper's count of calls.

    The first three are told how many classes it is conditioned on.
    """

    needs: Callable[[Context, str, str, int], tuple[str, ...]]
    fit: Callable[[Context, Trained, str, int], Trained]
    load: Callable[[ConfigDict, str, int, tuple[int, ...], Path], Field]
    nfe: Callable[[ConfigDict], int]


_NETWORK = network_needs, fit_network, load_network
CORRECTORS = {
    "score": Corrector(*_NETWORK, lambda section: 1),
    "classifier": Corrector(*_NETWORK, lambda section: 2),
    "guidance": Corrector(*_NETWORK, lambda section: 2),
    "flow_corrector": Corrector(*_NETWORK, lambda s: NFE_PER_STEP * s.steps),
    "sliced": Corrector(sliced_needs, fit_sliced, load_sliced, lambda section: 0),
}


def class_count(config: ConfigDict, name: str, classes: ClassList | None) -> int:
    """Returns how many classes the flow, or the corrector of this `name`, is conditioned on."""
    return len(classes.labels) if classes and is_conditional(config, name) else 0
