"""What the paper's correctors share: a network that is trained on the marginals."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from mmjax.correctors.interface import ChannelsLastMethod, FitContext
from mmjax.correctors.transport import from_params, to_params
from mmjax.devices import on_own_devices
from mmjax.fields import NO_CLASS, Batch, Field, Params, Scalar, Time, field_arguments, precise
from mmjax.metrics.scaling import robust_spread
from mmjax.nets import build_network, suits_unet
from mmjax.sliced.conditions import Conditions

# The default networks, from which the largest within the allowed cost is taken.
_MLPS = [{"kind": "mlp", "width": w, "depth": 2 if w > 32 else 1} for w in (128, 64, 48, 32, 16)]
_UNET = {"kind": "unet", "depth": 1, "multipliers": (1, 2), "attention_levels": (), "dropout": 0.0}
_UNET |= {"groups": 4, "head_channels": 16, "time_scale": 30.0}
_UNETS = [_UNET | {"width": w, "fold": fold} for w, fold in [(32, 2), (16, 2), (16, 4)]]
_MOST_FOR_SCALING = 2_000


@dataclass(frozen=True, kw_only=True)
class NetworkCorrector(ChannelsLastMethod):
    """The settings have the meanings of a config's network section.

    Attributes:
        net: The architecture. With no "kind", it is chosen from the data and the allowed cost.
        standardise: The network sees each time's marginal centred, and divided by its spread.
    """

    net: Mapping[str, Any] = field(default_factory=dict)
    train_steps: int = 2_000
    batch_size: int = 128
    microbatch: int = 0
    learning_rate: float = 3e-3
    warmup_steps: int = 100
    linear_decay: bool = True
    clip_norm: float = 1.0
    ema_decay: float = 0.995
    checkpoint_every: int = 2_000
    standardise: bool = True

    def network(self, trunk: Mapping[str, Any], classes: int) -> nn.Module:
        return build_network(trunk, classes)

    def loss(self, scale: ArrayLike, network: Field, *arguments: Any) -> dict[str, Scalar]:
        """Takes a key, times, each side's states and their conditions. States are over `scale`."""
        raise NotImplementedError

    def displacement(self, scale: ArrayLike, network: Field, *arguments: Any) -> Batch:
        """Takes a time, states and any conditions. States and the result are over `scale`."""
        raise NotImplementedError

    def prepare(self, rng: np.random.Generator, batch: tuple[Any, ...]) -> tuple[Any, ...]:
        """Does any work on a training batch that must be done on the host."""
        return batch

    def fit_channels_last(self, context: FitContext) -> Params:
        params = self._untrained(context)
        if self.standardise:
            marginals = (context.backward(n)[0] for n in range(len(context.times)))
            params["scaling"] = _fit_scaling(context.times, marginals)
        network, conditions, count = self.module(params), context.conditions, len(self.sides)

        def loss(network: Field, key: PRNGKeyArray, t: Time, *batch: PyTree) -> dict[str, Scalar]:
            centre, scale = _scaling_at(params.get("scaling"), t[0])
            states = ((x - centre) / scale for x in batch[:count])
            codes = (code for cond in batch[count:] for code in _encode(conditions, cond, len(t)))
            return self.loss(scale, network, key, t, *states, *codes)

        weights = context.train(network, precise(loss), asdict(self), self.sides, self.prepare)
        return params | {"weights": jax.device_get(weights)}

    def build_channels_last(self, params: Params) -> Field:
        conditions = from_params("conditions", params["conditions"])
        arrays = on_own_devices((params["weights"], params.get("scaling"), conditions))
        return Partial(precise(partial(self._displace, self.module(params))), *arrays)

    def cost(self, context: FitContext) -> float:
        context = context.with_channels_last()
        return self._cost(self._untrained(context), context)

    def module(self, params: Params) -> nn.Module:
        return self.network(params["net"], params["classes"])

    def _displace(
        self,
        network: nn.Module,
        weights: PyTree,
        scaling: Params | None,
        conditions: Conditions,
        t: Time,
        x: Batch,
        cond: PyTree = None,
    ) -> Batch:
        apply, codes = Partial(network.apply, weights), _encode(conditions, cond, len(x))
        if scaling is None:
            return self.displacement(1.0, apply, t, x, *codes)
        centre, scale = _scaling_at(scaling, t)
        return self.displacement(scale, apply, t, (x - centre) / scale, *codes) * scale

    def _untrained(self, context: FitContext) -> Params:
        """Returns the parameters other than the weights and the scaling."""
        conditions = context.conditions
        classes = len(conditions.labels)
        if conditions.axes is not None:
            classes = conditions.class_codes.shape[1] + conditions.axes.shape[1]
        defaults = _UNETS if suits_unet(context.shape) else _MLPS
        for default in [{}] if "kind" in self.net else defaults:
            params = {"net": default | dict(self.net), "classes": classes}
            params["conditions"] = to_params(conditions)
            if context.max_cost == math.inf or self._cost(params, context) <= context.max_cost:
                break
        return params

    def _cost(self, params: Params, context: FitContext) -> float:
        init, key = self.module(params).init, jax.random.key(0)
        shapes = jax.eval_shape(init, key, *field_arguments(context.shape))
        params = params | {"weights": jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), shapes)}
        if self.standardise:
            params["scaling"] = _fit_scaling(np.ones(1), [context.data[0]])
        return context.cost_of(self.build(params, context.flow))


def length(given: float | None, default: float, scale: ArrayLike) -> Any:
    """Returns a length in units of `scale`. A `given` one is in the flow's own units."""
    return default if given is None else given / scale


def _fit_scaling(times: np.ndarray, marginals: Any) -> Params:
    """One scale serves all coordinates, because the paper's noise is isotropic."""
    centres, scales = [], []
    for x in (x[:_MOST_FOR_SCALING] for x in marginals):
        centres.append(np.median(x, axis=0))
        # The robust spread ignores outliers, but overstates that of a few distant modes.
        spreads = np.minimum(robust_spread(x), x.std(axis=0))
        scales.append(np.sqrt(np.mean(spreads**2)) or 1.0)
    named = {"times": times, "centres": centres, "scales": scales}
    return {name: np.asarray(values, np.float32) for name, values in named.items()}


def _scaling_at(scaling: Params | None, t: Time) -> tuple[ArrayLike, ArrayLike]:
    if scaling is None:
        return 0.0, 1.0
    nearest = jnp.abs(scaling["times"] - t).argmin()
    return jnp.asarray(scaling["centres"])[nearest], jnp.asarray(scaling["scales"])[nearest]


def _encode(conditions: Conditions, cond: PyTree, count: int) -> tuple[ArrayLike, ...]:
    """Returns the network's third argument, if it takes one: a class, or a row of numbers."""
    if cond is None or (conditions.axes is None and not len(conditions.labels)):
        return ()
    given = conditions.encode(cond, count)
    if conditions.axes is None:
        return (jnp.where(given.known, given.classes, NO_CLASS),)
    return (conditions.code(given),)
