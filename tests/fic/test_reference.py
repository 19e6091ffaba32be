"""Outputs of GPy 1.16.1 (FITC) and GPBoost 1.8.0 (`gp_approx="fitc"`) on synthetic data."""

import pytest
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel

from gpyx.bridge.means import BasisMean
from gpyx.bridge.mlls import ProfiledMarginalLogLikelihood
from gpyx.fic.kernel import FICKernel
from gpyx.fitting.fit import fit
from gpyx.models.fic_gp import FICGP
from tests.support import StockGP, assert_each_near, assert_near, load_reference, log_likelihood

pytestmark = pytest.mark.parametrize("name", ["rbf", "matern52"])


def base_kernel(case):
    shape = {"rbf": RBFKernel, "matern52": MaternKernel}[case["kernel"]]
    kernel = ScaleKernel(shape(ard_num_dims=3 if case["lengthscale"].numel() == 3 else None)).double()
    kernel.outputscale, kernel.base_kernel.lengthscale = case["outputscale"], case["lengthscale"]
    return kernel


def dense_variance(case, jitter):
    """Of FIC's latent prediction, with a relative jitter on the inducing points' variances."""
    base, z, prior = base_kernel(case), case["inducing_points"], case["outputscale"]
    inverse = base(z).add_jitter(jitter * prior.item()).to_dense().inverse()
    train, test = (base(case[key], z).to_dense() for key in ("x_train", "x_test"))
    low_rank, cross = train @ inverse @ train.mT, test @ inverse @ train.mT
    matrix = low_rank + (prior - low_rank.diagonal() + case["noise"]).diag()
    return prior - (cross @ matrix.inverse() @ cross.mT).diagonal()


def test_gpy(name, device):
    case = load_reference(f"fic_gpy_{name}")
    base = base_kernel(case)
    kernel = FICKernel(base, case["inducing_points"], learn_inducing_points=True)
    model = StockGP(case["x_train"], case["y_train"], kernel, noise=case["noise"].item()).to(device)
    value = log_likelihood(model)
    value.backward()
    assert_near(value, case["log_marginal_likelihood"])
    assert_near(kernel.inducing_points.grad, case["grad_inducing_points"])
    for key, raw in [
        ("outputscale", base.raw_outputscale),
        ("lengthscale", base.base_kernel.raw_lengthscale),
        ("noise", model.likelihood.raw_noise),
    ]:
        expected = case[f"grad_{key}"]
        assert_near((raw.grad / raw.sigmoid()).view_as(expected), expected)
    prediction = model.eval()(case["x_test"].to(device))
    assert_near(prediction.mean, case["pred_mean"])
    assert_each_near(prediction.variance, case["pred_var"])


def test_gpboost_with_a_profiled_trend(name):
    case = load_reference(f"fic_gpboost_{name}")
    kernel = FICKernel(base_kernel(case), case["inducing_points"])
    model = StockGP(
        case["x_train"], case["y_train"], kernel, mean=BasisMean("linear"), noise=case["noise"].item()
    )
    # GPBoost always adds a jitter, which accounts for the tolerance.
    assert_near(log_likelihood(model, ProfiledMarginalLogLikelihood), case["log_marginal_likelihood"], 5e-5)
    assert_near(model.mean_module.beta, case["beta"], 5e-5)
    prediction = model.eval()(case["x_test"])
    assert_near(prediction.mean, case["pred_mean"], 5e-5)
    assert_each_near(prediction.variance, dense_variance(case, jitter=0))
    assert_each_near(dense_variance(case, jitter=1e-6), case["pred_var"], 1e-5)


def test_fit_finds_the_optimum_of_gpboost(name):
    case = load_reference(f"fic_gpboost_{name}")
    base = ScaleKernel({"rbf": RBFKernel, "matern52": MaternKernel}[name]())
    model = FICGP(case["x_train"], case["y_train"], base, basis="linear", active_set=case["inducing_index"])
    result = fit(model, tolerance=1e-5)
    assert result.converged
    assert result.log_likelihood == pytest.approx(case["fitted_log_marginal_likelihood"].item(), rel=1e-4)
    for key, value in [
        ("outputscale", base.outputscale),
        ("lengthscale", base.base_kernel.lengthscale),
        ("noise", model.noise),
        ("beta", model.mean_module.beta),
    ]:
        assert_near(value.flatten(), case[f"fitted_{key}"].flatten(), 1e-2)
