"""What `test_botorch.py` runs in a process of its own."""

import sys
from functools import partial

import gpytorch
import torch
from botorch.acquisition import qKnowledgeGradient, qLogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import MultiTaskGP, SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import draw_kernel_feature_paths, draw_matheron_paths, get_matheron_path_model
from botorch.utils.low_rank import sample_cached_cholesky
from botorch.utils.sampling import optimize_posterior_samples
from gpytorch.kernels import Kernel, MaternKernel, ScaleKernel
from gpytorch.mlls import ExactMarginalLogLikelihood

import gpyx
from tests.fic import dense
from tests.isolated import run_checks
from tests.support import (
    LargestTensor,
    assert_each_near,
    assert_near,
    log_likelihood,
    wave,
)
from tests.test_botorch import CHECKS


class DenseFIC(Kernel):
    """FIC among the training rows `x`, and the base kernel among any others."""

    def __init__(self, kernel, x):
        super().__init__()
        self.base, self.z, self.x = kernel.base_kernel, kernel.inducing_points, x

    def forward(self, x1, x2, diag=False, **params):
        if diag:
            return self.base(x1, diag=True)
        is_same = (x1.unsqueeze(-2) == x2.unsqueeze(-3)).all(-1)
        left, right = (torch.isin(x[..., 0], self.x[:, 0]) for x in (x1, x2))
        is_low_rank = (left.unsqueeze(-1) | right.unsqueeze(-2)) & ~is_same
        return dense.nystrom(self.base, self.z, x1, x2).where(is_low_rank, self.base(x1, x2).to_dense())


def matern():
    kernel = ScaleKernel(MaternKernel(2.5, ard_num_dims=2)).double()
    kernel.base_kernel.lengthscale = torch.tensor([0.35, 0.5])
    return kernel


def vecchia(num_neighbors=10, **options):
    return gpyx.VecchiaKernel(matern(), num_neighbors, **options)


def fic():
    return gpyx.FICKernel(matern(), wave(12, seed=1)[0])


def single_task(kernel, data=None, **options):
    x, y = data or wave(300)
    model = SingleTaskGP(x, y.unsqueeze(-1), covar_module=kernel, **options)
    model.likelihood.noise = 0.04
    return model.eval()


def sampler(size=4):
    return SobolQMCNormalSampler(torch.Size([size]), seed=0)


def acquisitions(model):
    baseline = wave(20, seed=4)[0]
    return [
        qLogExpectedImprovement(model, best_f=0.5, sampler=sampler()),
        qLogNoisyExpectedImprovement(model, baseline, sampler=sampler(), prune_baseline=False),
        qKnowledgeGradient(model, num_fantasies=4, sampler=sampler()),
    ]


def assert_same_acquisitions(model, twin):
    candidates = wave(18, seed=3)[0].view(3, 6, 2).requires_grad_()
    for ours, theirs in zip(acquisitions(model), acquisitions(twin), strict=True):
        dense.assert_same_with_gradients(ours(candidates), theirs(candidates), [candidates], 1e-5)
    new = candidates[0].detach(), torch.randn(6, 1).double()
    means = [each.condition_on_observations(*new).posterior(candidates[1]).mean for each in (model, twin)]
    assert_near(*means, 1e-7)


def import_changes_no_ready_made_model():
    (x, y), new_x = wave(200), wave(600, seed=1)[0]

    def results(model):
        value, prediction = gpyx.fit(model).log_likelihood, model.predict(new_x)
        torch.manual_seed(0)
        return value, prediction.mean, prediction.variance, prediction.sample(2)

    builders = [
        lambda: gpyx.VecchiaGP(x, y, num_neighbors=8),
        lambda: gpyx.FICGP(x, y, num_inducing=10),
        lambda: gpyx.RVM(x, y, learn_kernel=False),
    ]
    for build in builders:
        with gpytorch.settings.fast_computations(True, True, True):
            expected = results(build())
        for ours, theirs in zip(results(build()), expected, strict=True):
            assert_near(ours, theirs)


def stock_mll_is_not_dense():
    for kernel in vecchia(neighbors="nearest"), ScaleKernel(fic()):
        model = single_task(kernel, wave(1000))
        with LargestTensor() as largest:
            value = log_likelihood(model)
        assert largest.elements < 1000**2 / 10
        assert_near(log_likelihood(model, gpyx.ProfiledMarginalLogLikelihood), value)


