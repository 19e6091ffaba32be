"""A model that has kept its posterior and dropped its training rows."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpyx.kernels.tree import select_active_dims
from gpyx.models.base import ReadyModel
from gpyx.models.fic_gp import FICGP
from gpyx.models.rvm import RVM
from gpyx.results.prediction import Prediction


class Predictor:
    """What `load` returns for a file that was saved with `data=False`. It predicts, and does nothing else."""

    def __init__(self, model: ReadyModel, posterior: Any) -> None:
        self._model = model
        model._predictor = _Pinned(posterior)  # type: ignore[assignment]

    @property
    def classes(self) -> np.ndarray | None:
        """The sorted labels of a classifier; otherwise None."""
        return self._model.classes

    @property
    def feature_names(self) -> list[Any] | None:
        """The columns, if `x` was a data frame."""
        return self._model.feature_names

    def predict(self, x: Any, **options: Any) -> Prediction:
        """As for the model that was saved."""
        return self._model.predict(x, **options)


@dataclass(frozen=True)
class _Pinned:
    """Stands in for a model's `Memo`, which would build the posterior from the rows."""

    posterior: Any

    def get(self, state: Callable[[], Any], build: Callable[[], Any]) -> Any:
        return self.posterior


@torch.no_grad()
def without_data(model: ReadyModel) -> tuple[ReadyModel, Any]:
    """The arguments of a `Predictor`: a copy of the model that has no rows, and its posterior."""
    if not isinstance(model, RVM | FICGP):
        raise ValueError(f"A {type(model).__name__} predicts from its training rows. Save it with data=True.")
    shell = deepcopy(model).eval()
    (x,), y = shell.train_inputs, shell.train_targets
    if isinstance(shell, RVM):
        posterior = shell._posterior()
        # These have an entry for each candidate. The posterior holds the few that are relevant.
        del shell.covar_module, shell.center_numbers
    else:
        posterior = shell._trend_strategy()._posterior_for(select_active_dims(shell.covar_module, x[:1]))
    for name, values in shell.observations.per_row().items():
        setattr(shell.likelihood, name, values[:0])
    shell.set_train_data(x[:0], y[:0], strict=False)
    del shell.arguments, shell._predictor
    return shell, posterior
