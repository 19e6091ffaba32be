"""GPyTorch's ways to write several outputs, and missing targets, against its exact GP."""

import gpytorch
import pytest
import torch
from gpytorch import kernels, settings
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import IndexKernel, MaternKernel, MultitaskKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood, MultitaskGaussianLikelihood

import gpyx
from tests.support import LargestTensor, StockGP, assert_near, log_likelihood, wave

N, Q = 10, 3
X, NEW_X = wave(N)[0], wave(4, seed=1)[0]
BATCH = torch.Size([Q])
# Both are the exact GP on these rows.
WRAPPERS = {"vecchia": lambda base: gpyx.VecchiaKernel(base, 40), "fic": lambda base: gpyx.FICKernel(base, X)}
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def targets(x):
    return torch.stack([(5 * x[..., 0]).sin(), (3 * x[..., 1]).cos(), x.sum(-1)], -1)


class Multitask(gpytorch.models.ExactGP):
    def __init__(self, kernel, x=X, rank=0):
        super().__init__(x, targets(x), MultitaskGaussianLikelihood(Q, rank=rank))
        self.mean_module = gpytorch.means.MultitaskMean(gpytorch.means.LinearMean(2), Q)
        self.covar_module = kernel
        self.double()

    def forward(self, x):
        return MultitaskMultivariateNormal(self.mean_module(x), self.covar_module(x))


class Independent(Multitask):
    def forward(self, x):
        normal = MultivariateNormal(self.mean_module(x).mT, self.covar_module(x))
        return MultitaskMultivariateNormal.from_batch_mvn(normal)


class Hadamard(gpytorch.models.ExactGP):
    def __init__(self, kernel, multiply):
        tasks = torch.arange(N).unsqueeze(-1) % Q
        super().__init__((X, tasks), targets(X).gather(1, tasks)[:, 0], GaussianLikelihood())
        self.covar_module, self.tasks, self.multiply = kernel, IndexKernel(Q), multiply
        self.double()

    def forward(self, x, i):
        return MultivariateNormal(0 * x[..., 0], self.multiply(self.covar_module(x), self.tasks(i)))


def twins(build, wrap):
    """The wrapped model and the exact one, at the same random parameters."""
    exact, model = build(lambda kernel: kernel), build(wrap)
    for parameter in exact.parameters():
        parameter.data = torch.randn_like(parameter) / 2 - 1
    model.load_state_dict(exact.state_dict())
    return model, exact


def loss_and_gradient(model):
    value = log_likelihood(model).sum()
    return value, torch.cat([part.flatten() for part in torch.autograd.grad(value, list(model.parameters()))])


def assert_same(model, exact, *new_inputs):
    for ours, theirs in zip(loss_and_gradient(model), loss_and_gradient(exact), strict=True):
        assert_near(ours, theirs, 1e-6)
    assert_same_posteriors(model, exact, *new_inputs)


def assert_same_posteriors(model, exact, *new_inputs):
    ours, theirs = (each.likelihood(each.eval()(*new_inputs)) for each in (model, exact))
    assert type(ours) is type(theirs)
    assert_near(ours.mean, theirs.mean, 1e-6)
    assert_near(ours.variance, theirs.variance, 1e-6)
    assert ours.sample(torch.Size([2])).shape == (2, *theirs.mean.shape)


BASES = {
    "multitask": lambda: MultitaskKernel(MaternKernel(1.5), Q),
    "lcm": lambda: kernels.LCMKernel([MaternKernel(1.5), ScaleKernel(kernels.RQKernel())], Q, rank=2),
    "derivatives": lambda: ScaleKernel(kernels.RBFKernelGrad(ard_num_dims=2)),
    "sum on columns": lambda: (
        MultitaskKernel(MaternKernel(0.5), Q, active_dims=[1]) + kernels.Matern52KernelGrad()
    ),
}


@each_wrapper
@pytest.mark.parametrize("base", BASES.values(), ids=BASES)
@pytest.mark.parametrize("rank", [0, 1])
def test_kernels_with_several_outputs(wrap, base, rank):
    model, exact = twins(lambda wrap: Multitask(wrap(base()), rank=rank), wrap)
    assert_same(model, exact, NEW_X)
    assert_near(model.covar_module(X, diag=True), exact.covar_module(X).diagonal(), 1e-6)
    x = torch.cat([X, NEW_X[:2] / 2])
    fantasy = model.get_fantasy_model(x[N:], targets(x[N:]))
    model.set_train_data(x, targets(x), strict=False)
    assert_same_posteriors(fantasy, model, NEW_X)


