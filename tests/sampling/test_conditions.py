"""The flow moves each sample by its condition, so a sample from zero shows what it was given."""

import jax
import numpy as np
import pytest

import mmjax
from mmjax import Sampler, UserError
from mmjax.sampling.source import SourceDistribution

KEY, ZEROS = jax.random.key(0), np.zeros((3, 3), np.float32)
ONE = np.float32([1, 2, 3])


def by_rows(t, x, cond):
    assert cond.shape == x.shape
    return cond


def by_class(t, x, classes):
    return jax.numpy.eye(3)[classes[:, None]][:, 0]


def by_both(t, x, cond):
    return by_rows(t, x, cond["rows"]) + by_class(t, x, cond["class"])


def sampler_of(velocity, conditions):
    return Sampler(
        velocity, (3,), np.linspace(0, 1, 2), "euler", source=SourceDistribution(ZEROS, conditions)
    )


ROWS, CLASSES = sampler_of(by_rows, ZEROS), sampler_of(by_class, np.arange(3))
BOTH = sampler_of(by_both, {"rows": ZEROS, "class": np.arange(3)})
UNKNOWN = sampler_of(by_rows, None)


@pytest.mark.parametrize(
    ("sampler", "cond", "expected"),
    [
        # As many numbers as samples, and still one observation.
        (ROWS, ONE, ONE),
        (ROWS, ONE[None], ONE),
        (ROWS, [1, 2, 3], ONE),
        (ROWS, np.diag(ONE), np.diag(ONE)),
        (CLASSES, 2, [0, 0, 1]),
        (CLASSES, np.float32(1), [0, 1, 0]),
        (CLASSES, [0, 1, 2], np.eye(3)),
        (BOTH, {"rows": ONE, "class": np.arange(3)}, ONE + np.eye(3)),
        (UNKNOWN, ONE[None], ONE),
        (sampler_of(by_class, None), 2, [0, 0, 1]),
    ],
)
def test_one_condition_serves_all_samples(sampler, cond, expected):
    expected = np.broadcast_to(np.float32(expected), (3, 3))
    np.testing.assert_array_equal(sampler(KEY, 3, cond=cond), expected)
    np.testing.assert_array_equal(sampler.from_noise(ZEROS, cond=cond), expected)
    np.testing.assert_array_equal(sampler.invert(ZEROS, cond=cond), -expected)


def test_a_traced_condition_is_repeated_too():
    np.testing.assert_array_equal(jax.jit(lambda c: ROWS(KEY, 2, cond=c))(ONE), [ONE, ONE])
    np.testing.assert_array_equal(jax.jit(lambda c: CLASSES(KEY, 1, cond=c))(0), [[1, 0, 0]])


@pytest.mark.parametrize(
    ("sampler", "cond", "message"),
    [
        (ROWS, ZEROS, r"shape \(3, 3\).*of shape \(3,\).*of shape \(5, 3\)"),
        (ROWS, np.zeros(5), r"shape \(5,\)"),
        (CLASSES, np.arange(3), r"of shape \(5,\)"),
        (CLASSES, 3, "classes from 0 to 2"),
        (CLASSES, 0.5, "where the flow takes int32"),
        (CLASSES, "cat", "must be numbers"),
        (BOTH, ONE, r"\{class: int32\[count\], rows: float32\[count, 3\]\}"),
        (BOTH, {"rows": ONE}, "shaped as"),
        (UNKNOWN, ONE, r"there are 5 samples.*cond\[None\]"),
    ],
)
def test_conditions_that_fit_neither_one_sample_nor_all_are_named(sampler, cond, message):
    with pytest.raises(UserError, match=message):
        sampler(KEY, 5, cond=cond)


def test_the_function_names_conditions_of_another_length():
    with pytest.raises(UserError, match="there are 3 samples"):
        mmjax.sample(by_rows, ZEROS, steps=1, cond=ZEROS[:2])
