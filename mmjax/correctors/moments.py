"""The corrector that matches means and variances. A diffusers scheduler can hold it."""

from typing import ClassVar

import jax
from jax.tree_util import Partial

from mmjax import moments
from mmjax.correctors.interface import CorrectorMethod, FitContext
from mmjax.fields import Field, Params
from mmjax.flows.flow import Flow


class MomentsCorrector(CorrectorMethod):
    """Matches the mean, and the variance by channel and spatial frequency. It ignores `cond`."""

    is_transport: ClassVar[bool] = True
    single_time: ClassVar[bool] = True

    def fit(self, context: FitContext) -> Params:
        return moments.fit(context.forward(0)[0], context.backward(0)[0])

    def build(self, params: Params, flow: Flow) -> Field:
        return Partial(moments.corrector, jax.device_put(params))

    def cost(self, context: FitContext) -> float:
        few = context.data[0][:2]
        return context.cost_of(self.build(moments.fit(few, few), context.flow))
