import dataclasses
import shutil
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mmjax import UserError
from mmjax.data.batches import shuffled
from mmjax.fields import field_arguments
from mmjax.storage.checkpoints import open_checkpoints
from mmjax.training.loop import read_history, train
from mmjax.training.step import TrainConfig, Trainer
from mmjax.training.validation import Validation

DATA = np.random.default_rng(0).normal(3, 0.1, (20, 2)).astype(np.float32)
TRAIN_CONFIG = TrainConfig(10, 8, 0.1, warmup_steps=2, linear_decay=True, checkpoint_every=5)


class Constant(nn.Module):
    dropout: float = 0.3

    @nn.compact
    def __call__(self, t, x):
        value = self.param("value", nn.initializers.normal(), x.shape[1:]) * jnp.ones_like(x)
        return nn.Dropout(self.dropout)(value, deterministic=not self.has_rng("dropout"))


def loss(network, key, x):
    return {"error": jnp.mean((network(0.0, x) - x + 0.1 * jax.random.normal(key, x.shape)) ** 2)}


def batches(start, stop):
    return (DATA[shuffled(0, len(DATA), start, stop)],)


def fit(
    directory, batches=batches, train_config=TRAIN_CONFIG, dropout=0.3, microbatch=0, **options
):
    trainer = Trainer(Constant(dropout), field_arguments((2,)), loss, train_config, 0, microbatch)
    return train(trainer, batches, directory=directory, name="flow", **options)["params"]["value"]


@pytest.mark.parametrize("loaders", [1, 4])
def test_five_steps_and_five_more_equal_ten(tmp_path, monkeypatch, loaders):
    monkeypatch.setattr("mmjax.training.loop._LOADERS", loaders)

    def interrupted(start, stop):
        if start == 7 * 8:
            raise KeyboardInterrupt
        return batches(start, stop)

    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "broken", interrupted)
    starts = []
    resumed = fit(tmp_path / "broken", lambda a, b: starts.append(a) or batches(a, b))
    assert sorted(starts) == [40, 48, 56, 64, 72]
    np.testing.assert_array_equal(resumed, fit(tmp_path / "whole"))
    assert read_history(tmp_path / "broken") == read_history(tmp_path / "whole")
    np.testing.assert_array_equal(resumed, fit(tmp_path / "broken", batches=None))


def test_a_damaged_newest_checkpoint_is_named_and_the_one_before_serves(tmp_path):
    whole, newest = fit(tmp_path), tmp_path / "checkpoints/10"
    for file in filter(Path.is_file, (newest / "ema").rglob("*")):
        file.write_bytes(file.read_bytes()[:5])
    with pytest.raises(UserError, match=r"checkpoints/10.*delete it"):
        fit(tmp_path)
    shutil.rmtree(newest)
    starts = []
    np.testing.assert_array_equal(
        fit(tmp_path, lambda a, b: starts.append(a) or batches(a, b)), whole
    )
    assert min(starts) == 40


def test_previews_and_checkpoints_leave_training_unchanged(tmp_path):
    train_config = dataclasses.replace(TRAIN_CONFIG, checkpoint_every=3)
    previewed = fit(
        tmp_path / "a", train_config=train_config, preview=lambda _: np.zeros((4, 4, 1), np.uint8)
    )
    np.testing.assert_array_equal(previewed, fit(tmp_path / "b"))
    (events,) = (tmp_path / "a/events").iterdir()
    assert events.read_bytes().count(b"\x89PNG") == 4
    assert events.read_bytes().count(b"gradient_norm") == 4


def test_a_slow_ema_warms_up(tmp_path):
    ema = fit(tmp_path, train_config=TrainConfig(300, 8, 0.05, ema_decay=0.9999), dropout=0.0)
    np.testing.assert_allclose(ema, DATA.mean(0), atol=0.05)


def test_a_non_finite_loss_stops_and_keeps_the_last_good_checkpoint(tmp_path):
    def spoilt(start, stop):
        return (batches(start, stop)[0] * (np.nan if start == 9 * 8 else 1),)

    with pytest.raises(UserError, match=r"not finite by step 10.*learning_rate.*of step 5"):
        fit(tmp_path / "spoilt", spoilt)
    with open_checkpoints(tmp_path / "spoilt/checkpoints") as checkpoints:
        assert checkpoints.step == 5
    np.testing.assert_array_equal(fit(tmp_path / "spoilt"), fit(tmp_path / "clean"))


@pytest.mark.parametrize(
    ("decay", "rates"), [(False, [0.5, 1, 1, 1, 1, 1]), (True, [0.5, 1, 1, 0.75, 0.5, 0.25])]
)
def test_the_learning_rate_warms_up_and_decays(decay, rates):
    optimizer = TrainConfig(6, 1, 1.0, warmup_steps=2, linear_decay=decay).optimizer()
    state = optimizer.init(jnp.zeros(()))
    for rate in rates:
        # Under a constant gradient, Adam's step is its learning rate.
        update, state = optimizer.update(jnp.ones(()), state)
        assert -update == pytest.approx(rate, rel=1e-4)


def test_the_weights_with_the_lowest_validation_loss_are_kept_across_a_stop(tmp_path):
    config = TrainConfig(20, 8, 0.2, ema_decay=0.0, checkpoint_every=12)
    trainer = Trainer(Constant(0.0), field_arguments((2,)), loss, config, 0)
    # On their way to the training data at 3, the weights pass the validation examples at 1.
    validation = Validation(trainer, (np.ones((50, 2), np.float32),), every=1)

    def interrupted(start, stop):
        if start == 15 * 8:
            raise KeyboardInterrupt
        return batches(start, stop)

    options = {"directory": tmp_path, "name": "flow", "validation": validation}
    with pytest.raises(KeyboardInterrupt):
        train(trainer, interrupted, **options)
    for stream in (batches, None):
        np.testing.assert_allclose(
            train(trainer, stream, **options)["params"]["value"], 1, atol=0.1
        )
    assert read_history(tmp_path)[-1]["validation"] > 2