@each_wrapper
@pytest.mark.parametrize("name", ["multitask", "derivatives"])
def test_batches_of_test_sets(wrap, name):
    model, exact = twins(lambda wrap: Multitask(wrap(BASES[name]())), wrap)
    assert_same_posteriors(model, exact, NEW_X.view(2, 2, 2))


@each_wrapper
def test_independent_outputs(wrap):
    def build(wrap):
        return Independent(ScaleKernel(wrap(MaternKernel(1.5, batch_shape=BATCH)), batch_shape=BATCH))

    model, exact = twins(build, wrap)
    assert_same(model, exact, NEW_X)
    assert_near(model.train()(X).covariance_matrix, exact.train()(X).covariance_matrix, 1e-6)
    with pytest.raises(ValueError, match="rank=0"):
        log_likelihood(Independent(model.covar_module, rank=1))
    model.train_targets[0, 0] = torch.nan
    with settings.observation_nan_policy("mask"), pytest.raises(ValueError, match="MultitaskKernel inside"):
        log_likelihood(model)


@each_wrapper
@pytest.mark.parametrize("multiply", [lambda a, b: a.mul(b), lambda a, b: b.mul(a), lambda a, b: b * a])
def test_a_product_with_an_index_kernel(wrap, multiply):
    model, exact = twins(lambda wrap: Hadamard(ScaleKernel(wrap(MaternKernel(1.5))), multiply), wrap)
    assert_same(model, exact, NEW_X, torch.tensor([2, 0, 0, 1]))


@each_wrapper
def test_a_product_kernel_with_an_index_kernel(wrap):
    def build(wrap):
        over_inputs = ScaleKernel(wrap(MaternKernel(1.5)), active_dims=[1, 2])
        return StockGP(x, targets(X)[:, 0], IndexKernel(Q, active_dims=[0]) * over_inputs)

    x = torch.cat([torch.arange(N).unsqueeze(-1) % Q, X], -1)
    assert_same(*twins(build, wrap), x[:4].index_add(1, torch.tensor([1, 2]), NEW_X))


@pytest.mark.parametrize("kind", [Multitask, Independent])
@pytest.mark.parametrize("name", WRAPPERS)
def test_several_outputs_need_no_dense_matrix(kind, name):
    x, base = wave(1000)[0], BASES["multitask"]() if kind is Multitask else MaternKernel(batch_shape=BATCH)
    model = kind(
        gpyx.VecchiaKernel(base, 5, neighbors="nearest") if name == "vecchia" else WRAPPERS[name](base), x
    )
    with LargestTensor() as largest, settings.fast_computations(False, False, False):
        log_likelihood(model).backward()
        assert model.eval()(NEW_X).variance.shape == (4, Q)
    assert largest.elements < 1000**2 / 2


@each_wrapper
def test_a_model_with_correlated_noise_can_be_cast_after_predicting(wrap):
    model = Multitask(wrap(BASES["multitask"]()), rank=1).eval()
    expected = model(NEW_X).mean
    assert_near(model.float()(NEW_X.float()).mean, expected, 1e-4)


@pytest.mark.parametrize("rank", [0, 1])
def test_the_approximation_error_of_several_outputs(rank):
    few, many = (
        Multitask(gpyx.VecchiaKernel(BASES["multitask"](), m, neighbors="nearest"), rank=rank)
        for m in (1, 20)
    )
    assert gpyx.approximation_error(many) < gpyx.approximation_error(few) / 10


def test_two_selections_of_columns_in_a_product_are_refused():
    wrapper = gpyx.VecchiaKernel(MaternKernel(active_dims=[1]))
    wrapper.active_dims = torch.tensor([1, 2])
    with pytest.raises(ValueError, match="give active_dims to VecchiaKernel"):
        (wrapper * IndexKernel(Q, active_dims=[0]))(torch.zeros(4, 3))


