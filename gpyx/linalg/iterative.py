"""linear_operator's conjugate gradients, with the options that gpyx needs."""

from collections.abc import Callable

from linear_operator.utils import linear_cg
from torch import Tensor

MAX_STEPS = 500


def conjugate_gradients(product: Callable[[Tensor], Tensor], columns: Tensor, tolerance: float) -> Tensor:
    """Solve `product(z) = columns`, `(n, k)`, until the residuals' mean relative length is `tolerance`."""
    # The solver's own guard against division by zero is too large for a small residual.
    return linear_cg(product, columns, tolerance=tolerance, max_iter=MAX_STEPS, eps=1e-100)
