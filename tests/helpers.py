"""Flows with closed forms, a call counter, and a config small enough to run in seconds."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import mmjax
from mmjax.training.loop import read_history

ROOT = Path(__file__).parents[1]
MEAN, STD = 2.0, 0.5


def gaussian_velocity(t, x):
    """The exact I-CFM velocity from N(0, 1) to N(MEAN, STD²)."""
    variance = (1 - t) ** 2 + (t * STD) ** 2
    return MEAN + (t * STD**2 - (1 - t)) / variance * (x - t * MEAN)


def gaussian_path(t, x0):
    """Where `gaussian_velocity` has taken x0 by time t."""
    return t * MEAN + ((1 - t) ** 2 + (t * STD) ** 2) ** 0.5 * x0


class Counted:
    """Wraps a field, and records its traces and the times of its calls at run time."""

    def __init__(self, field):
        self.field, self.traces, self._times = field, 0, []

    def __call__(self, t, x):
        self.traces += 1
        jax.debug.callback(lambda t: self._times.append(float(t)), t)
        return self.field(t, x)

    @property
    def times(self):
        jax.effects_barrier()
        return sorted(self._times)


def tiny_config():
    config = mmjax.load_config("moons:smoke")
    config.batch_size, config.diagnosis.count = 256, 0
    config.sampler.update(solver="euler", steps=10)
    for section in (config.flow, config.score, config.classifier):
        section.update(train_steps=60, batch_size=32, learning_rate=1e-2, checkpoint_every=20)
    config.score.at_steps = config.classifier.at_steps = (8, 10)
    config.schedule.presets = ("cifar10_score_1", "cifar10_classifier_1")
    config.marginals.update(backward_count=2_100, forward_count=2_100)
    config.schedule.update(count=256, betas=(0.05,))
    config.evaluation.update(count=256, solvers=("euler",))
    return config


def assert_same_run(workdir, other):
    """The same stages, last losses, schedules and samples, within rounding."""
    ours, theirs = (json.loads((w / "results.json").read_text()) for w in (workdir, other))
    assert ours["networks"] == theirs["networks"]
    for name in ours["networks"].values():
        histories = (read_history(w / "stages" / name)[-1:] for w in (workdir, other))
        np.testing.assert_allclose(*([e["loss"] for e in h] for h in histories), rtol=1e-3)
    for row, expected in zip(ours["rows"], theirs["rows"], strict=True):
        assert row["corrections"] == expected["corrections"]
        samples = (np.load(w / row["samples"])["samples"] for w in (workdir, other))
        np.testing.assert_allclose(*samples, atol=1e-3)


def python(*arguments, **environment):
    """Runs Python in a process of its own."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
        capture_output=True,
        text=True,
    )
