"""Every method on another device: a real GPU if there is one, and always a simulated one."""

import copy
from contextlib import nullcontext
from functools import partial

import gpytorch
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, RQKernel, ScaleKernel
from torch._subclasses import FakeTensorMode

import gpyx
from gpyx.kernels import cross
from gpyx.vecchia.backends.torch import blocks
from tests.conftest import NEEDS_GPU
from tests.simulated_gpu import GPU, simulated_gpu
from tests.support import StockGP, assert_each_near, assert_near, log_likelihood, wave

TOLERANCES = {torch.float64: 1e-7, torch.float32: 5e-3}


def matern(**options):
    return ScaleKernel(MaternKernel(1.5, ard_num_dims=2, **options), **options)


def vecchia(base=None, **options):
    return gpyx.VecchiaKernel(base or matern(), 5, **options)


def fic(base=None, **options):
    return gpyx.FICKernel(base or matern(), wave(8, seed=1)[0], learn_inducing_points=True, **options)


KERNELS = {
    "vecchia": vecchia,
    **{name: partial(vecchia, variant=name) for name in ("latent", "sgv")},
    **{name: partial(vecchia, neighbors=name) for name in ("previous", "grouped", "mra", "mesh")},
    **{name: partial(vecchia, ordering=name) for name in ("random", "coordinate")},
    "given order": partial(vecchia, ordering=torch.arange(60).flip(0)),
    "response first": partial(vecchia, prediction="response_first"),
    "all neighbours": lambda: gpyx.VecchiaKernel(matern(), 60),
    "batch": lambda: vecchia(matern(batch_shape=torch.Size([2]))),
    "general matern": lambda: vecchia(gpyx.GeneralMaternKernel(0.8, learn_nu=True)),
    "anisotropic": lambda: ScaleKernel(vecchia(gpyx.AnisotropicKernel(MaternKernel(1.5), 2))),
    "sphere": lambda: vecchia(gpyx.LonLatKernel(MaternKernel(0.5))),
    "fic": fic,
    **{name: partial(fic, approximation=name) for name in ("sr", "variational")},
    "fic of any kernel": lambda: fic(RQKernel(active_dims=[0, 1])),
    "rvm": lambda: gpyx.RVMKernel(RBFKernel(), wave(8, seed=1)[0]),
    "rvm on rows": lambda: gpyx.RVMKernel(RBFKernel(), range(8)),
    "design": lambda: gpyx.DesignKernel(2),
}
MODELS = {
    "vecchia": lambda x, y: gpyx.VecchiaGP(x, y, basis="quadratic", num_neighbors=5),
    "row noise": lambda x, y: gpyx.VecchiaGP(x, y, noise=torch.full_like(y, 0.02), num_neighbors=5),
    "poisson": lambda x, y: gpyx.VecchiaGP(x, (3 * y).exp().round(), likelihood="poisson", num_neighbors=5),
    "bernoulli": lambda x, y: gpyx.VecchiaGP(x, y > 0, likelihood="bernoulli", num_neighbors=5),
    "outputs": lambda x, y: gpyx.MultiOutputGP(x[:30], y.view(2, 30).T, num_neighbors=5),
    "conjugate": lambda x, y: gpyx.ConjugateGP(
        x, y, lengthscale=[0.2, 1], noise_ratio=0.1, num_folds=2, num_neighbors=5
    ),
    "fic": lambda x, y: gpyx.FICGP(x, y, num_inducing=8, learn_inducing_points=True),
    "greedy fic": lambda x, y: gpyx.FICGP(x, y, num_inducing=8, active_set="sgma"),
    "rvm": lambda x, y: gpyx.RVM(x, y),
    "rvm classes": lambda x, y: gpyx.RVM(
        x, (3 * y).round().clamp(0, 2), likelihood="categorical", learn_kernel=False
    ),
}


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=NEEDS_GPU)])
def gpu(request):
    """Makes the context in which `GPU` exists."""
    return simulated_gpu if request.param == "simulated" else nullcontext


def stock_model(name, dtype=torch.float64, n=60):
    return StockGP(*wave(n, dtype=dtype), KERNELS[name](), mean=gpyx.BasisMean("linear"))


def exercise(model, new_x):
    """Results that are the same on every device, after some that need only run there."""
    value = log_likelihood(model, gpyx.ProfiledMarginalLogLikelihood)
    gradients = torch.autograd.grad(value.sum(), [part for part in model.parameters() if part.requires_grad])
    y = model.train_targets.unsqueeze(-1)
    covariance = model.likelihood(model(*model.train_inputs)).lazy_covariance_matrix.evaluate_kernel()
    results = [value, torch.cat([part.flatten() for part in gradients]), covariance.solve(y), covariance @ y]
    new_x = new_x.clone().requires_grad_()
    prediction = model.eval()(new_x)
    assert (
        model.likelihood(prediction).sample().device == covariance.zero_mean_mvn_samples(1).device == y.device
    )
    results += [prediction.mean, prediction.variance, model.mean_module.beta]
    results += torch.autograd.grad((prediction.mean + prediction.variance).sum(), new_x)
    with gpytorch.settings.fast_computations(covar_root_decomposition=False):
        results.append(model(new_x.detach()).variance)
    return results


def assert_same_results(actual, expected, device, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.device, ours.dtype) == (device, theirs.dtype)
        # Variances are among the results that are positive throughout.
        (assert_each_near if (theirs > 0).all() else assert_near)(ours, theirs, tolerance)


