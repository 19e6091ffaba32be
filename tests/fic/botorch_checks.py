"""BoTorch with FIC against BoTorch with the same covariance as a dense kernel. Run as a script."""

import torch
from botorch.acquisition import qKnowledgeGradient, qLogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.kernels import Kernel

from gpyx.fic.kernel import FICKernel
from gpyx.mlls import ProfiledMarginalLogLikelihood
from tests.fic import dense
from tests.support import LargestTensor, assert_near, wave


class DenseFIC(Kernel):
    """Right while no two rows coincide."""

    def __init__(self, kernel):
        super().__init__()
        self.base, self.z = kernel.base_kernel, kernel.inducing_points

    def forward(self, x1, x2, diag=False, **params):
        low_rank = dense.nystrom(self.base, self.z, x1, x2)
        is_same = (x1.unsqueeze(-2) == x2.unsqueeze(-3)).all(-1)
        return self.base(x1, diag=True) if diag else low_rank.where(~is_same, self.base.outputscale)


def acquisitions(model):
    def sampler():
        return SobolQMCNormalSampler(torch.Size([4]), seed=0)

    baseline = wave(20, seed=4)[0]
    return [
        qLogExpectedImprovement(model, best_f=0.5, sampler=sampler()),
        qLogNoisyExpectedImprovement(model, baseline, sampler=sampler(), prune_baseline=False),
        qKnowledgeGradient(model, num_fantasies=4, sampler=sampler()),
    ]


def main():
    torch.manual_seed(5)
    x, y = wave(300)
    kernel = FICKernel(dense.matern(), wave(12, seed=1)[0])
    model = SingleTaskGP(x, y.unsqueeze(-1), covar_module=kernel)
    with LargestTensor() as largest:
        fit_gpytorch_mll(ProfiledMarginalLogLikelihood(model.likelihood, model))
    assert largest.elements < 300**2 / 10
    twin = SingleTaskGP(
        x,
        y.unsqueeze(-1),
        covar_module=DenseFIC(kernel),
        likelihood=model.likelihood,
        mean_module=model.mean_module,
    ).eval()

    candidates = torch.rand(3, 6, 2, dtype=torch.float64, requires_grad=True)
    for ours, theirs in zip(acquisitions(model), acquisitions(twin), strict=True):
        dense.assert_same_with_gradients(ours(candidates), theirs(candidates), [candidates], 1e-5)

    new = candidates[0].detach(), torch.randn(6, 1).double()
    means = [each.condition_on_observations(*new).posterior(candidates[1]).mean for each in (model, twin)]
    assert_near(*means, 1e-7)

    bounds = torch.tensor([[0.0, 0.0], [1.0, 1.0]]).double()
    for acquisition in (acquisitions(model)[0], qLogNoisyExpectedImprovement(model, x)):
        best, _ = optimize_acqf(acquisition, bounds, q=1, num_restarts=2, raw_samples=32)
        assert (6 * best[0, 0]).sin() * (3 * best[0, 1]).cos() > 0.5


if __name__ == "__main__":
    main()
