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
PEER_SECONDS = 600
COVARIATES = ["age", "TLA", "lotsize", "rooms", "wall", "garage"]
REGIONS = {
    "tropics": (20, 380, -15, 15),
    "Gulf Stream": (280, 320, 32, 45),
    "north-east Pacific": (200, 235, 35, 58),
}


def report(name, prediction, y):
    print(f"{name}: {scores(y, prediction.mean, prediction.variance)}", flush=True)


def groups():
    """Ten rows a group, scattered over a spatial field."""
    n = GROUPED_ROWS
    x, f, generator = random_field(n + n // 10)
    labels = generator.integers(n // 10, size=len(x))
    y = f + 0.5 * generator.standard_normal(n // 10)[labels] + 0.3 * generator.standard_normal(len(x))
    table = np.column_stack([x, labels])
    fitted(table[:1000], y[:1000], groups=2)
    ours, model = timed(lambda: fitted(table[:n], y[:n], groups=2))
    report(
        f"gpyx, {ours:.1f} s, variance {model.groups.variance.item():.3f}", model.predict(table[n:]), y[n:]
    )
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        try:
            theirs, mean, variance = pool.apply_async(_peer_with_groups, (table, y, n)).get(PEER_SECONDS)
        except multiprocessing.TimeoutError:
            print(f"GPBoost gave no answer in {PEER_SECONDS} s, over {PEER_SECONDS / ours:.1f}x as long")
            return
    compare("Fit", ours, theirs)
    print("GPBoost:", scores(y[n:], mean, variance))


def _peer_with_groups(table, y, n):
    x, labels, ones = table[:, :2], table[:, 2].astype(int), np.ones((len(y), 1))
    other = peer(x[:n], group_data=labels[:n], gp_approx="vecchia_latent")
    seconds, _ = timed(lambda: other.fit(y[:n], X=ones[:n]))
    print(f"GPBoost, {seconds:.1f} s", flush=True)
    other.set_prediction_data(nsim_var_pred=100)
    new = other.predict(gp_coords_pred=x[n:], group_data_pred=labels[n:], X_pred=ones[n:], predict_var=True)
    return seconds, new["mu"], new["var"]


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
    arrays = np.load(data / "argo2016.npz")
    x, y = np.column_stack([arrays[name] for name in ("lon", "lat", "day")]), arrays["temp100"]
    is_held = np.random.default_rng(0).random(len(y)) < 0.2
    kernel = ScaleKernel(gpyx.NonstationaryKernel(gpyx.LonLatKernel(MaternKernel(0.5), 3), 96))
    model = gpyx.VecchiaGP(
        x[~is_held],
        y[~is_held],
        kernel,
        basis=lambda x: x[:, 1:2] ** torch.arange(3),
        noise="varying",
        neighbors="nearest",
        num_neighbors=20,
    )
    print(f"Fit: {timed(lambda: gpyx.fit(model, tolerance=0.5))[0]:.1f} s")
    for name, (west, east, south, north) in REGIONS.items():
        rows = is_held & (west <= x[:, 0]) & (x[:, 0] <= east) & (south <= x[:, 1]) & (x[:, 1] <= north)
        report(f"{name}, {rows.sum()} rows", model.predict(x[rows]), y[rows])


if __name__ == "__main__":
    main(
        {"groups": groups, "leave_one_out": leave_one_out},
        {"houses": houses, "lucas_split": lucas_split, "gambia": gambia, "argo": argo},
    )