def fic_equals_its_dense_kernel():
    kernel, candidates = fic(), wave(18, seed=3)[0].view(3, 6, 2).requires_grad_()
    models = single_task(kernel), single_task(DenseFIC(kernel, wave(300)[0]))
    # A fantasy makes training rows of candidates, which the dense kernel cannot know.
    for ours, theirs in zip(*(acquisitions(model)[:2] for model in models), strict=True):
        dense.assert_same_with_gradients(ours(candidates), theirs(candidates), [candidates], 1e-5)
    assert torch.autograd.gradcheck(acquisitions(models[0])[2], candidates, fast_mode=True)


def vecchia_with_all_neighbours_is_exact():
    assert_same_acquisitions(single_task(vecchia(60), wave(40)), single_task(matern(), wave(40)))


def vecchia_is_near_the_exact_gp():
    x = wave(80, seed=2)[0]
    ours, exact = (single_task(kernel).posterior(x).distribution for kernel in (vecchia(30), matern()))
    assert ((ours.mean - exact.mean) / exact.stddev).square().mean().sqrt() < 0.15
    assert_each_near(ours.variance, exact.variance, 0.05)
    assert_near(ours.covariance_matrix, exact.covariance_matrix, 0.05)


def cached_baseline_factor_fits_the_joint_posterior():
    """On both sides of the size at which Vecchia's covariance turns sparse, and for every variant."""
    cases = [(vecchia(), size) for size in (5, 40, 511, 600)]
    cases += [(vecchia(variant="latent"), 600), (vecchia(variant="sgv"), 40), (fic(), 40)]
    candidates = torch.rand(2, 3, 2, dtype=torch.float64)
    for kernel, size in cases:
        # BoTorch's own outcome transform would hide our operator's root behind a dense factorisation.
        model, baseline = single_task(kernel, outcome_transform=None), wave(size, seed=4)[0]
        alone = model.posterior(baseline).distribution
        root = alone.lazy_covariance_matrix.root_decomposition().root.to_dense()
        joint = model.posterior(torch.cat([baseline.expand(2, -1, -1), candidates], 1))
        assert_near(root, torch.linalg.cholesky(joint.distribution.covariance_matrix[1])[:size, :size], 1e-7)
        assert_near(alone.mean, joint.mean[1, :size, 0])
        normal = torch.randn(4, 1, size + 3, dtype=torch.float64)
        shape = normal.shape[:1]
        cached = sample_cached_cholesky(joint, root, 3, normal, shape)
        assert_near(
            cached, joint.rsample_from_base_samples(shape, normal.repeat(1, 2, 1))[..., size:, :], 1e-7
        )


def gradients_by_the_candidates():
    """Against differences. The first two sets are equal, and each must still get its own gradient."""
    candidates = torch.rand(1, 2, 2, dtype=torch.float64).repeat(2, 1, 1).requires_grad_()
    plain = single_task(vecchia(), outcome_transform=None)
    large = qLogNoisyExpectedImprovement(plain, wave(520, seed=4)[0], sampler(), prune_baseline=False)
    for acquisition in [*acquisitions(single_task(vecchia()))[:2], large]:
        (gradient,) = torch.autograd.grad(acquisition(candidates).sum(), candidates)
        move = 1e-6 * torch.randn_like(candidates)
        with torch.no_grad():
            change = acquisition(candidates + move) - acquisition(candidates - move)
        assert_near((gradient * move).sum((1, 2)), change / 2, 1e-4)


def vecchia_is_continuous():
    """Along a line on which many neighbours change, the gradients explain each small step.

    Neighbours that did not fade would leave jumps of half a standard deviation.
    """
    model = single_task(vecchia())
    line = torch.linspace(0.4, 0.5, 400, dtype=torch.float64, requires_grad=True)
    points = torch.stack([line, torch.full_like(line, 0.3)], -1).unsqueeze(1)
    posterior = model.posterior(torch.cat([wave(25, seed=4)[0].expand(400, -1, -1), points], 1))
    for values in posterior.mean[:, -1, 0], posterior.variance[:, -1, 0].sqrt():
        (slopes,) = torch.autograd.grad(values.sum(), line, retain_graph=True)
        jumps = values.diff() - (slopes[1:] + slopes[:-1]) / 2 * line.diff()
        assert jumps.abs().max() < 0.01 * posterior.variance[:, -1].sqrt().min()


def replicates_do_not_fade():
    x = torch.tensor([[0.2, 0.2], [0.8, 0.8]], dtype=torch.float64)
    y = torch.tensor([1.0, -1.0]).double().repeat(50) + 0.01 * torch.randn(100)
    model = single_task(vecchia(), (x.repeat(50, 1), y))
    assert_near(model.posterior(x).mean[:, 0], x.new_tensor([1, -1]), 0.02)


