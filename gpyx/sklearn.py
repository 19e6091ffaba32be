"""scikit-learn estimators over the ready-made models. A fitted one holds its model as `model_`."""

import warnings
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.preprocessing import LabelEncoder
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, check_X_y, validate_data

from gpyx.data import Table, as_vector, new_inputs, read_with_roles, unmasked
from gpyx.fitting.fit import fit
from gpyx.models.base import ReadyModel
from gpyx.models.fic_gp import FICGP
from gpyx.models.rvm import RVM
from gpyx.models.vecchia_gp import VecchiaGP

__all__ = [
    "FICClassifier",
    "FICRegressor",
    "RVMClassifier",
    "RVMRegressor",
    "VecchiaClassifier",
    "VecchiaRegressor",
]

ROWS_PER_PREDICTION = 100_000
"""Longer inputs are predicted in parts, which bounds the memory."""


class _Estimator(BaseEstimator):
    """Its parameters are arguments of `_model`, apart from `options`, which holds any further ones."""

    _model: ClassVar[Callable[..., ReadyModel]]

    def _read(self, X: Any, *, reset: bool) -> Table:
        """Convert as the models do, then check the shape and the names as scikit-learn does."""
        roles = [getattr(self, name, None) for name in ("covariates", "groups")]
        values, schema = read_with_roles(X, "X", *roles)
        # The models refuse inputs that are not finite, and name the row and the column.
        array = check_array(
            values.numpy(force=True), dtype=np.float64, ensure_all_finite=False, estimator=self
        )
        validate_data(self, X, reset=reset, skip_check_array=True)
        names = list(getattr(self, "feature_names_in_", [])) or None
        return Table(torch.from_numpy(array), replace(schema, names=names))

    def _training_data(self, X: Any, y: Any, *, y_numeric: bool) -> tuple[Table, np.ndarray]:
        x = self._read(X, reset=True)
        _, y = check_X_y(x.values, unmasked(y), ensure_all_finite=False, y_numeric=y_numeric, estimator=self)
        return x, y

    def _fit(self, x: Table, y: np.ndarray, weights: np.ndarray | None, **fixed: Any) -> Self:
        # Fitting changes a kernel in place, and an estimator's parameters must stay as they were given.
        arguments = deepcopy(self.get_params(deep=False))
        options = arguments.pop("options") or {}
        with warnings.catch_warnings():
            if weights is not None:
                y, fixed["sample_weight"] = np.where(weights == 0, np.nan, y), weights
                warnings.filterwarnings("ignore", "Left out")
            model = type(self)._model(x, y, **arguments, **options, **fixed)
        result = fit(model, progress=False)
        self.model_, self.log_marginal_likelihood_value_ = model, result.log_likelihood
        return self

    def _predicted(self, X: Any, *fields: str, **options: Any) -> list[np.ndarray]:
        """These attributes of the prediction, in which no row depends on the others."""
        check_is_fitted(self)
        x, parts = new_inputs(self._read(X, reset=False), self.model_.train_inputs[0], self.model_.schema), []
        per_row = {name: as_vector(value, name, len(x)) for name, value in options.items() if np.ndim(value)}
        for start in range(0, len(x), ROWS_PER_PREDICTION):
            rows = slice(start, start + ROWS_PER_PREDICTION)
            given: dict[str, Any] = options | {name: values[rows] for name, values in per_row.items()}
            prediction = self.model_.predict(x[rows], **given)
            parts.append([getattr(prediction, field) for field in fields])
        return [torch.cat(column).numpy(force=True) for column in zip(*parts, strict=True)]


