"""Which sampler `generate` uses: the best of a run's finalists that passes the check."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mmjax.evaluation.check import TEACHER, Check, Measured, solver_error
from mmjax.evaluation.evaluator import Evaluator
from mmjax.evaluation.examples import FEWEST, Examples
from mmjax.experiment.candidates import Candidate
from mmjax.experiment.context import Context, Trained
from mmjax.experiment.examples import encoded, tuning_features
from mmjax.search.findings import changes
from mmjax.storage.files import name_for, remembered
from mmjax.training.batching import DivergenceError, even_batch_size, sample_batches

_MOST_EXAMPLES = 5_000


def check_finalists(
    run: Context,
    flow: Trained,
    correctors: Mapping[str, Trained],
    finalists: Sequence[Candidate],
    plains: Sequence[Candidate],
    folder: Path,
) -> tuple[Candidate, dict[str, Any]]:
    """Returns the chosen sampler, and what the check found, which is kept in `folder`.

    Args:
        finalists: The samplers that tuning and `improve` found best, plain and corrected.
        plains: Plain samplers of no greater cost. The most accurate is the first baseline.
    """
    candidates = list(dict.fromkeys([*finalists, *plains]))
    inputs = {
        "candidates": candidates,
        "correctors": {name: corrector.name for name, corrector in correctors.items()},
        "count": run.config.schedule.count,
    }
    found = remembered(
        folder / f"check-{name_for(inputs)}.json",
        lambda: _check(run, flow, correctors, candidates, finalists),
    )
    return candidates[found.pop("chosen")], found


def _check(
    run: Context,
    flow: Trained,
    correctors: Mapping[str, Trained],
    candidates: list[Candidate],
    finalists: Sequence[Candidate],
) -> dict[str, Any]:
    config, key = run.config, jax.random.key(run.seed("check"))
    origin, count, _ = run.starts("validation", config.schedule.count)
    plains = [each for each in candidates if not each.plan]
    if min(len(run.splits.validation), len(run.splits.train), count) < FEWEST:
        summary = f"No correction is used: the check needs {FEWEST} examples and samples or more."
        return {"chosen": candidates.index(plains[0]), "summary": summary}
    data, held = (encoded(run, part, _MOST_EXAMPLES) for part in run.splits[:2])
    evaluator = Evaluator(data, held, tuning_features(run), config.batch_size)
    check = Check(evaluator)

    def draw(candidate: Candidate, count: int) -> np.ndarray:
        """Images are rounded and clipped, as users get them."""
        sampler = run.sampler(candidate, flow, origin, correctors)
        batches = sample_batches(partial(sampler.draw, key), count, config.batch_size)
        return run.units.encode(run.units.decode(np.concatenate(list(batches))))

    @cache
    def measured(candidate: Candidate) -> Measured:
        return check.measure(Examples(draw(candidate, count), origin.cond(key, count)))

    @cache
    def one_batch(candidate: Candidate) -> np.ndarray:
        return evaluator.scaling.encode(draw(candidate, even_batch_size(count, config.batch_size)))

    def error(plain: Candidate) -> float:
        try:
            return solver_error(one_batch(plain) - one_batch(Candidate(*TEACHER)))
        except DivergenceError:
            return np.inf

    def ranked(contenders: list[Candidate], baseline: Candidate) -> list[Candidate]:
        gains = {}
        for each in contenders:
            try:
                gains[each] = check.compare(measured(each), measured(baseline)).fd.value
            except DivergenceError:
                continue
        return sorted(gains, key=lambda each: -gains[each])

    def winner(contenders: list[Candidate], baseline: Candidate) -> Candidate:
        index = check.choose([*map(measured, contenders)], measured(baseline))
        return baseline if index is None else contenders[index]

    accurate = min(plains, key=error) if len(plains) > 1 else plains[0]
    others = [each for each in finalists if not each.plan and each != accurate]
    baseline = winner(ranked(others, accurate), accurate)
    corrected = ranked([each for each in finalists if each.plan], baseline)
    chosen = winner(corrected, baseline)
    found = {"chosen": candidates.index(chosen), "baseline": baseline.plain_name}
    found["plain"] = measured(baseline).scores._asdict()
    if not corrected:
        return found | {"summary": f"No correction scores better than {baseline.plain_name}."}
    shown = measured(chosen if chosen.plan else corrected[0])
    objection = check.compare(shown, measured(baseline)).objection
    verdict = f"fails the check, because {objection}" if objection else "passes the check"
    summary = (
        f"Against {baseline.plain_name}, the best corrected sampler {verdict}. "
        f"It takes {changes(measured(baseline).scores, shown.scores)}."
    )
    return found | {"corrected": shown.scores._asdict(), "summary": summary}
