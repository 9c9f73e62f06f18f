"""The table of the correctors that a config can name."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from mmjax.experiment.context import Context, Trained
from mmjax.experiment.network_correctors import fit_network, load_network
from mmjax.experiment.sliced_corrector import fit_sliced, load_sliced
from mmjax.fields import Field


class Corrector(NamedTuple):
    """How to fit one for a flow, how to load it from its stage, and the paper's count of calls."""

    fit: Callable[[Context, Trained, str], Trained]
    load: Callable[[ConfigDict, str, tuple[int, ...], Path], Field]
    nfe: int


CORRECTORS = {
    "score": Corrector(fit_network, load_network, nfe=1),
    "classifier": Corrector(fit_network, load_network, nfe=2),
    "sliced": Corrector(fit_sliced, load_sliced, nfe=0),
}
