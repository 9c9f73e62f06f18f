"""The work of one sample. It is counted, never timed, so that it is the same on every machine."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.tree_util import Partial
from jaxtyping import PyTree

from mmjax.fields import Batch, Field, Time


def count_calls(field: Field, run: Callable[[Field], Batch]) -> int:
    """Returns how often `run`, compiled or not, evaluates the field that it is given."""
    calls: list[Time] = []

    def counted(field: Field, t: Time, x: Batch, *cond: PyTree) -> Batch:
        jax.debug.callback(calls.append, t)
        return field(t, x, *cond)

    run(Partial(counted, field)).block_until_ready()
    jax.effects_barrier()
    return len(calls)


def operations(field: Field, shape: tuple[int, ...], cond: PyTree | None = None) -> int:
    """Returns the arithmetic that one more sample of `shape` adds to a call of `field`."""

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
