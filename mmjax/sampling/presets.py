"""The paper's published schedules (its Tables 4 and 10 to 12), by name."""

from collections.abc import Sequence
from typing import NamedTuple

# Table 9's, by the steps of the CIFAR-10 and the ImageNet-64 grid.
_SCORE_SIGMAS = {10: 0.005, 5: 0.05}


class Preset(NamedTuple):
    """An (alpha, beta) for each corrected time of an even grid of `steps` steps."""

    corrector: str
    steps: int
    entries: dict[int, tuple[float, float]]
    parallel: bool = False

    def for_sigma(self, sigma: float) -> "Preset":
        """A score step is sigma times the network's output, and the paper keeps its length."""
        scale = _SCORE_SIGMAS[self.steps] / sigma if self.corrector == "score" else 1
        return self._replace(entries={n: (a * scale, b) for n, (a, b) in self.entries.items()})


def _every(steps: range, alpha: float) -> dict[int, tuple[float, float]]:
    return dict.fromkeys(steps, (alpha, 0.0))


PRESETS = {
    "cifar10_score_1": Preset("score", 10, {10: (2.0, 0.0)}),
    "cifar10_score_3": Preset("score", 10, {0: (0.35, 0.03), 5: (0.45, 0.05), 10: (2.0, 0.0)}),
    "cifar10_score_11": Preset(
        "score",
        10,
        _every(range(10), 0.3)
        | {0: (0.4, 0.03), 4: (0.3, 0.01), 5: (0.35, 0.05), 8: (0.3, 0.01), 10: (2.0, 0.0)},
    ),
    "cifar10_classifier_1": Preset("classifier", 10, {8: (1.0, 0.05)}),
    "cifar10_classifier_3": Preset(
        "classifier", 10, {8: (1.0, 0.05), 9: (0.4, 0.0), 10: (0.06, 0.0)}
    ),
    "cifar10_classifier_5": Preset(
        "classifier", 10, _every(range(6, 10), 1.5) | {6: (1.5, 0.08), 10: (0.06, 0.0)}
    ),
    "cifar10_classifier_11": Preset(
        "classifier",
        10,
        _every(range(10), 1.5) | {0: (1.5, 0.05), 6: (1.5, 0.08), 10: (0.06, 0.0)},
    ),
    "imagenet64_score_1": Preset("score", 5, {5: (0.4, 0.0)}),
    "imagenet64_score_2": Preset("score", 5, {0: (0.4, 0.01), 5: (0.4, 0.0)}),
    "imagenet64_score_6": Preset(
        "score",
        5,
        _every(range(5), 0.2) | {0: (0.4, 0.1), 1: (0.2, 0.05), 4: (0.2, 0.05), 5: (0.4, 0.0)},
    ),
}


def _parallel(name: str, steps: Sequence[int]) -> Preset:
    """Table 4's `steps` take the values in order, and a longer list loses its first."""
    corrector, grid, entries, _ = PRESETS[name]
    values = [entries[step] for step in sorted(entries)][-len(steps) :]
    if corrector == "classifier" and grid in entries:
        values[-1] = (0.02, 0.0)
    return Preset(corrector, grid, dict(zip(steps, values, strict=True)), parallel=True)


PRESETS |= {
    "cifar10_score_parallel_1": _parallel("cifar10_score_1", [9]),
    "cifar10_score_parallel_3": _parallel("cifar10_score_3", [0, 5, 9]),
    "cifar10_score_parallel_10": _parallel("cifar10_score_11", range(10)),
    "cifar10_classifier_parallel_1": _parallel("cifar10_classifier_1", [7]),
    "cifar10_classifier_parallel_3": _parallel("cifar10_classifier_3", range(7, 10)),
    "cifar10_classifier_parallel_5": _parallel("cifar10_classifier_5", range(5, 10)),
    "cifar10_classifier_parallel_10": _parallel("cifar10_classifier_11", range(10)),
}
