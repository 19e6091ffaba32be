"""The sweep's problem under each option, through the ready-made models and the estimators.

`python -m benchmarks.features [sections]`. Other benchmarks time the peers, where there are any.
"""

import warnings
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
from gpytorch.kernels import MaternKernel, ScaleKernel

import gpyx
import gpyx.sklearn
from benchmarks.harness import main, timed
from benchmarks.sweep import problem


def cases(x, y):
    """By name: the inputs, the targets and the options."""
    generator = np.random.default_rng(0)
    labels = generator.integers(len(x) // 10, size=len(x))
    return {
        "A given kernel": (x, y, {}),
        "The choice of kernel": (x, y, {"kernel": None}),
        "100 knots": (x, y, {"rank": 100}),
        "Informative neighbours": (x, y, {"neighbors": "informative"}),
        "Groups": (np.column_stack([x, labels]), y + 0.3 * np.sin(labels), {"groups": x.shape[1]}),
        "Varying noise": (x, y, {"noise": "varying"}),
        "Two outputs": (x, np.column_stack([y, 0.2 * generator.standard_normal(len(y)) - y]), {}),
        "Student's t": (x, y, {"likelihood": "student_t"}),
        "Poisson": (x, generator.poisson(np.exp(y)), {"likelihood": "poisson"}),
        "Binomial": (x, generator.binomial(5, 1 / (1 + np.exp(-y))), {"likelihood": "binomial", "trials": 5}),
        "Bernoulli": (x, y > 0.5, {"likelihood": "bernoulli"}),
        "Three classes": (x, np.digitize(y, [0, 1]), {"likelihood": "categorical"}),
    }


def ready_made(x, y, options):
    model = (gpyx.VecchiaGP if y.ndim == 1 else gpyx.MultiOutputGP)(x, y, **options)
    per_row = {key: options[key] for key in options.keys() & {"trials"}}
    seconds = [timed(lambda: gpyx.fit(model))[0], timed(lambda: model.predict(x[:1000], **per_row).mean)[0]]
    with TemporaryDirectory() as folder:
        seconds += [timed(lambda: (gpyx.save(model, f"{folder}/model"), gpyx.load(f"{folder}/model")))[0]]
    is_gaussian = "likelihood" not in options
    return [*seconds, timed(lambda: gpyx.leave_one_out(model))[0] if is_gaussian else None]


def estimator(x, y, options):
    is_classifier = options.get("likelihood") in ("bernoulli", "categorical")
    kind = gpyx.sklearn.VecchiaClassifier if is_classifier else gpyx.sklearn.VecchiaRegressor
    options = {key: value for key, value in options.items() if not (is_classifier and key == "likelihood")}
    is_possible = y.ndim == 1 and options.keys() <= kind().get_params().keys()
    return timed(lambda: kind(**options).fit(x, y))[0] if is_possible else None


def table(n):
    print("| Option | Fit | 1,000 predictions | Save and load | Leave-one-out | Estimator's fit |")
    for name, (x, y, options) in cases(*problem(n, 2)[:2]).items():

        def with_kernel(options=options):
            return {"kernel": ScaleKernel(MaternKernel(1.5))} | options

        cells = [*ready_made(x, y, with_kernel()), estimator(x, y, with_kernel())]
        print(
            f"| {name} | {' | '.join('' if cell is None else f'{cell:.2g}' for cell in cells)} |", flush=True
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    gpyx.fit(gpyx.VecchiaGP(*problem(2000, 2)[:2]))
    main({"small": partial(table, 300), "large": partial(table, 10_000)}, {})
