"""Non-Gaussian data and varying noise: `python -m benchmarks.observations [sections] [--data FOLDER]`."""

import os

import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from linear_operator.operators import DiagLinearOperator
from scipy.special import expit

import gpyx
from benchmarks.harness import main, timed
from benchmarks.vecchia import compare, peer
from benchmarks.vecchia_family import fitted, random_field
from gpyx.observations.families import Bernoulli, Binomial, StudentT
from gpyx.results.response import ResponsePrediction

N = int(os.environ.get("BENCHMARK_ROWS", 20_000))
TEST_ROWS, TRIALS = 5000, 10


def normal(mean, variance):
    return gpyx.Prediction(torch.as_tensor(mean), [DiagLinearOperator(torch.as_tensor(variance))])


def beside_gpboost(simulate, ours, theirs, observed, trials=None):
    """Fit both to `simulate(x, f, generator)`. `observed(model, rows)` is GPBoost's prediction."""
    x, f, generator = random_field(N + TEST_ROWS)
    (x, new_x), (y, new_y) = np.split(x, [N]), np.split(simulate(x, f, generator).astype(float), [N])
    per_row = {} if trials is None else {"trials": trials}
    options = ours | per_row | {"num_neighbors": 20}
    fitted(x[:1000], y[:1000], **options)
    our_time, model = timed(lambda: fitted(x, y, **options))
    print(f"gpyx: {our_time:.1f} s", flush=True)
    other = peer(
        x, m=20, likelihood=theirs, **({} if trials is None else {"weights": np.full(N, float(trials))})
    )
    their_time, _ = timed(lambda: other.fit(y / (trials or 1), X=np.ones((N, 1))))
    compare(f"Fit, n = {N:,}", our_time, their_time)
    # By default its variances take longer than its fit.
    other.set_prediction_data(nsim_var_pred=100)
    rows = {"gp_coords_pred": new_x, "X_pred": np.ones((TEST_ROWS, 1)), "predict_var": True}
    losses = (
        -each.log_density(new_y).mean() for each in (model.predict(new_x, **per_row), observed(other, rows))
    )
    print("Test log loss: gpyx {:.4f}, GPBoost {:.4f}".format(*losses))


def with_family(family_of):
    def observed(other, rows):
        latent = other.predict(**rows, predict_response=False)
        return ResponsePrediction(normal(latent["mu"], latent["var"]), family_of(other))

    return observed


def bernoulli():
    def simulate(x, f, generator):
        return generator.random(len(f)) < expit(f)

    beside_gpboost(
        simulate, {"likelihood": "bernoulli"}, "bernoulli_logit", with_family(lambda _: Bernoulli())
    )


def binomial():
    def simulate(x, f, generator):
        return generator.binomial(TRIALS, expit(f - 1))

    observed = with_family(lambda _: Binomial(torch.tensor(float(TRIALS))))
    beside_gpboost(simulate, {"likelihood": "binomial"}, "binomial_logit", observed, TRIALS)


def student():
    def simulate(x, f, generator):
        return f + 0.3 * generator.standard_t(3, len(f))

    observed = with_family(lambda other: StudentT(*torch.tensor(np.ravel(other.get_aux_pars()))))
    beside_gpboost(simulate, {"likelihood": "student_t"}, "t", observed)


def varying():
    def simulate(x, f, generator):
        return f + 0.3 * np.exp(np.sin(5 * x[:, 0]) * np.cos(4 * x[:, 1])) * generator.standard_normal(len(f))

    def observed(other, rows):
        response = other.predict(**rows, predict_response=True)
        return normal(response["mu"], response["var"])

    beside_gpboost(simulate, {"noise": "varying"}, "gaussian_heteroscedastic_fixed_and_random", observed)


def sparse_counts():
    """Log rate -5 + 3 f, with f Matern 3/2 of lengthscale 0.02; 2,000 rows to fit and as many to test."""
    kernel = MaternKernel(1.5).double().initialize(lengthscale=0.02).requires_grad_(False)
    for seed in range(5):
        torch.manual_seed(seed)
        x = torch.rand(4000, 2).double()
        f = torch.linalg.cholesky(kernel(x).to_dense() + 1e-8 * torch.eye(4000)) @ torch.randn(4000).double()
        (x, new_x), (y, new_y) = x.chunk(2), torch.poisson((3 * f - 5).exp()).chunk(2)
        print(f"Seed {seed}: zeros {(new_y == 0).double().mean():.3f}, mean {new_y.mean():.2f}", end="")
        for inference in "variational", "laplace":
            counts = fitted(x, y, likelihood="poisson", inference=inference).predict(new_x)
            figures = counts.cdf(0).mean(), counts.mean.mean(), -counts.log_density(new_y).mean()
            print("; {}: P(0) {:.3f}, mean {:.2f}, log loss {:.3f}".format(inference, *figures), end="")
        print()


