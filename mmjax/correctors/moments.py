"""The corrector that matches means and variances. A diffusers scheduler can hold it."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import PyTree

from mmjax import moments
from mmjax.correctors.interface import CorrectorMethod, FitContext
from mmjax.fields import Batch, Field, Params, Time, per_example
from mmjax.flows.flow import Flow
from mmjax.sliced.conditions import Conditions


class MomentsCorrector(CorrectorMethod):
    """Matches the mean, and the variance by channel and spatial frequency. It ignores `cond`."""

    is_transport: ClassVar[bool] = True
    single_time: ClassVar[bool] = True

    def fit(self, context: FitContext) -> Params:
        return moments.fit(context.forward(0)[0], context.backward(0)[0])

    def build(self, params: Params, flow: Flow) -> Field:
        corrector = _with_class_shifts if "class_shifts" in params else moments.corrector
        return Partial(corrector, jax.device_put(params))

    def cost(self, context: FitContext) -> float:
        few = context.data[0][:2]
        return context.cost_of(self.build(moments.fit(few, few), context.flow))


def _with_class_shifts(params: Params, t: Time, x: Batch, cond: PyTree) -> Batch:
    """A Gaussian start, which also moves each sample by its class's mean, if that is known."""
    given = Conditions(params["labels"], jnp.zeros((0, 0))).encode(cond, len(x))
    known = per_example(jnp.asarray(given.known), x)
    gain = jnp.where(known, params["gain"], params["gain_without_class"])
    shifts = known * params["class_shifts"][given.classes]
    return moments.displacement(params | {"gain": gain}, x) + shifts
