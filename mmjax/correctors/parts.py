"""The named tuples that correctors are made of, as the nested dicts that files hold."""

from typing import Any

from mmjax.correctors.affine import Affine
from mmjax.correctors.transport import Transport
from mmjax.metrics.scaling import Scaling
from mmjax.sliced.conditions import Conditions
from mmjax.sliced.means import Centre
from mmjax.sliced.modes import Modes
from mmjax.sliced.transport import Maps

# The type of each part, by its stored name.
_TYPES: dict[str, Any] = {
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


def to_params(part: Any) -> Any:
    if not hasattr(part, "_asdict"):
        return part
    return {name: to_params(each) for name, each in part._asdict().items() if each is not None}


def from_params(name: str, params: Any) -> Any:
    if not isinstance(params, dict):
        return params
    return _TYPES[name](**{key: from_params(key, each) for key, each in params.items()})
