"""Information criteria, which compare fits of different models to the same rows."""

from math import log

from gpytorch.models import ExactGP
from torch.nn import Module

from gpyx.bridge.means import find_basis_mean


def information_criteria(model: ExactGP, log_likelihood: float, restricted: bool) -> dict[str, float]:
    """Akaike's and Schwarz's, for a model whose likelihood has just been evaluated.

    They count the trainable parameters and the trend's coefficients. REML sees that many fewer rows.
    """
    mean = find_basis_mean(model)
    rank = 0 if mean is None else mean.rank
    count = rank + sum(map(_num_estimated, model.modules()))
    num_rows = max(model.train_targets.numel() - restricted * rank, 1)
    return {"aic": 2 * count - 2 * log_likelihood, "bic": log(num_rows) * count - 2 * log_likelihood}


def _num_estimated(module: Module) -> int:
    """An RVM's prior has a precision for every candidate, of which only the `active` ones are estimated."""
    active = dict(module.named_buffers(recurse=False)).get("active")
    trainable = [part for part in module.parameters(recurse=False) if part.requires_grad]
    return sum(part.numel() if active is None else int(active.sum()) for part in trainable)
