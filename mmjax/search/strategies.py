"""The ways to arrive at schedules, by name: the greedy search, and those of the paper's studies.

Each yields plans, with what their rows' names end in. Only the greedy one leaves out plans that
don't help.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from mmjax.search.trials import Entry, Plan, Trials
from mmjax.search.tuning import add_correction, tune

Found: TypeAlias = Iterator[tuple[str, Plan]]


class Search(NamedTuple):
    """What to try for one corrector. `most` is the most corrections in a plan."""

    trials: Trials
    corrector: str
    steps: Sequence[int]
    betas: Sequence[float] = ()
    most: int = 1
    negative_alphas: bool = False
    grid_stride: int = 1

    def add(self, plan: Plan, steps: Sequence[int]) -> Plan:
        return add_correction(
            self.trials, plan, self.corrector, steps, self.betas, self.negative_alphas
        )


def _greedy(search: Search) -> Found:
    trials, corrector, steps, betas, most, negative_alphas, _ = search
    for plan in tune(trials, corrector, steps, betas, most, negative_alphas):
        yield str(len(plan)), plan


def _alone(search: Search) -> Found:
    for step in search.steps:
        yield f"at{step}", search.add((), [step])


def _cumulative(search: Search) -> Found:
    plan: Plan = ()
    for step in search.steps:
        yield f"to{step}", (plan := search.add(plan, [step]))


def _repeated(search: Search) -> Found:
    plan: Plan = ()
    for _ in range(search.most):
        plan = search.add(plan, [plan[0].step] if plan else search.steps)
        yield f"{len(plan)}at{plan[0].step}", plan


def _grid(search: Search) -> Found:
    """The paper's grid (its A.10.4), at each time in turn, with the earlier ones fixed."""
    trials, plan = search.trials, Plan()
    for step in search.steps:
        last = step == trials.sampler.steps
        fine, coarse = (np.arange(0, n + 1, search.grid_stride) for n in (10, 40))
        alphas = fine / 100 if last and search.corrector == "classifier" else coarse / 20
        points = itertools.product(alphas[1:].tolist(), [0.0] if last else (fine / 100).tolist())
        longer = [(*plan, Entry(search.corrector, step, *point)) for point in points]
        plan = min([plan, *longer], key=lambda candidate: trials.score(candidate, step))
    if plan:
        yield "grid", plan


def whole(corrector: str, steps: Sequence[int]) -> Found:
    """The whole displacement at each time, which needs no trials."""
    for step in steps:
        yield f"whole{step}", (Entry(corrector, step, 1.0),)


SEARCHES: dict[str, Callable[[Search], Found]] = {
    "greedy": _greedy,
    "alone": _alone,
    "cumulative": _cumulative,
    "repeated": _repeated,
    "grid": _grid,
}
