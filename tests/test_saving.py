"""`save` and `load`: one file that needs no script.

`python -m tests.test_saving` writes the missing files of tests/checkpoints. Never write one again.
"""

import subprocess
import sys
from functools import partial

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels, priors

import gpyx
from tests.support import assert_each_near, assert_near, wave
from tests.test_checkpoints import FOLDER, MODELS, restored
from tests.test_covariates import COVARIATES, houses
from tests.test_groups import GROUPS, survey


class Tapered(kernels.Kernel):
    has_lengthscale = True

    def __init__(self, exponent):
        super().__init__()
        self.exponent = exponent

    def forward(self, x1, x2, diag=False, **params):
        distances = self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, diag=diag)
        return (1 + distances.square()) ** -self.exponent


def powers(x, degree):
    return x[..., :1] ** torch.arange(degree + 1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gpyx"


def assert_same_predictions(first, second, x, **options):
    expected, actual = first.predict(x, **options), second.predict(x, **options)
    assert_near(actual.mean, expected.mean, 1e-7)
    assert_each_near(actual.variance, expected.variance, 1e-7)


@pytest.mark.parametrize("name", MODELS)
def test_every_model_comes_back_whole(name, path):
    model, saved = restored(name)
    gpyx.save(model, path)
    loaded = gpyx.load(path)
    assert type(loaded) is type(model)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_same_predictions(model, loaded, saved["new_x"])
    gpyx.save(loaded, path)
    assert_same_predictions(model, gpyx.load(path), saved["new_x"])


def test_another_process_needs_only_the_file(path):
    frame, y = houses()
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(len(y)) % 9, "D")
    labels = pd.Series(np.where(y > 0.5, "high", "low")).mask(y.index == 2)
    with pytest.warns(UserWarning, match="Left out"):
        model = gpyx.VecchiaGP(frame, labels, likelihood="bernoulli", covariates=COVARIATES, num_neighbors=5)
    expected, first = model.predict(frame[:1]).mean.item(), frame[:1].to_numpy().tolist()
    # The model must not depend on what the caller does with the frame afterwards.
    frame.loc[:, "east"] = 0.0
    gpyx.save(model, path)
    script = f"import gpyx; from pandas import Timestamp; m = gpyx.load({str(path)!r}); "
    script += f"print(m.classes[1], m.predict({first}).mean.item())"
    words = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert (words[0], float(words[1])) == ("low", pytest.approx(expected))


def test_priors_constraints_and_later_changes_are_kept(path):
    x, y = wave(60)
    season = kernels.PeriodicKernel(active_dims=[0], period_length_prior=priors.LogNormalPrior(0.0, 0.5))
    bounded = kernels.RQKernel(lengthscale_constraint=gpytorch.constraints.Interval(0.1, 2.0))
    trend = kernels.LinearKernel(variance_prior=priors.GammaPrior(2.0, 1.0))
    model = gpyx.VecchiaGP(x[:50], y[:50], kernels.ScaleKernel(season * bounded) + trend, num_neighbors=5)
    model.likelihood.noise_covar.register_constraint("raw_noise", gpytorch.constraints.GreaterThan(0.01))
    model.likelihood.noise_covar.register_prior("belief", priors.HalfCauchyPrior(0.3), "noise")
    model.covar_module.num_neighbors = 9
    model.likelihood.requires_grad_(False)
    model.set_train_data(x, y, strict=False)
    gpyx.save(model, path)
    loaded = gpyx.load(path)
    losses = [gpyx.ProfiledMarginalLogLikelihood(m.likelihood, m.train())(m(x), y) for m in (model, loaded)]
    assert_near(*losses)
    assert [part.requires_grad for part in loaded.parameters()] == [
        p.requires_grad for p in model.parameters()
    ]


def test_own_code_is_asked_for_by_name(path):
    x, y = wave(40)
    model = gpyx.FICGP(
        x, y, kernels.ScaleKernel(Tapered(1.5)), basis=partial(powers, degree=2), num_inducing=9
    )
    gpyx.save(model, path)
    with pytest.raises(ValueError, match=r"load\(path, Tapered=..., powers=...\)"):
        gpyx.load(path)
    assert_same_predictions(model, gpyx.load(path, powers, Tapered), x[:5])
    model = gpyx.VecchiaGP(x, y, basis=lambda x: x.sin())
    gpyx.save(model, path)
    with pytest.raises(ValueError, match=r"basis=\.\.\."):
        gpyx.load(path)
    assert_same_predictions(model, gpyx.load(path, basis=torch.sin), x[:5])


