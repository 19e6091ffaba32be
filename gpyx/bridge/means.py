"""A linear trend whose coefficients are solved for instead of learned by gradient steps."""

from collections.abc import Callable
from typing import Any

import torch
from gpytorch.means import Mean
from linear_operator import LinearOperator
from torch import Tensor

from gpyx.guards.checks import require_choice, require_finite
from gpyx.linalg.operator import inv_gram_logdet

_DEGREES = {"none": -1, "constant": 0, "linear": 1, "quadratic": 2}


class BasisMean(Mean):
    """The mean h(x) @ beta. `ProfiledMarginalLogLikelihood` sets `beta` by generalised least squares.

    Polynomials are evaluated about the middle of the data, so inputs with a large offset keep their
    digits. `beta` and `beta_covariance` refer to the plain columns all the same.

    Args:
        basis: `"none"`, `"constant"`, `"linear"` (1, x), `"quadratic"` (1, x, x^2), or a function from
            inputs `(*batch, n, d)` to columns `(*batch, n, p)`.
        input_size: d. Optional; it gives `beta` its length before the first evaluation.
    """

    coefficients: Tensor
    coefficient_covariance: Tensor
    origin: Tensor

    def __init__(self, basis: str | Callable[[Tensor], Tensor], input_size: int | None = None) -> None:
        super().__init__()
        if not callable(basis):
            require_choice(basis, "basis", list(_DEGREES))
        self.basis = basis
        self._degree = -1 if callable(basis) else _DEGREES[basis]
        size = 0 if self._degree < 0 else 1 + self._degree * (input_size or 0)
        self.register_buffer("origin", torch.zeros(1))
        self.register_buffer("coefficients", torch.zeros(size))
        self.register_buffer("coefficient_covariance", torch.zeros(size, size))
        self._last_evaluation: tuple[Tensor, Tensor] | None = None

    @property
    def beta(self) -> Tensor:
        """The coefficients, `(*batch, p)`."""
        return (self._to_plain_columns() @ self.coefficients.unsqueeze(-1)).squeeze(-1)

    @beta.setter
    def beta(self, value: Tensor) -> None:
        self.coefficients = torch.as_tensor(value, dtype=self.origin.dtype, device=self.origin.device).clone()
        self.coefficient_covariance = self.coefficients.diag_embed() * 0
        self.origin = self.origin.new_zeros(1)

    @property
    def beta_covariance(self) -> Tensor:
        """The covariance of the estimate of `beta` at the current hyperparameters, `(*batch, p, p)`."""
        change = self._to_plain_columns()
        return change @ self.coefficient_covariance @ change.mT

    def columns(self, x: Tensor) -> Tensor:
        """The columns, `(*batch, n, p)`, that `coefficients` multiply."""
        if callable(self.basis):
            return (
                torch.as_tensor(self.basis(x)).to(x).reshape(*x.shape[:-1], -1 if x.numel() else self._size)
            )
        if self._degree < 1:
            return x.new_ones(*x.shape[:-1], self._degree + 1)
        centred = x - self.origin.unsqueeze(-2)
        powers = [centred**power for power in range(1, self._degree + 1)]
        return torch.cat([torch.ones_like(centred[..., :1]), *powers], -1)

    def forward(self, x: Tensor) -> Tensor:
        if self.coefficients.any():
            mean = (self.columns(x) @ self.coefficients.unsqueeze(-1)).squeeze(-1)
        else:
            mean = x.new_zeros(x.shape[:-1])
        # The marginal likelihood sees only the model's output, and x may be the features of a network.
        self._last_evaluation = (x, mean)
        return mean

    def profile(self, covariance: LinearOperator, residuals: Tensor) -> tuple[Tensor, Tensor]:
        """Set `beta` to its best value at the inputs of the latest call.

        Args:
            covariance: Of the targets, `(*batch, n, n)`.
            residuals: The targets less a model mean that includes the latest call's result, `(*batch, n)`.

        Returns:
            The quadratic form of the new residuals, and the log-determinant; both `(*batch,)`.
        """
        columns, old_mean = self.latest_design(residuals.shape[-1])
        quadratic, logdet, self.coefficients, self.coefficient_covariance = generalised_least_squares(
            covariance, columns, residuals + old_mean
        )
        return quadratic, logdet

    def latest_design(self, num_rows: int) -> tuple[Tensor, Tensor]:
        """The columns and the result of the latest call. It moves the origin, so set `coefficients` next."""
        if self._last_evaluation is None or self._last_evaluation[1].shape[-1] != num_rows:
            raise ValueError("Call the model on its training inputs just before the marginal likelihood.")
        x, old_mean = self._last_evaluation
        if self._degree > 0:
            self.origin = (x.detach().amin(-2) + x.detach().amax(-2)) / 2
        columns = self.columns(x)
        require_finite(columns, "the basis columns")
        return columns, old_mean

    @property
    def _size(self) -> int:
        return self.coefficients.shape[-1]

    def _to_plain_columns(self) -> Tensor:
        """The matrix that expands powers of (x - origin) into powers of x."""
        size = self._size
        change = self.origin.new_ones(*self.origin.shape[:-1], size).diag_embed()
        if self._degree > 0:
            d = (size - 1) // self._degree
            change[..., 0, 1 : d + 1] = -self.origin
            if self._degree == 2:
                change[..., 0, d + 1 :] = self.origin**2
                change[..., 1 : d + 1, d + 1 :].diagonal(dim1=-2, dim2=-1).copy_(-2 * self.origin)
        return change

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # The buffers take their shapes from the data, which a fresh module has not seen.
        for name, buffer in self.named_buffers(recurse=False):
            if prefix + name in state_dict:
                setattr(self, name, buffer.new_empty(state_dict[prefix + name].shape))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_last_evaluation": None}


