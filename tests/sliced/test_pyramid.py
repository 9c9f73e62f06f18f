import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmjax import swf
from mmjax.sliced.directions import draw_directions
from mmjax.sliced.pyramid import Stage, level_stages, schedule, upsampler
from mmjax.sliced.stage import Points, fit_stage
from mmjax.sliced.transport import MapOptions

GRIDS = st.tuples(st.integers(1, 70), st.integers(1, 70), st.sampled_from([1, 3, 300]))


def dense(directions, stage, step=0):
    """One step's directions as rows over all the stage's cells."""
    rows = np.zeros((*stage.step_shape, math.prod(stage.grid)))
    for window, cells in enumerate(directions.cells[step]):
        rows[window][:, cells] = directions.bases[directions.choices[step, window]]
    return rows.reshape(-1, rows.shape[-1])


@given(GRIDS, st.booleans(), st.booleans())
def test_a_plan_spends_its_directions_and_ends_at_full_size(grid, local, pyramid):
    stages = schedule(grid, 300_000, 1_000, local=local, pyramid=pyramid)
    assert sum(stage.directions for stage in stages) == pytest.approx(300_000, rel=0.02)
    assert [stage.grid for stage in stages] == sorted(stage.grid for stage in stages)
    assert stages[-1].grid == grid
    assert max(stages[0].grid[:2]) <= 4 if pyramid else stages[0].grid == grid
    assert local or all(stage.window_shape == stage.grid for stage in stages)


def test_more_directions_take_smaller_steps_and_go_no_further():
    few, many = (level_stages((8, 8, 1), (4,), count, 3_000) for count in (6_400, 640_000))
    assert few[0].step_size == 1
    assert sum(s.step_size * s.directions for s in many) == pytest.approx(6_400, rel=0.01)


@given(st.integers(1, 12), st.integers(1, 12), st.sampled_from([1, 3]), st.integers(1, 12))
def test_a_steps_directions_are_orthonormal_and_local(height, width, channels, window):
    stage = Stage((height, width, channels), window, steps=2)
    rows = dense(draw_directions([0], stage, stage.grid, 0), stage, step=1)
    np.testing.assert_allclose(rows @ rows.T, np.eye(len(rows)), atol=1e-5)
    touched = (rows != 0).reshape(-1, *stage.grid)
    assert (
        max(touched.any(axis=(2, 3)).sum(1).max(), touched.any(axis=(1, 3)).sum(1).max()) <= window
    )


@pytest.mark.parametrize(("size", "coarse"), [(28, 4), (28, 14), (25, 13), (5, 1)])
def test_the_coarse_space_is_orthonormal_and_holds_flat_images(size, coarse):
    basis = upsampler(size, coarse)
    np.testing.assert_allclose(basis.T @ basis, np.eye(coarse), atol=1e-5)
    np.testing.assert_allclose(basis @ basis.sum(axis=0), 1, atol=1e-5)


def test_a_coarse_local_step_is_the_dense_step_on_its_upsampled_directions():
    random = np.random.default_rng(0)
    x, data = jnp.asarray(random.normal(size=(2, 400, 6, 10, 3)), jnp.float32)
    stage = Stage((3, 5, 3), window=2, steps=1)
    leg, moved = fit_stage(Points(x), Points(data**2), stage, [7], options=MapOptions(8))
    coarse = dense(jax.device_get(leg.directions), stage).reshape(-1, *stage.grid)
    lines = np.einsum("nijc,hi,wj->nhwc", coarse, upsampler(6, 3), upsampler(10, 5))
    flat = [a.reshape(len(a), -1) for a in (x, data**2, lines)]
    expected = swf.step(*flat, step_size=len(lines) / 180, knots=8).reshape(x.shape)
    np.testing.assert_allclose(moved.x, expected, atol=1e-4)
    np.testing.assert_allclose(leg(Points(x)).x, expected, atol=1e-4)