def test_other_files_are_refused_for_what_they_are(path):
    model = gpyx.VecchiaGP(*wave(20))
    gpyx.save(model, path)
    whole, saved = path.read_bytes(), torch.load(path, weights_only=True)
    torch.save(saved | {"version": 2}, path)
    with pytest.raises(ValueError, match="format 2.* Upgrade"):
        gpyx.load(path)
    torch.save(saved | {"content": {"kind": "name", "name": "math.sin"}}, path)
    with pytest.raises(ValueError, match="'math.sin', which this gpyx does not load"):
        gpyx.load(path)
    for other in model, model.state_dict():
        torch.save(other, path)
        with pytest.raises(ValueError, match="not written by gpyx.save"):
            gpyx.load(path)
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(ValueError, match="damaged"):
        gpyx.load(path)
    with pytest.raises(ValueError, match="data=True"):
        gpyx.save(model, path, data=False)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    model = gpyx.VecchiaGP(*wave(20))
    gpyx.save(model, path)
    before = path.read_bytes()

    def fill_the_disk(content, file):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        gpyx.save(model, path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda x, y: gpyx.RVM(x, y, learn_kernel=False), {}),
        (lambda x, y: gpyx.RVM(x, y, "design", noise=0.1 + x[:, 0]), {"noise": 0.2}),
        (lambda x, y: gpyx.RVM(x, np.where(y > 0, "a", "b"), likelihood="bernoulli", learn_kernel=False), {}),
        (lambda x, y: gpyx.RVM(x, y.round().clamp(-1, 1), likelihood="categorical", learn_kernel=False), {}),
        (lambda x, y: gpyx.FICGP(x, y, num_inducing=9, active_set="kmeans", covariates=1), {}),
    ],
    ids=["rvm", "design", "bernoulli", "categorical", "fic"],
)
def test_without_data_a_small_file_predicts_the_same(build, options, path):
    model = build(*wave(1200, noise=0.4))
    gpyx.fit(model, tolerance=1.0)
    gpyx.save(model, path, data=False)
    loaded = gpyx.load(path)
    # The inputs alone would take 19,200 bytes.
    assert path.stat().st_size < (16_000 if isinstance(model, gpyx.RVM) else 19_000)
    assert np.array_equal(loaded.classes, model.classes)
    assert_same_predictions(model, loaded, 3 * wave(20, seed=1)[0] - 1, **options)


def frame_model(kind, kernel=None, **options):
    frame, y = survey()
    frame["wall"] = np.where(frame.age > 0, "wood", "brick")
    return kind(frame, y, kernel, covariates=["age", "wall"], groups=GROUPS, **options), frame[:5]


def plain_model(kind, classes=None, **options):
    x, y = wave(80, noise=0.2)
    return kind(x, y if classes is None else np.digitize(y, classes), **options), wave(5, seed=1)[0]


WHOLE = {
    "vecchia_frame": lambda: frame_model(gpyx.VecchiaGP, sample_weight=1 + np.arange(70) % 2),
    "fic_nonstationary": lambda: frame_model(
        gpyx.FICGP, gpyx.NonstationaryKernel(gpyx.LonLatKernel(kernels.MaternKernel()), 3), num_inducing=9
    ),
}
WITHOUT_DATA = {
    "rvm": lambda: plain_model(gpyx.RVM),
    "rvm_categorical": lambda: plain_model(gpyx.RVM, [-0.3, 0.3], likelihood="categorical"),
    "fic": lambda: plain_model(gpyx.FICGP, num_inducing=9),
    "fic_bernoulli": lambda: plain_model(gpyx.FICGP, [0.0], num_inducing=9, likelihood="bernoulli"),
    "fic_frame": lambda: frame_model(gpyx.FICGP, num_inducing=9),
}
RELEASED = {f"{name}.1.gpyx": (build, True) for name, build in WHOLE.items()} | {
    f"{name}.predictor.1.gpyx": (build, False) for name, build in WITHOUT_DATA.items()
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_file_opens_and_predicts_the_same(name):
    expected = torch.load(FOLDER / f"{name}.expected.pt", weights_only=True)
    prediction = gpyx.load(FOLDER / name).predict(expected["x"])
    assert_near(prediction.mean, expected["mean"], 1e-4)
    assert_each_near(prediction.variance, expected["variance"], 1e-4)


if __name__ == "__main__":
    for name, (build, data) in RELEASED.items():
        if not (FOLDER / name).exists():
            model, x = build()
            gpyx.fit(model, tolerance=0.5)
            prediction = model.predict(x)
            outcome = {"mean": prediction.mean.clone(), "variance": prediction.variance.clone()}
            rows = x.to_numpy().tolist() if isinstance(x, pd.DataFrame) else x
            torch.save({"x": rows, **outcome}, FOLDER / f"{name}.expected.pt")
            gpyx.save(model, FOLDER / name, data=data)
