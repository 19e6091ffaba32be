"""Covariates, groups and leave-one-out: `python -m benchmarks.frames [sections] [--data FOLDER]`."""

import multiprocessing
from functools import partial

import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel

import gpyx
from benchmarks.harness import main, median_time, scores, timed
from benchmarks.vecchia import compare, peer
from benchmarks.vecchia_family import fitted, random_field

GROUPED_ROWS, LEFT_OUT_ROWS, HOUSES = 50_000, 100_000, 25_357
SCORED_ROWS, PEER_PATIENCE = 10_000, 5
COVARIATES = ["age", "TLA", "lotsize", "rooms", "wall", "garage"]
REGIONS = {
    "tropics": (20, 380, -15, 15),
    "Gulf Stream": (280, 320, 32, 45),
    "north-east Pacific": (200, 235, 35, 58),
}


def report(name, prediction, y):
    print(f"{name}: {scores(y, prediction.mean, prediction.variance)}", flush=True)


def grouped(n):
    """Ten rows a group, scattered over a spatial field; and a tenth more rows to predict."""
    x, f, generator = random_field(n + n // 10)
    labels = generator.integers(n // 10, size=len(x))
    y = f + 0.5 * generator.standard_normal(n // 10)[labels] + 0.3 * generator.standard_normal(len(x))
    return np.column_stack([x, labels]), y


def groups():
    n, (table, y) = GROUPED_ROWS, grouped(GROUPED_ROWS)
    fitted(table[:1000], y[:1000], groups=2)
    ours, model = timed(lambda: fitted(table[:n], y[:n], groups=2))
    report(
        f"gpyx, {ours:.1f} s, variance {model.groups.variance.item():.3f}", model.predict(table[n:]), y[n:]
    )
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        try:
            compare("Fit", ours, pool.apply_async(_fit_peer, (table[:n], y[:n])).get(PEER_PATIENCE * ours))
        except multiprocessing.TimeoutError:
            print(f"GPBoost's fit had not ended after {PEER_PATIENCE} times as long")


def group_scores():
    """At a size that GPBoost can predict, by Cholesky factors. It is given the true parameters."""
    n, (table, y) = SCORED_ROWS, grouped(SCORED_ROWS)
    for m in 30, 60:
        model = fitted(table[:n], y[:n], "auto", groups=2, num_neighbors=m)
        report(f"gpyx, {m} neighbours", model.predict(table[n:]), y[n:])
    other = _peer_with_groups(table[:n], matrix_inversion_method="cholesky")
    other.set_optim_params({"init_aux_pars": np.array([0.3**2])})
    rows = {"gp_coords_pred": table[n:, :2], "group_data_pred": table[n:, 2].astype(int)}
    new = other.predict(y=y[:n], cov_pars=np.array([0.5**2, 2, 0.15]), predict_var=True, **rows)
    print("GPBoost:", scores(y[n:], new["mu"], new["var"]))


def _peer_with_groups(table, **options):
    return peer(table[:, :2], group_data=table[:, 2].astype(int), gp_approx="vecchia_latent", **options)


def _fit_peer(table, y):
    return timed(lambda: _peer_with_groups(table).fit(y, X=np.ones((len(y), 1))))[0]


def leave_one_out():
    x, f, generator = random_field(LEFT_OUT_ROWS)
    y = f + 0.3 * generator.standard_normal(len(x))
    small = fitted(x[:2000], y[:2000], "auto")
    kernel, (inputs,), targets = small.covar_module.base_kernel, small.train_inputs, small.train_targets
    precision = (kernel(inputs).to_dense().detach() + small.noise * torch.eye(2000)).inverse()
    precision -= precision.sum(1).outer(precision.sum(1)) / precision.sum()
    mean, sd, ours = (
        targets - precision @ targets / precision.diag(),
        precision.diag().rsqrt(),
        gpyx.leave_one_out(small),
    )
    errors = (ours.mean - mean) / sd
    print(
        f"Means against the exact GP's at 2,000 rows: {errors.std():.3f} sd, at most {errors.abs().max():.3f}"
    )
    model = gpyx.VecchiaGP(x, y, kernel, noise=small.noise.item())
    mll = gpyx.ProfiledMarginalLogLikelihood(model.likelihood, model)
    loss = median_time(lambda: mll(model.train()(*model.train_inputs), model.train_targets).backward(), 3)
    seconds = median_time(lambda: gpyx.leave_one_out(model.train()), 3)
    print(f"{len(x):,} rows: {seconds:.2f} s, or {seconds / loss:.1f} losses with their gradients")


def houses(data):
    frame = pd.read_csv(data / "lucas_houses.csv").sample(HOUSES, random_state=0)
    frame[["TLA", "lotsize"]] = np.log(frame[["TLA", "lotsize"]])
    x, y, n = frame[["x", "y", *COVARIATES]], np.log(frame.price), HOUSES * 4 // 5
    fitted(x[:1000], y[:1000], covariates=COVARIATES)
    design, theirs = pd.get_dummies(x[COVARIATES], prefix_sep="=", dtype=float).assign(**{"1": 1.0}), None
    for neighbors in "nearest", "auto":
        ours, model = timed(partial(fitted, x[:n], y[:n], neighbors, covariates=COVARIATES))
        table = pd.DataFrame.from_dict(model.summary(standard_errors=False).coefficients(), "index")
        report(neighbors, model.predict(x[n:]), y[n:])
        if theirs is None:
            columns = design[table.index][:n].to_numpy()
            theirs, other = timed(lambda own=columns: peer(x[["x", "y"]][:n].to_numpy()).fit(y[:n], X=own))
        compare("Fit", ours, theirs)
        gaps = (table.value - np.ravel(other.get_coef())[: len(table)]) / table.standard_error
        print(f"Coefficients differ by at most {gaps.abs().max():.2f} standard errors")


def lucas_split(data):
    arrays = np.load(data / "lucas_split.npz")

    def table(part):
        return np.column_stack([arrays[f"x_{part}"], arrays[f"covariates_{part}"][:, 1:]])

    model = fitted(table("train"), arrays["y_train"], "auto", covariates=range(2, 14))
    for part in "test", "gap":
        y, exact = (
            arrays[f"y_{part}"],
            (arrays[f"exact_{each}_{part}_covariates"] for each in ("mean", "var")),
        )
        report(part, model.predict(table(part)), y)
        print("  exact GP:", scores(y, *exact))


def gambia(data):
    frame, covariates = pd.read_csv(data / "gambia.csv"), ["age", "netuse", "treated", "green", "phc"]
    for village in [], [], ["village"]:
        x = frame[["x", "y", *covariates, *village]]
        options = {"likelihood": "bernoulli", "covariates": covariates, "groups": village}
        model = gpyx.VecchiaGP(x, frame.pos, ScaleKernel(MaternKernel(0.5)), **options)
        seconds, result = timed(lambda model=model: gpyx.fit(model))
        print(f"groups={village}: log-likelihood {result.log_likelihood:.2f} in {seconds:.1f} s")


def argo(data):
    """Five-fold cross-validation, since one fold has only about a hundred rows in the Gulf Stream."""
    arrays = np.load(data / "argo2016.npz")
    x, y = np.column_stack([arrays[name] for name in ("lon", "lat", "day")]), arrays["temp100"]
    folds, is_covered = (5 * np.random.default_rng(0).random(len(y))).astype(int), np.empty(len(y), bool)
    for is_held in folds == np.arange(5)[:, None]:
        kernel = ScaleKernel(gpyx.NonstationaryKernel(gpyx.LonLatKernel(MaternKernel(0.5), 3), 192))
        model = gpyx.VecchiaGP(
            x[~is_held],
            y[~is_held],
            kernel,
            basis=lambda x: x[:, 1:2] ** torch.arange(3),
            noise="varying",
            neighbors="nearest",
            num_neighbors=20,
        )
        print(f"Fit: {timed(partial(gpyx.fit, model, tolerance=0.5, progress=False))[0]:.1f} s", flush=True)
        is_covered[is_held] = (model.predict(x[is_held]).cdf(y[is_held]) - 0.5).abs() < 0.475
    for name, (west, east, south, north) in REGIONS.items():
        rows = (west <= x[:, 0]) & (x[:, 0] <= east) & (south <= x[:, 1]) & (x[:, 1] <= north)
        print(f"{name}, {rows.sum()} rows: coverage {is_covered[rows].mean():.3f}")


if __name__ == "__main__":
    main(
        {"groups": groups, "group_scores": group_scores, "leave_one_out": leave_one_out},
        {"houses": houses, "lucas_split": lucas_split, "gambia": gambia, "argo": argo},
    )