def _weights(sample_weight: Any, num_rows: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = as_vector(sample_weight, "sample_weight", num_rows).numpy(force=True)
    if not weights.any():
        raise ValueError("Every sample_weight is zero, so there is no row to learn from.")
    return weights


class _Regressor(RegressorMixin, _Estimator):
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to `X`, `(n, d)`, and `y`, `(n,)`. Neither needs scaling. Weights divide the noise."""
        x, y = self._training_data(X, y, y_numeric=True)
        return self._fit(x, y, _weights(sample_weight, len(y)))

    def predict(self, X: Any, return_std: bool = False, *, noise: Any = True, **per_row: Any) -> Any:
        """The means, `(t,)`, and with `return_std` the standard deviations too.

        Args:
            noise: True for those of new observations, False for the latent function's, or noise variances.
            **per_row: `exposure` for counts, or `trials` for binomial data: a number, or one for each row.
        """
        check_is_fitted(self)
        options = {name: values for name, values in per_row.items() if values is not None}
        if not return_std:
            # Gaussian noise leaves the mean alone and may be unknown; any other family has a link.
            return self._predicted(X, "mean", noise=not self.model_.observations.is_gaussian, **options)[0]
        mean, variance = self._predicted(X, "mean", "variance", noise=noise, **options)
        return mean, np.sqrt(variance)


class _Classifier(ClassifierMixin, _Estimator):
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to `X`, `(n, d)`, and labels `y`, `(n,)`. A row counts as often as its weight says."""
        x, y = self._training_data(X, y, y_numeric=False)
        check_classification_targets(y)
        weights = _weights(sample_weight, len(y))
        is_used = np.ones(len(y), dtype=bool) if weights is None else weights != 0
        encoder, codes = LabelEncoder(), np.zeros(len(y))
        codes[is_used] = encoder.fit_transform(y[is_used])
        count = len(encoder.classes_)
        if count < 2:
            raise ValueError(f"y holds one class, {encoder.classes_[0]}. Classification needs two or more.")
        self._fit(x, codes, weights, likelihood="bernoulli" if count == 2 else "categorical")
        self.classes_ = encoder.classes_
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`, `(t, classes)`, averaged over the latent uncertainty."""
        (mean,) = self._predicted(X, "mean")
        return mean if mean.ndim == 2 else np.stack([1 - mean, mean], -1)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable labels, `(t,)`."""
        best = self.predict_proba(X).argmax(-1)
        return self.classes_[best]


class _Vecchia(_Estimator):
    _model = VecchiaGP

    def __init__(
        self,
        kernel: Any = None,
        *,
        num_neighbors: int = 30,
        basis: Any = "constant",
        covariates: Any = None,
        groups: Any = None,
        ordering: str = "maximin",
        neighbors: str = "auto",
        rank: int | None = None,
        variant: str = "response",
        options: dict[str, Any] | None = None,
    ) -> None:
        self.kernel, self.num_neighbors, self.basis, self.rank = kernel, num_neighbors, basis, rank
        self.ordering, self.neighbors, self.variant, self.options = ordering, neighbors, variant, options
        self.covariates, self.groups = covariates, groups


class VecchiaRegressor(_Regressor, _Vecchia):
    """`VecchiaGP` as a regressor. `options` holds any further arguments of it, such as `noise`."""


class VecchiaClassifier(_Classifier, _Vecchia):
    """`VecchiaGP` as a classifier of two or more classes. `options` holds any further arguments of it."""


class _FIC(_Estimator):
    _model = FICGP

    def __init__(
        self,
        kernel: Any = None,
        *,
        num_inducing: int = 500,
        basis: Any = "constant",
        covariates: Any = None,
        groups: Any = None,
        active_set: Any = "auto",
        learn_inducing_points: bool = False,
        approximation: str = "fic",
        options: dict[str, Any] | None = None,
    ) -> None:
        self.kernel, self.num_inducing, self.basis, self.active_set = kernel, num_inducing, basis, active_set
        self.learn_inducing_points, self.approximation = learn_inducing_points, approximation
        self.covariates, self.groups, self.options = covariates, groups, options


class FICRegressor(_Regressor, _FIC):
    """`FICGP` as a regressor. `options` holds any further arguments of it, such as `noise`."""


class FICClassifier(_Classifier, _FIC):
    """`FICGP` as a classifier of two or more classes. `options` holds any further arguments of it."""


class _RVM(_Estimator):
    _model = RVM

    def __init__(
        self,
        kernel: Any = None,
        *,
        bias: bool = True,
        learn_kernel: bool = True,
        max_vectors: int | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.kernel, self.bias, self.learn_kernel = kernel, bias, learn_kernel
        self.max_vectors, self.options = max_vectors, options

    @property
    def relevance_(self) -> np.ndarray:
        """The training rows that are relevance vectors."""
        return self.model_.relevance_index.numpy(force=True)


class RVMRegressor(_Regressor, _RVM):
    """`RVM` as a regressor. `options` holds any further arguments of it, such as `noise`."""


class RVMClassifier(_Classifier, _RVM):
    """`RVM` as a classifier of two or more classes. `options` holds any further arguments of it."""
