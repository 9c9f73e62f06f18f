"""`improve` on awkward problems: scales, tails, outliers, rare modes, repeats and conditions.

    python benchmarks/awkward.py --problems=52

Each sampler is scored by a C2ST of its own, on new samples against new examples.
"""

import argparse
import logging
from typing import NamedTuple

import jax
import numpy as np
from awkward_problems import ERRORS, SHAPES, TRAITS, Problem, make_problem
from tabulate import tabulate

import mmjax

BUDGET, SCORED = 8, 10_000
# Solvers at the budget's steps, on uniform grids: what a user would otherwise choose from.
USUAL = {"euler": 8, "ab2": 8, "midpoint": 4}


class Result(NamedTuple):
    """C2STs of improve's plain sampler, of the best of all the plain ones, and of its result."""

    plain: float
    best_plain: float
    improved: float
    corrected: bool


def measure(problem: Problem, examples: int, seed: int) -> Result:
    (data, cond), velocity, key = (
        problem.training_set(examples),
        problem.velocity,
        jax.random.key(seed),
    )
    found = mmjax.improve(velocity, data, key=key, budget=BUDGET, cond=cond, batch_size=2_000)
    grids = [(found.findings.solver, np.array(found.findings.grid))]
    grids += [(name, np.linspace(0, 1, steps + 1)) for name, steps in USUAL.items()]
    samplers = (mmjax.Sampler(velocity, problem.shape, grid, name) for name, grid in grids)
    plain = [problem.c2st(sampler, SCORED) for sampler in samplers]
    improved = problem.c2st(found, SCORED) if found.corrections else plain[0]
    return Result(plain[0], min(plain), improved, bool(found.corrections))


def summary(results: list[Result]) -> dict[str, float]:
    plain, best, improved, corrected = np.array(results).T
    return {
        "Problems": len(results),
        "Corrected": int(corrected.sum()),
        "Best plain": np.median(best),
        "improve": np.median(improved),
        "Excess removed": np.median((best - improved) / np.maximum(best - 0.5, 0.01)),
        "Worst against its plain": max(improved - plain),
        "Worst against best plain": max(improved - best),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=52)
    parser.add_argument("--first-seed", type=int, default=1_000)
    flags = parser.parse_args()
    logging.getLogger("mmjax").setLevel(logging.ERROR)
    results = []
    for seed in range(flags.first_seed, flags.first_seed + flags.problems):
        random = np.random.default_rng([seed, 1])
        error, shape = ERRORS[seed % len(ERRORS)], SHAPES[random.integers(len(SHAPES))]
        traits = tuple(random.choice(TRAITS, random.integers(1, 4), replace=False).tolist())
        examples = int(random.choice([1_000, 5_000, 20_000, 20_000]))
        problem = make_problem(seed, error, traits, shape, int(random.choice([5, 120])))
        results.append((error, result := measure(problem, examples, seed)))
        print(
            f"{seed} {error:8}{shape!s:13}{examples:6} C2ST {result.plain:.3f}, at best "
            f"{result.best_plain:.3f} -> {result.improved:.3f}  {', '.join(traits)}",
            flush=True,
        )
        # Thousands of compiled programs would exhaust the process's memory maps.
        jax.clear_caches()

    table = [
        {"Flow's error": ", ".join(errors)} | summary([r for e, r in results if e in errors])
        for errors in [*([error] for error in ERRORS), ERRORS[:2], ERRORS]
    ]
    print(tabulate(table, "keys", "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