@pytest.mark.parametrize("name", KERNELS)
def test_no_tensor_is_made_without_a_device(name):
    model, new_x = stock_model(name), wave(7, seed=2)[0]
    expected = exercise(copy.deepcopy(model), new_x)
    with torch.device("meta"):
        actual = exercise(model, new_x)
    assert_same_results(actual, expected, new_x.device, 1e-12)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.float64) for name in KERNELS]
    + [(name, torch.float32) for name in ("vecchia", "sgv", "fic", "rvm")],
)
def test_stock_model_moves_there_and_back(name, dtype, gpu):
    model, new_x = stock_model(name, dtype), wave(7, seed=2, dtype=dtype)[0]
    expected = exercise(model, new_x)
    fresh = stock_model(name, dtype)
    with gpu():
        for each in model, fresh:
            assert_same_results(exercise(each.to(GPU), new_x.to(GPU)), expected, GPU, TOLERANCES[dtype])
        assert_same_results(exercise(fresh.cpu(), new_x), expected, new_x.device, TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.float64) for name in MODELS]
    + [(name, torch.float32) for name in ("vecchia", "fic", "rvm")],
)
@pytest.mark.filterwarnings("ignore:The fit stopped after 3 steps")
def test_ready_made_model(name, dtype, gpu):
    def fit_and_predict(model, x):
        gpyx.fit(model, max_steps=3)
        return predict(model, x)

    def predict(model, x):
        prediction = model.predict(x[:9] + 0.01, noise=False)
        assert prediction.sample(2).device == x.device
        if (observed := model.predict(x[:3], noise=not model.observations.is_gaussian)).mean.dim() == 1:
            assert observed.interval()[0].device == observed.crps(observed.mean).device == x.device
        return prediction.mean, prediction.variance

    x, y = wave(60, dtype=dtype)
    model = MODELS[name](x, y)
    expected = fit_and_predict(model, x)
    with gpu():
        x, y = x.to(GPU), y.to(GPU)
        assert_same_results(predict(model.to(GPU), x), expected, GPU, TOLERANCES[dtype])
        assert_same_results(
            fit_and_predict(MODELS[name](x, y), x), expected, GPU, 100 * TOLERANCES[dtype] ** 1.5 + 1e-4
        )


@pytest.mark.parametrize("variant", ["response", "sgv"])
def test_sizes_that_use_the_host(variant, gpu):
    """Above some hundreds of rows, orderings and triangular solves run as compiled loops."""
    model, new_x = StockGP(*wave(900), vecchia(variant=variant)), wave(900, seed=2)[0]

    def results(model, new_x):
        value = log_likelihood(model)
        with torch.no_grad():
            prediction = model.eval()(new_x)
            assert prediction.sample().device == new_x.device
            return value, prediction.mean, prediction.variance

    expected = results(copy.deepcopy(model), new_x)
    with gpu():
        assert_same_results(results(model.to(GPU), new_x.to(GPU)), expected, GPU, 1e-7)


def test_rvm_solvers(gpu):
    def solve(model):
        gpyx.SequentialSolver(model, max_entries=300).solve()
        gpyx.ReestimationSolver(model).step()
        return model.covar_module.relevance_index, model.likelihood.noise

    expected = solve(stock_model("rvm"))
    with gpu():
        assert_same_results(solve(stock_model("rvm").to(GPU)), expected, GPU, 1e-6)


def test_building_blocks(gpu):
    def results(x):
        return gpyx.maximin_order(x), gpyx.ordered_neighbors(x, 4), gpyx.select_active_set(x, 5)

    for x in wave(50)[0], wave(900, 6)[0]:
        expected = results(x)
        with gpu():
            assert_same_results(results(x.to(GPU)), expected, GPU, 0)


@pytest.mark.parametrize("name", ["vecchia", "grouped", "sgv", "anisotropic", "fic", "rvm"])
def test_more_chunks_do_not_synchronise_more(name, monkeypatch):
    counts = []
    for entries in 2**25, 500:
        monkeypatch.setattr(cross, "GPU_CHUNK_ENTRIES", entries)
        monkeypatch.setitem(blocks.ENTRIES_AT_ONCE, "cuda", 10 * entries)
        with simulated_gpu() as events:
            model = stock_model(name, n=790).to(GPU)
            log_likelihood(model)
            events.clear()
            log_likelihood(model).backward()
            counts.append(sorted(events))
    assert counts[0] == counts[1] != []


def test_apples_devices_are_refused_with_advice():
    kernels = [KERNELS[name]() for name in ("vecchia", "fic", "rvm")]
    with FakeTensorMode():
        x, y = torch.empty(9, 2, device="mps"), torch.empty(9, device="mps")
    calls = [partial(kernel.forward, x, x) for kernel in kernels] + [partial(gpyx.select_active_set, x, 3)]
    for call in calls + [partial(model, x, y) for model in (gpyx.VecchiaGP, gpyx.FICGP, gpyx.RVM)]:
        with pytest.raises(TypeError, match="on the CPU"):
            call()


def test_the_simulation_catches_mistakes():
    with simulated_gpu():
        x = torch.ones(3).to(GPU)
        assert (x + torch.tensor(1.0)).device == GPU
        with pytest.raises(RuntimeError, match="both the GPU and the host"):
            x + torch.ones(3)
        with pytest.raises(RuntimeError, match="both the GPU and the host"):
            torch.ones(3)[x.long()]
        with pytest.raises(TypeError, match="NumPy"):
            x.numpy()