def test_minibatches_refuse_several_outputs_a_row():
    model = Multitask(gpyx.VecchiaKernel(BASES["multitask"]()))
    with pytest.raises(ValueError, match="one output a row"):
        gpyx.MinibatchMarginalLogLikelihood(model.likelihood, model)([0, 1])


def test_the_rvm_refuses_several_outputs():
    with pytest.raises(ValueError, match="one model for each"):
        log_likelihood(Multitask(gpyx.RVMKernel(BASES["multitask"](), X)))


MLLS = gpytorch.mlls.ExactMarginalLogLikelihood, gpyx.ProfiledMarginalLogLikelihood


@pytest.mark.parametrize("mll", MLLS)
@pytest.mark.parametrize(
    "wrap",
    [
        lambda base: gpyx.VecchiaKernel(base, 3, neighbors="nearest"),
        lambda base: gpyx.FICKernel(base, NEW_X),
        lambda base: gpyx.RVMKernel(base, NEW_X),
    ],
)
def test_masked_targets_are_dropped_rows(wrap, mll):
    x, y = wave(40)
    is_seen = torch.arange(40) % 7 > 0
    masked, dropped = (
        StockGP(*data, ScaleKernel(wrap(MaternKernel())), mean=gpyx.BasisMean("linear"))
        for data in ((x, y.where(is_seen, torch.nan)), (x[is_seen], y[is_seen]))
    )
    with settings.observation_nan_policy("mask"):
        assert_near(log_likelihood(masked, mll), log_likelihood(dropped, mll))
        assert_near(masked.eval()(X).mean, dropped.eval()(X).mean)
        assert_near(masked(X).variance, dropped(X).variance)
    with pytest.raises(ValueError, match="Row 0"):
        masked(X)


@each_wrapper
def test_some_outputs_of_a_row_may_be_missing(wrap):
    model, exact = twins(lambda wrap: Multitask(wrap(BASES["multitask"]())), wrap)
    for each in model, exact:
        each.train_targets[2:6, 1] = torch.nan
    with settings.observation_nan_policy("mask"):
        assert_near(log_likelihood(model), log_likelihood(exact), 1e-6)
        assert_near(model.eval()(NEW_X).mean, exact.eval()(NEW_X).mean, 1e-6)


@each_wrapper
def test_filling_leaves_each_member_its_own_rows(wrap):
    y = targets(X).T.clone()
    y[0, :3], y[1, 2:5], y[2, 2] = torch.nan, torch.nan, torch.nan
    model = StockGP(X, y, wrap(MaternKernel(1.5))).eval()
    with settings.observation_nan_policy("fill"), pytest.warns(RuntimeWarning, match="'mask' drops"):
        posterior = model(NEW_X.expand(Q, -1, -1))
    for values, mean, variance in zip(y, posterior.mean, posterior.variance, strict=True):
        exact = StockGP(X[~values.isnan()], values[~values.isnan()], MaternKernel(1.5)).eval()(NEW_X)
        assert_near(mean, exact.mean, 1e-6)
        assert_near(variance, exact.variance, 1e-6)


@each_wrapper
def test_fit_takes_a_model_list(wrap):
    def members():
        return [StockGP(X, y, ScaleKernel(wrap(MaternKernel()))) for y in targets(X).T[:2]]

    together, apart = gpytorch.models.IndependentModelList(*members()), members()
    total = sum(gpyx.fit(member).log_likelihood for member in apart)
    assert gpyx.fit(together).log_likelihood == pytest.approx(total)
    assert_near(together(NEW_X, NEW_X)[1].mean, apart[1](NEW_X).mean)
    together.models[1].likelihood = together.models[0].likelihood
    with pytest.raises(ValueError, match="share parameters"):
        gpyx.fit(together)


@each_wrapper
def test_fit_takes_masked_targets(wrap):
    x, y = wave(40)
    is_seen = torch.arange(40) % 5 > 0
    dropped = gpyx.fit(StockGP(x[is_seen], y[is_seen], ScaleKernel(wrap(MaternKernel()))))
    with settings.observation_nan_policy("mask"):
        masked = gpyx.fit(StockGP(x, y.where(is_seen, torch.nan), ScaleKernel(wrap(MaternKernel()))))
    assert masked.log_likelihood == pytest.approx(dropped.log_likelihood, abs=0.1)
