"""What the three kernels promise in a stock `ExactGP`: right, or refused with the way out."""

import gpytorch
import pytest
import torch
from gpytorch import kernels
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from linear_operator import operators

import gpyx
from tests.support import StockGP, assert_each_near, assert_near, log_likelihood, wave
from tests.vecchia.oracles import log_density, matern

WRAPPERS = {
    "response": lambda base, x: gpyx.VecchiaKernel(base, 4),
    "sgv": lambda base, x: gpyx.VecchiaKernel(base, 4, variant="sgv"),
    "latent": lambda base, x: gpyx.VecchiaKernel(base, 4, variant="latent"),
    "mra": lambda base, x: gpyx.VecchiaKernel(base, 6, neighbors="mra", variant="latent"),
    "fic": lambda base, x: gpyx.FICKernel(base, x[:6].clone()),
    "rvm": lambda base, x: gpyx.RVMKernel(base, x[:6].clone()),
}
X, Y = wave(30)
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
quick = hypothesis_settings(max_examples=12, deadline=None, derandomize=True)


@each_wrapper
@quick
@given(
    n=st.integers(1, 40), d=st.integers(1, 4), nu=st.sampled_from([0.5, 1.5, 2.5]), noise=st.floats(1e-3, 10)
)
def test_the_loss_is_the_density_of_its_own_covariance_and_variances_are_positive(wrap, n, d, nu, noise):
    x, y = wave(n, d, seed=n)
    model = StockGP(x, y, wrap(matern(nu), x), noise=noise)
    covariance = model.likelihood(model(x)).lazy_covariance_matrix.to_dense()
    assert_near(log_likelihood(model), log_density(covariance, y), 1e-7)
    assert (model.eval()(3 * wave(9, d, seed=99)[0] - 1).lazy_covariance_matrix.diagonal() > 0).all()


@each_wrapper
@quick
@given(power=st.integers(-6, 6), shift=st.floats(-1e5, 1e5))
def test_a_stationary_kernel_ignores_units_and_shifts(wrap, power, shift):
    x = (X + shift) * 10.0**power
    moved = StockGP(x, Y, wrap(matern(lengthscale=0.3 * 10.0**power), x))
    assert_near(log_likelihood(moved), log_likelihood(StockGP(X, Y, wrap(matern(), X))), 1e-6)


@each_wrapper
@pytest.mark.parametrize(
    "compose",
    [
        lambda kernel: kernel + kernels.RBFKernel(),
        lambda kernel: kernels.RBFKernel() + kernel,
        lambda kernel: kernel * kernels.RBFKernel(),
        lambda kernel: kernels.ScaleKernel(kernel) + kernels.RBFKernel(),
        lambda kernel: kernels.ScaleKernel(kernel) * kernels.RBFKernel(),
        lambda kernel: gpyx.VecchiaKernel(kernel),
    ],
)
def test_composing_outside_is_refused(wrap, compose):
    with pytest.raises(ValueError, match="Compose inside"):
        log_likelihood(StockGP(X, Y, compose(wrap(matern(), X))))


OUTPUT_ALGEBRA = {
    "mul": lambda ours, other: ours.mul(other),
    "mul second": lambda ours, other: other.mul(ours),
    "star second": lambda ours, other: other * ours,
    "tensor mul": lambda ours, other: other.to_dense() * ours,
    "torch.mul": lambda ours, other: torch.mul(ours, other.to_dense()),
    "evaluated mul": lambda ours, other: other.evaluate_kernel().mul(ours.evaluate_kernel()),
    "scaled mul": lambda ours, other: other.mul(2 * ours),
    "root mul": lambda ours, other: other.add_jitter().root_decomposition().mul(ours),
    "add": lambda ours, other: ours + other,
    "add second": lambda ours, other: other + ours,
    "evaluated add": lambda ours, other: other.evaluate_kernel() + ours,
    "add tensor": lambda ours, other: other.to_dense() + ours,
    "low rank": lambda ours, other: ours.add_low_rank(other.to_dense()[:, :2]),
    "matmul": lambda ours, other: other @ ours @ other,
    "kronecker": lambda ours, other: operators.KroneckerProductLinearOperator(ours, X.new_ones(1, 1)),
    "blocks": lambda ours, other: operators.BlockInterleavedLinearOperator(ours.unsqueeze(0)),
    "sum of a batch": lambda ours, other: ours.repeat(2, 1, 1).sum(0),
    "product of a batch": lambda ours, other: ours.repeat(2, 1, 1).prod(0),
}


