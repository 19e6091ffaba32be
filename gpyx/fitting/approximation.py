"""`approximation_error`: how far a model is from the exact GP with the same parameters."""

from typing import Any

import torch
from gpytorch.models import ExactGP

from gpyx.bridge.wrapper import NO_ERROR_ESTIMATE, ApproximationKernel
from gpyx.parallel.ranks import unsharded


@torch.no_grad()
def approximation_error(model: ExactGP) -> float:
    """The Kullback-Leibler divergence of the model's likelihood from the exact GP's, in nats a row.

    It is estimated on sampled rows, and needs no targets. Below 0.01 the two hardly differ. For a batch it
    is the members' mean. The variants on latent values get the figure of the response variant on their graph.

    Args:
        model: A ready-made model or an `ExactGP`, with a `VecchiaKernel`.
    """
    inputs = model.train_inputs
    with unsharded():
        prior = model.forward(*inputs)
        kernel: Any = getattr(prior.lazy_covariance_matrix.evaluate_kernel(), "kernel", None)
        if not isinstance(kernel, ApproximationKernel):
            raise TypeError(NO_ERROR_ESTIMATE)
        strategy = kernel.prediction_strategy(inputs, prior, model.train_targets, model.likelihood)
        return strategy.kernel.approximation_error(*strategy.training_data[:3])