def generalised_least_squares(
    covariance: LinearOperator, columns: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Minimise `r @ inv(covariance) @ r` over `r = targets - columns @ beta`, with one pass of the operator.

    Collinear columns give the fit of the reduced basis. Cost: the operator's for p + 1 columns, and O(n p^2).

    Returns:
        The minimum and the log-determinant, both differentiable; beta and its covariance, both detached.
    """
    require_finite(targets.unsqueeze(-1), "the targets", "Drop that row.")
    # Orthonormal columns and least-squares residuals keep the Gram matrix free of cancellation.
    to_orthonormal = orthonormalizer(columns.detach())
    orthonormal = columns.double() @ to_orthonormal
    wide_targets = targets.double().unsqueeze(-1)
    ordinary = (orthonormal.mT @ wide_targets).detach()
    residuals = wide_targets - orthonormal @ ordinary
    stacked = torch.cat([orthonormal.expand(*residuals.shape[:-1], -1), residuals], -1)
    gram, logdet = inv_gram_logdet(covariance, stacked.to(targets.dtype))

    gram = gram.double()
    with torch.no_grad():
        is_dropped = ~to_orthonormal.any(-2)
        step_covariance = torch.linalg.inv(gram[..., :-1, :-1] + is_dropped.diag_embed())
        step = step_covariance @ gram[..., :-1, -1:]
    # The derivative by beta is zero at the minimum, so holding the step fixed loses no gradient.
    combination = torch.cat([-step, torch.ones_like(gram[..., :1, :1])], -2)
    minimum = (combination.mT @ gram @ combination)[..., 0, 0]
    beta = (to_orthonormal @ (ordinary + step)).squeeze(-1)
    beta_covariance = to_orthonormal @ step_covariance @ to_orthonormal.mT
    return minimum.to(targets), logdet, beta.to(targets), beta_covariance.to(targets)


def orthonormalizer(columns: Tensor) -> Tensor:
    """A float64 matrix T such that each column of `columns @ T` is zero or of an orthonormal set."""
    triangle = torch.linalg.qr(columns.double(), mode="r").R
    norms = torch.linalg.vector_norm(triangle, dim=-2, keepdim=True)
    norms = norms.where(norms > 0, 1.0)
    _, singular_values, directions = torch.linalg.svd(triangle / norms, full_matrices=False)
    is_kept = singular_values > torch.finfo(columns.dtype).eps ** (2 / 3)
    change = (directions / norms).mT * singular_values.reciprocal().where(is_kept, 0.0).unsqueeze(-2)
    # Rotating back keeps columns that were orthogonal apart, such as those of outputs in different units.
    return change @ directions if is_kept.all() and directions.shape[-1] == directions.shape[-2] else change


def find_basis_mean(model: torch.nn.Module) -> BasisMean | None:
    """The one `BasisMean` of a model, if it has any."""
    found = [module for module in model.modules() if isinstance(module, BasisMean)]
    if len(found) > 1:
        raise ValueError("Only one BasisMean can be profiled. Join the columns in one basis function.")
    return found[0] if found else None
