"""A flow as the corrector: an OT-CFM from forward to backward samples at one time.

It has a time of its own, from 0 to 1. Its displacement is the whole move, so alpha = 1 ends it.
"""

from mmjax.fields import Batch, Field, Time
from mmjax.solvers.integrate import time_grid, trajectory

# The paper's 2, 6 and 20 evaluations are 1, 3 and 10 steps of it.
_SOLVER, NFE_PER_STEP = "midpoint", 2


def flow_displacement(velocity: Field, t: Time, x: Batch, *, steps: int) -> Batch:
    return trajectory(velocity, x, time_grid(steps), _SOLVER)[-1] - x