def nuts():
    """The largest distance of a latent mean from that of NUTS, in its deviations, on 30 rows."""
    from pyro.infer import MCMC, NUTS

    for family in gpyx.observations.likelihood.FAMILIES:
        torch.manual_seed(0)
        x, batch = torch.rand(30, 2).double(), (3,) if family == "categorical" else ()
        kernel = (
            ScaleKernel(MaternKernel(1.5).initialize(lengthscale=0.3)).initialize(outputscale=2.0).double()
        )
        root = torch.linalg.cholesky(kernel.requires_grad_(False)(x).to_dense())
        per_row = {"trials": TRIALS} if family == "binomial" else {}
        truth = gpyx.VariationalLikelihood(family, num_classes=3 if batch else None, **per_row).double()
        truth.requires_grad_(False)
        if hasattr(truth, "raw_shape"):
            truth.shape = 4.0
        if family == "student_t":
            truth.scale = 0.4
        y = truth(torch.randn(*batch, 30).double() @ root.T, **per_row).sample().double()

        def potential(point, truth=truth, root=root, y=y, per_row=per_row):
            return point["z"].square().sum() / 2 - truth(point["z"] @ root.T, **per_row).log_prob(y).sum()

        start = {"z": torch.zeros(*batch, 30).double()}
        chain = MCMC(NUTS(potential_fn=potential), 1500, 200, initial_params=start, disable_progbar=True)
        chain.run()
        sd, mean = torch.std_mean(chain.get_samples()["z"] @ root.T, 0)
        model = gpyx.VecchiaGP(x, y, kernel, basis="none", likelihood=family, **per_row)
        for own, given in zip(model.likelihood.parameters(), truth.parameters(), strict=True):
            own.data.copy_(given)
        print(f"{family}: {((model.predict(x, noise=False).mean - mean) / sd).abs().max():.3f}", flush=True)


def loaloa(folder):
    table = pd.read_csv(folder / "loaloa.csv")
    x, positive, examined = table[["LONGITUDE", "LATITUDE"]].to_numpy(), table.NO_INF, table.NO_EXAM
    rows = np.concatenate([x.repeat(positive, 0), x.repeat(examined - positive, 0)])
    cases = {
        "Trials": (x, positive, {"likelihood": "binomial", "trials": examined}),
        "Sorted 0/1 rows": (rows, np.arange(len(rows)) < positive.sum(), {"likelihood": "bernoulli"}),
    }
    for name, (x, y, options) in cases.items():
        for _ in range(2):
            model = gpyx.VecchiaGP(x, y, ScaleKernel(MaternKernel(0.5)), **options)
            seconds, _ = timed(lambda model=model: gpyx.fit(model))
        estimates = {key: round(value, 3) for key, (value, _) in model.summary(standard_errors=False).items()}
        print(f"{name}: {seconds:.2f} s, {estimates}")


def mcycle(folder):
    """Five-fold cross-validation, with the coverage in each third of the time axis."""
    data = np.load(folder / "mcycle.npz")
    x, y = (np.concatenate([data[f"{name}_train"], data[f"{name}_test"]]) for name in "xy")
    folds, thirds = np.random.default_rng(1).permutation(len(x)) % 5, pd.cut(x[:, 0], 3, labels=False)
    for noise in None, "varying":
        losses, is_covered = np.empty(len(x)), np.empty(len(x))
        for is_test in folds == np.arange(5)[:, None]:
            model = gpyx.VecchiaGP(x[~is_test], y[~is_test], noise=noise)
            gpyx.fit(model)
            prediction = model.predict(x[is_test])
            losses[is_test] = -prediction.log_density(y[is_test])
            is_covered[is_test] = (prediction.cdf(y[is_test]) - 0.5).abs() < 0.475
        coverage = [round(float(is_covered[thirds == third].mean()), 2) for third in range(3)]
        print(f"{noise=}: log loss {losses.mean():.3f}, coverage {coverage}")


if __name__ == "__main__":
    sections = bernoulli, binomial, student, varying, sparse_counts, nuts
    main({run.__name__: run for run in sections}, {"loaloa": loaloa, "mcycle": mcycle})
