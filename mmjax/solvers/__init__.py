"""ODE solvers, and the table of their names."""

from collections.abc import Sequence

import diffrax
import jax
import jax.numpy as jnp

from mmjax.errors import UserError, look_up
from mmjax.solvers.adams_bashforth import AdamsBashforth
from mmjax.solvers.dpm_solver import DPMSolver
from mmjax.solvers.interface import Solver
from mmjax.solvers.ipndm import IPNDM
from mmjax.solvers.runge_kutta import RK4, RK4_38, AdaptiveRungeKutta, RungeKutta
from mmjax.solvers.unipc import UniPC

SOLVERS: dict[str, Solver] = {
    "euler": RungeKutta(diffrax.Euler(), nfe_per_step=1),
    "ab2": AdamsBashforth(),
    "dpmpp_2m": DPMSolver(),
    "unipc": UniPC(),
    "ipndm": IPNDM(),
    "midpoint": RungeKutta(diffrax.Midpoint(scan_kind="bounded"), nfe_per_step=2),
    "heun": RungeKutta(diffrax.Heun(scan_kind="bounded"), nfe_per_step=2),
    "rk4": RK4,
    "rk4_38": RK4_38,
    "dopri5": AdaptiveRungeKutta(diffrax.Dopri5(), tolerance=1e-5),
}
"""The solvers by name. Add a `Solver` to use it in `improve`, in configs and in saved samplers.

Example:
    >>> mmjax.SOLVERS["midpoint"].nfe_per_step
    2
"""

# In a list of names, this one stands for every solver that is not adaptive.
FIXED_STEP = "fixed_step"


def get_solver(solver: str | Solver) -> Solver:
    found = look_up(SOLVERS, solver, "solver") if isinstance(solver, str) else solver
    complete = all(hasattr(found, name) for name in ("nfe_per_step", "init", "step"))
    if isinstance(found, type) or not complete:
        raise UserError(
            f"A solver is a name, or an object with nfe_per_step, init and step, not {found!r}."
        )
    return found


def solver_names(names: Sequence[str]) -> list[str]:
    """Returns `names` without repeats, and with FIXED_STEP replaced by the solvers it means."""
    fixed = [name for name in SOLVERS if get_solver(name).nfe_per_step]
    expanded = (n for name in names for n in (fixed if name == FIXED_STEP else [name]))
    return list(dict.fromkeys(expanded))


def has_history(solver: str | Solver) -> bool:
    """Whether a step depends on earlier steps, as in a multistep method."""
    x = jax.ShapeDtypeStruct((1, 1), jnp.float32)
    return bool(jax.tree.leaves(jax.eval_shape(lambda x: get_solver(solver).init(x), x)))
