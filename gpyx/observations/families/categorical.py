"""One of several classes, each of which has a latent function."""

import torch
from torch import Tensor, distributions
from torch.quasirandom import SobolEngine

from gpyx.observations.families.base import Expected, Observable

FITTING_NODES = 64
PREDICTION_NODES = 512
"""With so many, the average of a softmax is within about 0.01."""

_ENTRIES_AT_ONCE = 2**16
_TAIL = 1e-9  # the nodes stay this far from the probabilities 0 and 1, whose quantiles are infinite


class Categorical(Observable):
    """The classes have the probabilities softmax(f). f and y are `(classes, n)`, and y marks one with a 1."""

    values = "class numbers from 0 up"

    def distribution(self, latent: Tensor) -> distributions.Distribution:
        return distributions.Categorical(logits=latent.mT, validate_args=False)

    def expected(self, y: Tensor, mean: Tensor, sd: Tensor) -> Expected:
        """The classes' latent values are independent. A row's log density is entered under its class."""
        nodes = normal_nodes(len(y), max(FITTING_NODES, 4 * len(y))).to(y)
        # With second moments that are exact, so are the weights as the deviations go to zero.
        nodes = _whitened(nodes).unsqueeze(1)
        logs = (mean.unsqueeze(-1) + sd.unsqueeze(-1) * nodes).log_softmax(0)
        probabilities = logs.exp()
        # By Stein's lemma this is the average of p (1 - p), but it stays smooth where p is all but a step.
        weight = (probabilities * nodes).mean(-1) / sd
        return Expected(y * logs.mean(-1), y - probabilities.mean(-1), weight)

    def predictive_mean(self, mean: Tensor, variance: Tensor) -> Tensor:
        """The probabilities, `(*batch, classes, t)`, when the latent values are independent and normal."""
        sd, total = variance.sqrt(), torch.zeros_like(mean)
        nodes = normal_nodes(mean.shape[-2], PREDICTION_NODES).to(mean).T[..., None]
        for some in nodes.split(1 + _ENTRIES_AT_ONCE // max(mean.numel(), 1)):
            total = total + (mean.unsqueeze(-3) + sd.unsqueeze(-3) * some).softmax(-2).sum(-3)
        return total / PREDICTION_NODES

    def predictive_variance(self, mean: Tensor, variance: Tensor) -> Tensor:
        """That of the indicator of each class."""
        probabilities = self.predictive_mean(mean, variance)
        return probabilities * (1 - probabilities)

    def is_possible(self, y: Tensor) -> Tensor:
        return (y >= 0) & (y % 1 == 0)

    def rough_latent(self, y: Tensor) -> Tensor:
        return y - y.mean(0)


def normal_nodes(dimensions: int, count: int) -> Tensor:
    """Quasi-random standard normal points in opposite pairs, `(dimensions, count)`, always the same."""
    uniform = SobolEngine(dimensions, scramble=True, seed=0).draw(count // 2, dtype=torch.float64)
    nodes = torch.special.ndtri(uniform.clamp(_TAIL, 1 - _TAIL)).mT
    return torch.cat([nodes, -nodes], 1)


def _whitened(nodes: Tensor) -> Tensor:
    left, _, right = torch.linalg.svd(nodes, full_matrices=False)
    return left @ right * nodes.shape[-1] ** 0.5
