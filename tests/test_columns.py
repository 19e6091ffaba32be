"""Dates, durations, text and masks, as users hold them."""

import numpy as np
import pandas as pd
import pytest
import torch

import gpyx
from gpyx.data import read_inputs
from gpyx.sklearn import FICRegressor, RVMClassifier, RVMRegressor, VecchiaClassifier, VecchiaRegressor
from tests.support import assert_near, wave

X, Y = (part.numpy() for part in wave(50))
DAYS = 19_700 + (X[:, 0] * 400).round() / 4
TIMES = pd.Series(pd.to_datetime(DAYS * 86_400, unit="s"))
ZONED = TIMES.dt.tz_localize("UTC").dt.tz_convert("Asia/Kolkata")
SPANS = TIMES - pd.Timestamp(0)
NUMBERS, DATED = (pd.DataFrame({"when": when, "depth": X[:, 1]}) for when in (DAYS, TIMES))
MODELS = {
    "vecchia": lambda x: gpyx.VecchiaGP(x, Y, num_neighbors=5),
    "counts": lambda x: gpyx.VecchiaGP(x, np.exp(Y).round(), likelihood="poisson", num_neighbors=5),
    "conjugate": lambda x: gpyx.ConjugateGP(x, Y, noise_ratio=0.1, num_neighbors=5, num_folds=2),
    "outputs": lambda x: gpyx.MultiOutputGP(x, np.stack([Y, Y[::-1]], 1), num_neighbors=5),
    "fic": lambda x: gpyx.FICGP(x, Y, active_set=x[:10]),
    "rvm": lambda x: gpyx.RVM(x, Y, centers=x[:20]),
}
ESTIMATORS = [
    VecchiaRegressor(num_neighbors=5),
    FICRegressor(num_inducing=10),
    RVMRegressor(),
    VecchiaClassifier(num_neighbors=5),
    RVMClassifier(),
]
COLUMNS = {
    **{unit: TIMES.dt.as_unit(unit) for unit in ("s", "ms", "us", "ns")},
    "zoned": ZONED,
    "zoned objects": ZONED.astype(object),
    "objects": TIMES.astype(object),
    "durations": SPANS,
    "duration objects": SPANS.astype(object),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_times_become_days_in_any_container(name):
    column = COLUMNS[name]
    frame = NUMBERS.assign(when=column)
    for alone in column, column.to_frame(), column.to_numpy(), column.tolist(), pd.Index(column):
        np.testing.assert_array_equal(read_inputs(alone).values[:, 0], DAYS)
    for beside in frame, frame.to_numpy(), frame.to_numpy().tolist():
        np.testing.assert_array_equal(read_inputs(beside).values, NUMBERS)


def test_a_single_date_is_one_row():
    for x in TIMES[0], TIMES[0].to_datetime64(), ZONED[0].to_pydatetime():
        assert read_inputs(x).values.tolist() == [[DAYS[0]]]


def test_days_and_months_and_single_precision_beside_them():
    months = np.array(["1970-02", "1969-12"], "datetime64[M]")
    for x in months, months.astype("datetime64[D]").tolist(), list(months):
        assert read_inputs(x).values.tolist() == [[31], [-31]]
    assert read_inputs(DATED.astype({"depth": "float32"})).values.dtype == torch.float64
    assert read_inputs(NUMBERS.astype("float32")).values.dtype == torch.float32


@pytest.mark.parametrize("name", MODELS)
def test_a_model_of_dates_is_that_of_days(name):
    dated, plain = MODELS[name](DATED), MODELS[name](NUMBERS)
    for model in dated, plain:
        gpyx.fit(model)
    in_another_unit = DATED.assign(when=COLUMNS["ns"])[["depth", "when"]]
    assert_near(dated.predict(in_another_unit).mean, plain.predict(NUMBERS).mean)
    for model, other in (
        (dated, NUMBERS),
        (plain, DATED),
        (dated, DATED.assign(when=ZONED)),
        (dated, DATED.assign(when=SPANS)),
    ):
        with pytest.raises(TypeError, match="Column 'when' .* built with"):
            model.predict(other)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_an_estimator_of_dates_is_that_of_days(estimator):
    y = (Y > 0).astype(int) if "Classifier" in repr(estimator) else Y
    expected = estimator.fit(NUMBERS, y).predict(NUMBERS)
    np.testing.assert_allclose(estimator.fit(DATED, y).predict(DATED.assign(when=COLUMNS["ns"])), expected)
    with pytest.raises(TypeError, match="Column 'when' .* Pass dates"):
        estimator.predict(NUMBERS)


@pytest.mark.parametrize("build", [MODELS["vecchia"], MODELS["outputs"], lambda x: RVMRegressor().fit(x, Y)])
@pytest.mark.parametrize(
    ("column", "message"),
    [
        (TIMES.mask(TIMES.index == 7), "Row 7 .* column 'when'"),
        (ZONED.astype(object).mask(TIMES.index == 7), "Row 7 .* column 'when'"),
        (pd.array([1] * 7 + [None] * 43, "Int64"), "Row 7 .* column 'when'"),
        (TIMES.astype(str), "Column 'when'"),
        (pd.Categorical(["wet", "dry"] * 25), "Column 'when'"),
        (TIMES.astype(object).mask(TIMES.index == 7, 3.0), "Column 'when'.* mixes dates .* numbers"),
    ],
)
def test_a_refusal_names_the_column(build, column, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(NUMBERS.assign(when=column)[["depth", "when"]])


def masked(values, fill=-9999):
    return np.ma.masked_equal(np.where(np.arange(50) < 4, fill, values), fill)


@pytest.mark.parametrize("kind", [gpyx.VecchiaGP, gpyx.RVM])
@pytest.mark.parametrize(
    ("y", "likelihood"),
    [
        (masked(Y), "gaussian"),
        (masked(Y > 0), "bernoulli"),
        (masked(np.where(Y > 0, "wet", "dry"), "?"), "bernoulli"),
    ],
)
def test_models_leave_out_masked_targets(kind, y, likelihood):
    with pytest.warns(UserWarning, match="4 of 50"):
        model = kind(X, y, likelihood=likelihood)
    assert torch.equal(model.train_targets, kind(X[4:], y.data[4:], likelihood=likelihood).train_targets)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_estimators_refuse_masked_values_as_they_do_nan(estimator):
    with pytest.raises(ValueError, match="NaN"):
        estimator.fit(X, masked(Y > 0))
    with pytest.raises(ValueError, match="Row 0 .* column 1"):
        estimator.fit(np.ma.column_stack([X[:, 0], masked(X[:, 1])]), Y > 0)
