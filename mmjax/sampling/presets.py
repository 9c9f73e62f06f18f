"""The paper's published schedules (its Tables 10 to 12), by name."""

from typing import NamedTuple


class Preset(NamedTuple):
    """An (alpha, beta) for each corrected time of an even grid of `steps` steps."""

    corrector: str
    steps: int
    entries: dict[int, tuple[float, float]]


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
