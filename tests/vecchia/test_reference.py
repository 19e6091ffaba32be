"""The response variant against GpGp."""

import pytest
import torch

import gpyx
from tests.support import StockGP, assert_covariance_near, assert_near, load_reference, log_likelihood
from tests.vecchia.oracles import reference_kernel

CASES = ["gpgp_matern05", "gpgp_matern15", "gpgp_matern25", "gpgp_matern08", "gpgp_ard"]


def gpgp_model(case, neighbors, mean=None):
    kernel = gpyx.VecchiaKernel(reference_kernel(case), ordering=case["order"], neighbors=neighbors)
    return StockGP(case["x"], case["y"], kernel, mean=mean, noise=float(case["noise"]))


def grouped_neighbors(case):
    points = case["group_points"][case["group"]]
    return points.where(points < torch.arange(len(points))[:, None], -1)


@pytest.mark.parametrize("name", CASES)
def test_likelihood_and_factor(name, backend):
    case = load_reference(name)
    model = gpgp_model(case, case["neighbors"])
    assert_near(log_likelihood(model), case["loglik_zero_mean"], 1e-8)
    operator = model.likelihood(model(case["x"])).lazy_covariance_matrix
    assert_near(operator.weights[operator.handle.plans[0].slots[case["order"]]], case["inv_chol"], 1e-8)


@pytest.mark.parametrize(("name", "prefix"), [(name, "") for name in CASES] + [("gpgp_matern15", "grouped_")])
def test_profiled_likelihood_trend_and_gradient(name, prefix, backend):
    case = load_reference(name)
    neighbors = grouped_neighbors(case) if prefix else case["neighbors"]
    model = gpgp_model(case, neighbors, gpyx.BasisMean(lambda x: case["design"]))
    scaled = model.covar_module.base_kernel
    owners = {"outputscale": scaled, "lengthscale": scaled.base_kernel, "noise": model.likelihood.noise_covar}
    if "grad_nu" in case:
        owners["nu"] = scaled.base_kernel.requires_grad_()
    value = log_likelihood(model, gpyx.ProfiledMarginalLogLikelihood)
    value.backward()
    by_value = {}
    for key, owner in owners.items():
        raw = getattr(owner, f"raw_{key}")
        by_value[key] = (raw.grad / torch.autograd.grad(getattr(owner, key).sum(), raw)[0]).flatten()
    if "grad_nu" in case:
        assert abs(by_value.pop("nu") - case["grad_nu"]) < 1e-3
    assert_near(value, case[prefix + "loglik_profile"], 1e-8)
    assert_near(model.mean_module.beta, case[prefix + "beta"], 1e-8)
    assert_covariance_near(model.mean_module.beta_covariance, case[prefix + "beta_cov"], 1e-8)
    assert_near(torch.cat(list(by_value.values())), case[prefix + "grad"], 1e-8)


def test_nearest_neighbors_follow_the_lengthscales():
    case = load_reference("gpgp_ard")
    kernel = gpyx.VecchiaKernel(reference_kernel(case), 10, ordering=case["order"], neighbors="nearest")
    model = StockGP(case["x"], case["y"], kernel, noise=float(case["noise"]))
    assert_near(log_likelihood(model), case["loglik_zero_mean"], 1e-8)
