"""A transport as named arrays. Its sliced flow is stored beside them, as `legs.py` does it."""

from typing import Any

import numpy as np

from mmjax.correctors.affine import Affine
from mmjax.correctors.transport import Transport
from mmjax.metrics.scaling import Scaling
from mmjax.sliced.conditions import Conditions
from mmjax.sliced.means import Centre
from mmjax.sliced.modes import Modes
from mmjax.sliced.stage import FittedStage
from mmjax.sliced.transport import Maps
from mmjax.storage.tensors import Tensors

# The type of each part that is not one array, by its stored name.
_PARTS: dict[str, Any] = {
    "transport": Transport,
    "conditions": Conditions,
    "centre": Centre,
    "bias": Centre,
    "scaling": Scaling,
    "within": Scaling,
    "modes": Modes,
    "first_marginals": Maps,
    "last_marginals": Maps,
    "affine": Affine,
}


def transport_arrays(transport: Transport) -> Tensors:
    def named(part: Any) -> Any:
        if not isinstance(part, tuple):
            return part
        return {n: named(each) for n, each in part._asdict().items() if each is not None}  # type: ignore[attr-defined]

    return {"transport": named(transport._replace(legs=None))}  # type: ignore[arg-type]


def transport_from(legs: list[FittedStage], arrays: Tensors) -> Transport | None:
    def typed(name: str, part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        return _PARTS[name](**{n: typed(n, each) for n, each in part.items()})

    if "affine" in arrays:
        # Format 1 has only the classes, the sliced flow and the affine map.
        labels = arrays["labels"]
        codes = np.eye(max(len(labels), 1), len(labels), dtype=np.float32)
        return Transport(Conditions(labels, codes), legs=legs, affine=Affine(**arrays["affine"]))
    if "transport" not in arrays:
        return None
    return typed("transport", arrays["transport"])._replace(legs=legs)