class Combining(StockGP):
    def __init__(self, kernel, combine, other):
        super().__init__(X, Y, kernel)
        self.combine, self.other = combine, other.double()

    def forward(self, x):
        covariance = self.combine(self.covar_module(x), self.other(x))
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), covariance)


@pytest.mark.parametrize("name", ["response", "fic", "rvm"])
@pytest.mark.parametrize("combine", OUTPUT_ALGEBRA.values(), ids=OUTPUT_ALGEBRA)
@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.filterwarnings("ignore:A not p.d.")  # A product may factor the singular IndexKernel first.
def test_algebra_on_the_output_is_refused(name, combine, is_scaled):
    kernel = WRAPPERS[name](matern(), X)
    for other in kernels.RBFKernel(), kernels.ScaleKernel(kernels.IndexKernel(2, active_dims=[0])):
        model = Combining(kernels.ScaleKernel(kernel) if is_scaled else kernel, combine, other)
        with pytest.raises(ValueError, match="Compose inside"):
            log_likelihood(model)
        with pytest.raises(ValueError, match="Compose inside"):
            model.eval()(X[:3] / 2)


@each_wrapper
def test_a_multiple_of_the_output_keeps_the_approximation(wrap):
    doubled = kernels.ScaleKernel(wrap(matern(), X)).double()
    doubled.outputscale = X.new_tensor(2.0)
    model = Combining(wrap(matern(), X), lambda ours, other: 4 * ours / 2, kernels.RBFKernel())
    assert_near(log_likelihood(model), log_likelihood(StockGP(X, Y, doubled)))
    assert_near(model.eval()(X[:3] / 2).stddev, StockGP(X, Y, doubled).eval()(X[:3] / 2).stddev)


def test_all_algebra_of_a_noise_free_prior_is_that_of_the_approximation():
    prior = gpyx.VecchiaKernel(matern(0.5), 2).double()(X)
    covariance = prior.add_jitter(0.0).to_dense()
    assert_near(prior.inv_quad(Y), Y @ covariance.inverse() @ Y)
    assert_near(prior.cholesky().to_dense(), torch.linalg.cholesky(covariance))
    assert_near(prior.root_inv_decomposition().to_dense(), covariance.inverse())


@each_wrapper
def test_variational_models_and_outer_multitask_kernels_are_refused(wrap):
    class Variational(gpytorch.models.ApproximateGP):
        def __init__(self):
            distribution = gpytorch.variational.CholeskyVariationalDistribution(5)
            super().__init__(gpytorch.variational.VariationalStrategy(self, X[:5], distribution))
            self.covar_module = wrap(matern(), X)

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(0 * x[:, 0], self.covar_module(x))

    with pytest.raises(ValueError, match="Compose inside"):
        Variational().double()(X)
    with pytest.raises(ValueError, match="Compose inside"):
        kernels.MultitaskKernel(wrap(matern(), X), 2).double()(X).to_dense()


@each_wrapper
def test_missing_values_are_refused(wrap):
    row = torch.tensor([11])
    for x, y in (X.index_fill(0, row, torch.inf), Y), (X, Y.index_fill(0, row, torch.nan)):
        with pytest.raises(ValueError, match="Row 11|support"):
            log_likelihood(StockGP(x, y, wrap(matern(), X)))


@each_wrapper
def test_new_data_and_new_parameters_leave_no_stale_cache(wrap):
    model, (x, y), new_x = StockGP(X, Y, wrap(matern(), X)).eval(), wave(30, seed=1), wave(5, seed=2)[0]
    other = StockGP(x, y, wrap(matern(lengthscale=0.7), X)).eval()
    model(new_x)
    model.set_train_data(x, y)
    model(new_x)
    model.load_state_dict(other.state_dict())
    assert_near(model(new_x).mean, other(new_x).mean)
    assert_each_near(model(new_x).variance, other(new_x).variance)


@pytest.mark.parametrize(
    "wrap", [lambda base: gpyx.VecchiaKernel(base, 119), lambda base: gpyx.FICKernel(base, X)]
)
def test_a_kernel_with_a_distance_of_its_own_keeps_it(wrap):
    class CityBlock(kernels.MaternKernel):
        def covar_dist(self, x1, x2, diag=False, **params):
            return (x1 - x2).abs().sum(-1) if diag else torch.cdist(x1, x2, p=1)

    base = CityBlock(0.5, ard_num_dims=2)
    assert_near(log_likelihood(StockGP(X, Y, wrap(base))), log_likelihood(StockGP(X, Y, base)), 1e-7)