def new_observations():
    (x, y), new_x = wave(300), wave(7, seed=2)[0]
    for kernel in vecchia(), vecchia(variant="sgv"), fic():
        whole = single_task(kernel, outcome_transform=None).posterior(new_x)
        model = single_task(kernel, (x[:-5], y[:-5]), outcome_transform=None)
        model.posterior(new_x)
        updated = model.condition_on_observations(x[-5:], y[-5:, None]).posterior(new_x)
        assert_near(updated.mean, whole.mean)
        assert_each_near(updated.variance, whole.variance)


def paths_have_the_posterior_moments():
    (x, y), new_x = wave(300), wave(30, seed=2)[0]
    subset = gpyx.FICKernel(matern(), wave(12, seed=1)[0], approximation="sr")
    sampler = partial(draw_kernel_feature_paths, num_features=4096)
    for kernel in vecchia(30, neighbors="nearest"), ScaleKernel(fic()), subset:
        model = single_task(kernel, (3 * x, 5 * y), input_transform=Normalize(2))
        with torch.no_grad():
            values = draw_matheron_paths(model, torch.Size([400]), sampler)(3 * new_x)
            posterior = model.posterior(3 * new_x).distribution
        assert ((values.mean(0) - posterior.mean) / posterior.stddev).abs().max() < 0.25
        assert_each_near(values.std(0), posterior.stddev, 0.2)


def paths_can_be_optimised():
    x, y = wave(3000)
    bounds = torch.tensor([[0.0, 0.0], [1.0, 1.0]]).double()
    for kernel in vecchia(neighbors="nearest"), fic():
        model = single_task(kernel, (x, y))
        with LargestTensor() as largest:
            paths = get_matheron_path_model(model, torch.Size([2]))
        assert largest.elements < 3000**2 / 2
        sets = wave(6, seed=1)[0].view(2, 3, 2)
        assert_near(paths(sets)[1], paths(sets[1])[1])
        best, _ = optimize_posterior_samples(paths, bounds, raw_samples=64, num_restarts=2)
        assert ((6 * best[:, 0]).sin() * (3 * best[:, 1]).cos() > 0.5).all()


def paths_of_several_outputs():
    (x, y), batch = wave(100), torch.Size([2])
    kernel = ScaleKernel(gpyx.VecchiaKernel(MaternKernel()), batch_shape=batch)
    model = SingleTaskGP(x, torch.stack([y, -3 * y], -1), covar_module=kernel).eval()
    values, posterior = get_matheron_path_model(model)(x[:5] / 2), model.posterior(x[:5] / 2)
    assert values.shape == (5, 2)
    assert ((values - posterior.mean).abs() < 4 * posterior.variance.sqrt()).all()


def multitask_gp_is_exact_in_the_limit():
    (x, y), new_x = wave(24), wave(4, seed=1)[0]
    rows = torch.cat([x, torch.arange(24).unsqueeze(-1) % 2], -1)
    for wrap in partial(gpyx.VecchiaKernel, num_neighbors=30), partial(gpyx.FICKernel, inducing_points=x):
        exact, model = (
            MultiTaskGP(rows, y.unsqueeze(-1), -1, covar_module=kernel)
            for kernel in (matern(), wrap(matern()))
        )
        model.covar_module.kernels[1].load_state_dict(exact.covar_module.kernels[1].state_dict())
        losses = [
            ExactMarginalLogLikelihood(each.likelihood, each)(each(rows), each.train_targets, rows)
            for each in (model, exact)
        ]
        assert_near(*losses, 1e-6)
        ours, theirs = (each.posterior(new_x.view(2, 2, 2)).distribution for each in (model, exact))
        assert_near(ours.mean, theirs.mean, 1e-6)
        assert_near(ours.variance, theirs.variance, 1e-6)


def fit_and_optimise():
    x, y = wave(1000)
    bounds = torch.tensor([[0.0, 0.0], [1.0, 1.0]]).double()
    for kernel in vecchia(neighbors="nearest"), fic():
        model = single_task(kernel, (x, y))
        with LargestTensor() as largest:
            fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        assert largest.elements < 1000**2 / 10
        for acquisition in qLogExpectedImprovement(model, 0.8), qLogNoisyExpectedImprovement(model, x):
            best, _ = optimize_acqf(acquisition, bounds, q=1, num_restarts=2, raw_samples=32)
            assert (6 * best[0, 0]).sin() * (3 * best[0, 1]).cos() > 0.5


if __name__ == "__main__":
    run_checks({name: globals()[name] for name in CHECKS}, sys.argv[1])
