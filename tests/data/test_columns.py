"""Columns come back as they went in."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.stats import norm

from mmjax.data.calibration import Calibration
from mmjax.data.columns import Table
from mmjax.data.units import Units

RANDOM, COUNT = np.random.default_rng(0), 1_500
COLUMNS = {
    "age": RANDOM.integers(18, 400, COUNT),
    "flag": RANDOM.random(COUNT) < 0.03,
    "dose": RANDOM.choice([0, 2.5, 10], COUNT),
    "cost": np.where(RANDOM.random(COUNT) < 0.4, 0, 50 + RANDOM.lognormal(3, 1, COUNT)).round(2),
    "ward": RANDOM.integers(0, 4, COUNT),
    "mass": np.where(RANDOM.random(COUNT) < 0.1, np.nan, RANDOM.normal(2e-6, 1e-7, COUNT)),
    "unused": np.full(COUNT, np.nan),
    "constant": np.full(COUNT, 7),
}
ROWS = np.column_stack(list(COLUMNS.values())).astype(np.float32)
CATEGORIES = [list("abcd") if name == "ward" else [] for name in COLUMNS]
UNITS = Units.of_table(Table.fit(ROWS, CATEGORIES))


def test_rows_come_back_exactly_also_through_a_record():
    again = Units.from_record(json.loads(json.dumps(UNITS.record(), allow_nan=False)))
    assert UNITS.encoded_shape == (1 + 1 + 1 + 1 + 4 + 2 + 1 + 1,)
    np.testing.assert_allclose(again.decode(UNITS.encode(ROWS)), ROWS, rtol=1e-5)


@given(
    arrays(
        np.float32, (20, 12), elements=st.floats(-1e6, 1e6, width=32) | st.floats(-3, 3, width=32)
    )
)
def test_any_output_of_a_flow_is_a_valid_row(x):
    age, flag, dose, cost, ward, _, unused, constant = (rows := UNITS.decode(x)).T
    assert np.all((age % 1 == 0) & (age >= 18) & (age < 400))
    assert set(flag) <= {0, 1}
    assert set(dose) <= {0, 2.5, 10}
    assert np.all((cost == 0) | (cost > 50))
    assert all(len(str(each).partition(".")[2]) <= 2 for each in cost)
    assert set(ward) <= {0, 1, 2, 3}
    assert np.isnan(unused).all()
    assert set(constant) == {7}
    assert UNITS.table.allows(rows).all()


@pytest.mark.parametrize(
    ("name", "cell"),
    [("age", 40.057), ("age", np.nan), ("flag", 1.975), ("dose", 5), ("cost", -1), ("ward", 4)],
)
def test_a_cell_of_another_form_is_not_valid(name, cell):
    row, index = ROWS[:1].copy(), list(COLUMNS).index(name)
    row[0, index] = cell
    assert np.flatnonzero(~UNITS.table.allows(row)).tolist() == [index]


def test_a_heavy_tail_becomes_normal_and_normal_scores_give_it_back():
    cells = RANDOM.standard_cauchy((20_000, 1)).astype(np.float32)
    units, levels = Units.of_table(Table.fit(cells)), np.array([[0.01], [0.3], [0.75], [0.995]])
    assert units.encode(cells).std() == pytest.approx(1, abs=0.01)
    np.testing.assert_allclose(
        units.decode(norm.ppf(levels)), np.tan(np.pi * (levels - 0.5)), rtol=0.2
    )


@pytest.mark.parametrize("draw", [RANDOM.poisson, RANDOM.gamma])
def test_a_few_huge_values_leave_the_others_where_they_are(draw):
    cells = draw(4, size=(COUNT, 1)).astype(np.float32)
    cells[:6] = 1e6
    units = Units.of_table(Table.fit(cells))
    samples = units.decode(units.encode(cells) + RANDOM.normal(0, 0.1, cells.shape))
    assert 0.99 < np.mean((samples > -5) & (samples < 20)) < 1


def test_an_unbounded_column_is_only_standardised_and_conditions_are_kept_apart():
    units = Units.of_table(Table.fit(ROWS[:, :2], unbounded=[0], given=[1]))
    age, flag = units.decode(np.array([[-10.0]]))[0]
    assert age == pytest.approx(ROWS[:, 0].mean() - 10 * ROWS[:, 0].std(), rel=1e-4)
    assert np.isnan(flag)
    np.testing.assert_array_equal(units.conditions(ROWS)[:, 0] > 1, ROWS[:, 1])


def test_calibration_gives_blurred_values_their_frequencies():
    data = UNITS.encode(ROWS)
    fitted, fresh = np.tile(data, (2, 10, 1)) + RANDOM.normal(0.1, 0.6, (2, 10 * COUNT, 12))
    calibrated = replace(UNITS, calibration=Calibration.fit(UNITS.table, fitted, data))

    def shares(rows):
        _, flag, dose, cost, _, mass, *_ = rows.T
        return np.mean([flag, dose == 2.5, cost == 0, np.isnan(mass)], axis=1)

    assert np.abs(shares(UNITS.decode(fresh)) - shares(ROWS)).max() > 0.1
    np.testing.assert_allclose(shares(calibrated.decode(fresh)), shares(ROWS), atol=0.015)


def test_repeats_are_spikes_only_if_rounding_does_not_explain_them():
    cells = np.append(RANDOM.normal(size=2_000).round(2), [0.5] * 60).astype(np.float32)
    ((transform, _),) = Table.fit(cells[:, None]).columns
    assert transform.values.index(0.5) in transform.spikes
    assert len(transform.spikes) <= 3 < np.sum(np.unique(cells, return_counts=True)[1] >= 3) / 50
