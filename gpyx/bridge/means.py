"""A linear trend whose coefficients are solved for instead of learned by gradient steps."""

from collections.abc import Callable
from math import log, pi
from typing import Any, NamedTuple

import torch
from gpytorch.means import Mean
from linear_operator import LinearOperator
from torch import Tensor

from gpyx.bridge.covariates import Covariates
from gpyx.data import Schema
from gpyx.guards.checks import require_choice, require_finite
from gpyx.linalg.low_rank import Sums
from gpyx.linalg.operator import inv_gram_logdet
from gpyx.linalg.triangular import identity_like

_DEGREES = {"none": -1, "constant": 0, "linear": 1, "quadratic": 2}


class BasisMean(Mean):
    """The mean h(x) @ beta. `ProfiledMarginalLogLikelihood` sets `beta` by generalised least squares.

    Polynomials are evaluated about the middle of the data, so inputs with a large offset keep their
    digits. `beta` and `beta_covariance` refer to the plain columns all the same.

    Args:
        basis: `"none"`, `"constant"`, `"linear"` (1, x), `"quadratic"` (1, x, x^2), or a function from
            inputs `(*batch, n, d)` to columns `(*batch, n, p)`.
        input_size: d. Optional; it gives `beta` its length before the first evaluation.
        schema: For a ready-made model: which columns are covariates or groups, which the basis does not see.
    """

    coefficients: Tensor
    coefficient_covariance: Tensor
    origin: Tensor

    def __init__(
        self,
        basis: str | Callable[[Tensor], Tensor],
        input_size: int | None = None,
        *,
        schema: Schema | None = None,
    ) -> None:
        super().__init__()
        if not callable(basis):
            require_choice(basis, "basis", list(_DEGREES))
        self.basis = basis
        self._degree = -1 if callable(basis) else _DEGREES[basis]
        self._inputs: list[int] | slice = slice(None)
        self._covariates = None
        if schema is not None and (schema.covariates or schema.groups):
            self._inputs, input_size = schema.inputs, len(schema.inputs)
            # A function is expected to supply the constant.
            self._covariates = Covariates(schema, has_constant=basis != "none")
        self.schema = schema
        size = self._num_covariates + (0 if self._degree < 0 else 1 + self._degree * (input_size or 0))
        self.register_buffer("origin", torch.zeros(1))
        self.register_buffer("coefficients", torch.zeros(size))
        self.register_buffer("coefficient_covariance", torch.zeros(size, size))
        self._last_evaluation: tuple[Tensor, Tensor] | None = None
        self._span: Span | None = None

    @property
    def beta(self) -> Tensor:
        """The coefficients, `(*batch, p)`."""
        return (self._to_plain_columns() @ self.coefficients.unsqueeze(-1)).squeeze(-1)

    @beta.setter
    def beta(self, value: Tensor) -> None:
        self.coefficients = torch.as_tensor(value, dtype=self.origin.dtype, device=self.origin.device).clone()
        self.coefficient_covariance = self.coefficients.diag_embed() * 0
        self.origin, self._span = self.origin.new_zeros(1), None

    @property
    def beta_covariance(self) -> Tensor:
        """The covariance of the estimate of `beta` at the current hyperparameters, `(*batch, p, p)`.

        A coefficient whose column is zero, or a combination of the others, has an infinite variance.
        """
        change = self._to_plain_columns()
        covariance = change @ self.coefficient_covariance @ change.mT
        if self._span is None:
            return covariance
        return covariance.masked_fill(self._span.undetermined(change).diag_embed(), torch.inf)

    def columns(self, x: Tensor) -> Tensor:
        """The columns, `(*batch, n, p)`, that `coefficients` multiply."""
        return self.columns_about(x, self._origins)

    def columns_about(self, x: Tensor, origin: Tensor) -> Tensor:
        """`columns` about another origin, `(*batch, d)`, since the trend has none until it has seen rows."""
        inputs = x[..., self._inputs]
        if callable(self.basis):
            size = -1 if x.numel() else max(self._size - self._num_covariates, 0)
            parts = [torch.as_tensor(self.basis(inputs)).to(x).reshape(*x.shape[:-1], size)]
        else:
            parts = [x.new_ones(*x.shape[:-1], int(self._degree >= 0))]
        if self._degree > 0:
            centred = inputs - origin[..., self._inputs].unsqueeze(-2)
            parts += [centred**power for power in range(1, self._degree + 1)]
        if self._covariates:
            parts.append(self._covariates.columns(x, origin * self._is_centred))
        return torch.cat(parts, -1)

    def labels(self, schema: Schema) -> list[str]:
        """A name for each entry of `beta`. The columns of a function go by their numbers."""
        names = [schema.labels[column] for column in schema.inputs]
        size = self._size - self._num_covariates
        own = range(size) if callable(self.basis) else ["1", *names, *(f"{name}^2" for name in names)][:size]
        return [*map(str, own), *(self._covariates.labels if self._covariates else [])]

    def forward(self, x: Tensor) -> Tensor:
        if self.coefficients.any():
            mean = (self.columns(x) @ self.coefficients.unsqueeze(-1)).squeeze(-1)
        else:
            mean = x.new_zeros(x.shape[:-1])
        # The marginal likelihood sees only the model's output, and x may be the features of a network.
        self._last_evaluation = (x, mean)
        return mean

    @property
    def rank(self) -> int:
        """How many of the coefficients the rows of the latest likelihood determined."""
        return self._size if self._span is None else int(self._span.directions.any(-1).sum())

    def profile(
        self, covariance: LinearOperator, residuals: Tensor, *, restricted: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Set `beta` to its best value at the inputs of the latest call.

        Args:
            covariance: Of the targets, `(*batch, n, n)`.
            residuals: The targets less a model mean that includes the latest call's result, `(*batch, n)`.
            restricted: Whether to add log|H' inv(C) H / (2 pi)| to the log-determinant, as REML does.

        Returns:
            The quadratic form of the new residuals, and the log-determinant; both `(*batch,)`.
        """
        columns, old_mean = self.latest_design(residuals.shape[-1])
        assert self._span is not None
        change = self._span.to_orthonormal
        ordinary, sums = trend_sums(covariance, columns.double() @ change, residuals + old_mean)
        # The prior is flat. The columns that were dropped are zero, so any precision suits them.
        weights = sums.weights(prior=~change.any(-2))
        self.coefficients = (change @ (ordinary + weights.mean.detach())).squeeze(-1).to(residuals)
        self.coefficient_covariance = (change @ weights.covariance.detach() @ change.mT).to(residuals)
        logdet = sums.logdet
        if restricted:
            rank = change.any(-2).sum(-1).to(weights.logdet)
            logdet = logdet + (weights.logdet + self._span.logdet - rank * log(2 * pi)).to(logdet)
        return sums.inv_gram_logdet(weights)[0][..., 0, 0].to(residuals), logdet

    def keep_rows(self, observed: Tensor) -> None:
        """Take the latest call as one on the rows that the mask `observed`, `(n,)`, marks."""
        if self._last_evaluation is not None:
            x, mean = self._last_evaluation
            self._last_evaluation = x[..., observed, :], mean[..., observed]

    def latest_design(self, num_rows: int) -> tuple[Tensor, Tensor]:
        """The columns and the result of the latest call. It moves the origin, so set `coefficients` next."""
        if self._last_evaluation is None or self._last_evaluation[1].shape[-1] != num_rows:
            raise ValueError("Call the model on its training inputs just before the marginal likelihood.")
        x, old_mean = self._last_evaluation
        if self._is_centred:
            self.origin = (x.detach().amin(-2) + x.detach().amax(-2)) / 2
        columns = self.columns(x)
        require_finite(columns, "the basis columns")
        self._span = Span.of(columns.detach())
        return columns, old_mean

    @property
    def _size(self) -> int:
        return self.coefficients.shape[-1]

    @property
    def _num_covariates(self) -> int:
        return len(self._covariates.sources) if self._covariates else 0

    @property
    def _is_centred(self) -> bool:
        """Moving the origin needs a constant column, to take up the shift."""
        return self._degree > 0 or (self._degree == 0 and self._num_covariates > 0)

    @property
    def _origins(self) -> Tensor:
        """The origin is a single zero until it has been taken from the inputs."""
        num_columns = len(self._covariates.schema.kinds) if self._covariates else -1
        return self.origin.expand(*self.origin.shape[:-1], num_columns)

    def _to_plain_columns(self) -> Tensor:
        """The matrix that expands powers of (x - origin) into powers of x."""
        size = self._size
        change = self.origin.new_ones(*self.origin.shape[:-1], size).diag_embed()
        end, origin = size - self._num_covariates, self._origins[..., self._inputs]
        if self._degree > 0:
            d = (end - 1) // self._degree
            change[..., 0, 1 : d + 1] = -origin
            if self._degree == 2:
                change[..., 0, d + 1 : end] = origin**2
                change[..., 1 : d + 1, d + 1 : end].diagonal(dim1=-2, dim2=-1).copy_(-2 * origin)
        if self._covariates and self._is_centred:
            change[..., 0, end:] = -self._covariates.shifts(self._origins)
        return change

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # The buffers take their shapes from the data, which a fresh module has not seen.
        for name, buffer in self.named_buffers(recurse=False):
            if prefix + name in state_dict:
                setattr(self, name, buffer.new_empty(state_dict[prefix + name].shape))
        self._span = None
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_last_evaluation": None}


def trend_sums(covariance: LinearOperator, orthonormal: Tensor, targets: Tensor) -> tuple[Tensor, Sums]:
    """Prepare generalised least squares on float64 columns `(*batch, n, p)`, with one pass of the operator.

    Orthonormal columns, and targets less their ordinary fit, keep the sums free of cancellation.

    Returns:
        The coefficients of that fit, `(*batch, p, 1)`, and the `Sums` whose weights correct them.
    """
    require_finite(targets.unsqueeze(-1), "the targets", "Drop that row.")
    wide_targets = targets.double().unsqueeze(-1)
    ordinary = (orthonormal.mT @ wide_targets).detach()
    residuals = wide_targets - orthonormal @ ordinary
    stacked = torch.cat([orthonormal.expand(*residuals.shape[:-1], -1), residuals], -1)
    gram, logdet = inv_gram_logdet(covariance, stacked.to(targets.dtype))
    return ordinary, Sums.from_gram(gram.double(), logdet)


class Span(NamedTuple):
    """Which combinations of p columns the rows tell apart, whatever the columns' units. In float64."""

    to_orthonormal: Tensor  # times it, each column is zero or of an orthonormal set
    directions: Tensor  # (*batch, min(n, p), p): the combinations, or zeros, for columns of length one
    lengths: Tensor  # (*batch, 1, p)
    logdet: Tensor  # (*batch,): log|H'H|, without the combinations that are zero

    @staticmethod
    def of(columns: Tensor) -> Span:
        """For columns `(*batch, n, p)`. Cost: O(n p^2)."""
        triangle = torch.linalg.qr(columns.double(), mode="r").R
        lengths = torch.linalg.vector_norm(triangle, dim=-2, keepdim=True)
        lengths = lengths.where(lengths > 0, 1.0)
        _, singular_values, directions = torch.linalg.svd(triangle / lengths, full_matrices=False)
        # A combination that is kept has at least a third of its digits.
        is_kept = singular_values > torch.finfo(columns.dtype).eps ** (2 / 3)
        change = (directions / lengths).mT * singular_values.reciprocal().where(is_kept, 0.0).unsqueeze(-2)
        if is_kept.all() and directions.shape[-1] == directions.shape[-2]:
            # Rotating back keeps orthogonal columns apart, such as those of outputs in different units.
            change = change @ directions
        logdet = 2 * (singular_values.where(is_kept, 1.0).log().sum(-1) + lengths.log().sum((-2, -1)))
        return Span(change, directions * is_kept.unsqueeze(-1), lengths, logdet)

    def undetermined(self, change: Tensor) -> Tensor:
        """Which entries of `change @ coefficients` can move while the trend at every row stays put."""
        rounding = torch.finfo(change.dtype).eps ** 0.5
        idle = identity_like(self.directions) - self.directions.mT @ self.directions
        idle = (idle.where(idle.abs() > rounding, 0.0) / self.lengths.mT).to(change)
        return ((change @ idle).abs() > rounding * (change.abs() @ idle.abs())).any(-1)


def orthonormalizer(columns: Tensor) -> Tensor:
    """A float64 matrix T such that each column of `columns @ T` is zero or of an orthonormal set."""
    return Span.of(columns).to_orthonormal


def find_basis_mean(model: torch.nn.Module) -> BasisMean | None:
    """The one `BasisMean` of a model, if it has any."""
    found = [module for module in model.modules() if isinstance(module, BasisMean)]
    if len(found) > 1:
        raise ValueError("Only one BasisMean can be profiled. Join the columns in one basis function.")
    return found[0] if found else None
