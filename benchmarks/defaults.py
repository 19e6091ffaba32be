"""The ready-made models with no options, on unscaled data: `python -m benchmarks.defaults --data FOLDER`.

Scores are in standard deviations of the training targets. A time covers building, fitting and predicting.
"""

import warnings
from functools import partial
from pathlib import Path

import numpy as np

import gpyx
from benchmarks.harness import main, timed

NAMES = [
    "mcycle",
    "concrete",
    "elevators",
    "pol",
    "kin40k",
    "protein",
    "jason3",
    "heaton_satellite",
    "ripley",
    "pima",
]


def load(folder: Path, name: str):
    """Training inputs and targets, then test ones. A random tenth of jason3 is held out."""
    data = np.load(folder / f"{name}.npz")
    if name != "jason3":
        return [data[key].astype(float) for key in ("x_train", "y_train", "x_test", "y_test")]
    x, y = np.stack([data["lon"], data["lat"], data["time"]], 1), data["windspeed"]
    is_test = np.random.default_rng(0).random(len(y)) < 0.1
    return x[~is_test], y[~is_test], x[is_test], y[is_test]


def fit_and_score(kind, x, y, new_x, new_y) -> str:
    is_binary = len(np.unique(y)) == 2
    model = kind(x, y, **{"likelihood": "bernoulli"} if is_binary else {})
    converged = "" if gpyx.fit(model, progress=False).converged else " (not converged)"
    prediction = model.predict(new_x)
    if is_binary:
        # Imported here, so that it does not count in the memory of benchmarks that only `load`.
        from sklearn.metrics import log_loss

        probability, truth = prediction.mean.numpy(), new_y == model.classes[1]
        errors = np.mean((probability > 0.5) != truth)
        return f"{errors:.1%} errors | {log_loss(truth, probability):.3f} |{converged}"
    scores = gpyx.scores(prediction, new_y)
    rmse, loss = scores["rmse"] / y.std(), scores["log_loss"] - np.log(y.std())
    return f"{rmse:.3f} | {loss:.3f} | {scores['coverage']:.3f}{converged}"


def report(name, folder):
    data = load(folder, name)
    for kind in (
        (gpyx.VecchiaGP, gpyx.RVM) if name in ("ripley", "pima") else (gpyx.VecchiaGP, gpyx.FICGP, gpyx.RVM)
    ):
        seconds, line = timed(partial(fit_and_score, kind, *data))
        print(f"| {name} | `{kind.__name__}` | {line} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*max_vectors")
    main({}, {name: partial(report, name) for name in NAMES})
