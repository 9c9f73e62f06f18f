"""A moments corrector, as export knows one."""

import equinox as eqx

from mmjax import moments


class Moments(eqx.Module):
    params: dict
    method: str = eqx.field(default="moments", static=True)

    @classmethod
    def fit(cls, samples, target):
        return cls(moments.fit(samples, target))

    def __call__(self, t, x, *cond):
        return moments.displacement(self.params, x)
