"""The cost of one sample. It is counted, never timed, so that it is the same on every machine."""

import math
import re
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.tree_util import Partial
from jaxtyping import PyTree

from mmjax.fields import Batch, Field, Time
from mmjax.flows.flow import Flow

# In NFE. A correction up to this is free, as a solver's own sums are. Otherwise it would take a
# whole step from a budget that is a whole number.
NEGLIGIBLE_COST = 1e-3
_DECLARED = "flops_per_sample_"


def declare_flops(field: Field, flops: float) -> Field:
    """Returns `field` so that `count_flops` charges `flops` a sample for each call of it."""
    return Partial(partial(_call_named, f"{_DECLARED}{round(flops)}"), field)


def _call_named(name: str, field: Field, t: Time, x: Batch, *cond: PyTree) -> Batch:
    def call(t: Time, x: Batch, *cond: PyTree) -> Batch:
        return field(t, x, *cond)

    # The name is all that a traced program keeps of a function.
    call.__name__ = name
    return jax.jit(call)(t, x, *cond)


def cost_of(field: Field, flow: Flow, shape: tuple[int, ...], cond: PyTree | None) -> float:
    """Returns the FLOPs of one call of `field`, over those of one evaluation of the flow."""
    cond = flow.conditions if cond is None else cond
    return count_flops(field, shape, cond) / flops_per_nfe(flow, shape, cond)


def charged(cost: float) -> float:
    """Returns what a correction of this `cost` takes from the budget."""
    return cost if cost > NEGLIGIBLE_COST else 0.0


def flops_per_nfe(flow: Flow, shape: tuple[int, ...], cond: PyTree | None) -> float:
    cond = flow.conditions if cond is None else cond
    return flow.flops or max(count_flops(flow.velocity, shape, cond), 1) / flow.nfe


def count_calls(field: Field, run: Callable[[Field], Batch]) -> int:
    """Returns how often `run`, compiled or not, evaluates the field that it is given."""
    calls: list[Time] = []

    def counted(field: Field, t: Time, x: Batch, *cond: PyTree) -> Batch:
        jax.debug.callback(calls.append, t)
        return field(t, x, *cond)

    run(Partial(counted, field)).block_until_ready()
    jax.effects_barrier()
    return len(calls)


def count_flops(field: Field, shape: tuple[int, ...], cond: PyTree | None = None) -> int:
    """Returns the FLOPs that one more sample of `shape` adds to a call of `field`."""

    def count(batch: int) -> int:
        x = jax.ShapeDtypeStruct((batch, *shape), jnp.float32)
        rows = jax.tree.map(lambda c: jax.ShapeDtypeStruct((batch, *c.shape[1:]), c.dtype), cond)
        given = () if cond is None else (rows,)
        return _count(jax.make_jaxpr(field)(jnp.zeros(()), x, *given).jaxpr)

    return count(3) - count(2)


_LAYOUT = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "convert_element_type", "copy"}


def _count(jaxpr: Jaxpr) -> int:
    return sum(map(_count_equation, jaxpr.eqns))


def _count_equation(equation: JaxprEqn) -> int:
    name, params = equation.primitive.name, equation.params
    if declared := re.fullmatch(_DECLARED + r"(\d+)", str(params.get("name"))):
        return int(declared[1]) * equation.outvars[0].aval.shape[0]  # type: ignore[attr-defined]
    if inner := [_count(jaxpr) for jaxpr in jaxprs_in_params(params)]:
        if params.get("branches_platforms"):
            # The default form, so that a CPU's short cuts don't change the count.
            return inner[-1]
        return max(inner) if name == "cond" else params.get("length", 1) * sum(inner)
    inputs = [getattr(var.aval, "shape", ()) for var in equation.invars]
    outputs = [getattr(var.aval, "shape", ()) for var in equation.outvars]
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        return 2 * math.prod(outputs[0]) * math.prod(inputs[0][axis] for axis in contracted)
    if name == "conv_general_dilated":
        kernel = inputs[1]
        taps = math.prod(kernel) // kernel[params["dimension_numbers"].rhs_spec[0]]
        # The gradient of a strided convolution reads an input that is mostly inserted zeros.
        return 2 * math.prod(outputs[0]) * taps // math.prod(params["lhs_dilation"])
    if name.startswith("reduce"):
        return math.prod(inputs[0])
    return 0 if name in _LAYOUT else sum(map(math.prod, outputs))
