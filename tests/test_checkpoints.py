"""Checkpoints of released versions must open whole in every later one.

`python -m tests.test_checkpoints` writes the files that are missing. Never write an existing one again: a
change of format needs a migration in `_load_from_state_dict`, and new files beside the old ones.
"""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel

import gpyx
from tests.support import assert_each_near, assert_near, wave

FOLDER = Path(__file__).parent / "checkpoints"
MODELS = {
    "vecchia": lambda x, y: gpyx.VecchiaGP(x, y, basis="linear", num_neighbors=8),
    "vecchia_kernels": lambda x, y: gpyx.VecchiaGP(
        x,
        y,
        ScaleKernel(gpyx.AnisotropicKernel(gpyx.GeneralMaternKernel(1.0, learn_nu=True), 2))
        + ScaleKernel(gpyx.LonLatKernel(MaternKernel(0.5))),
        num_neighbors=8,
        variant="sgv",
    ),
    "vecchia_bernoulli": lambda x, y: gpyx.VecchiaGP(x, y > 0, likelihood="bernoulli", num_neighbors=8),
    "vecchia_gamma": lambda x, y: gpyx.VecchiaGP(x, y.exp(), likelihood="gamma", num_neighbors=8),
    "conjugate": lambda x, y: gpyx.ConjugateGP(x, y, num_neighbors=8, num_folds=2),
    "multi_output": lambda x, y: gpyx.MultiOutputGP(
        x, torch.stack([y, y + 0.3 * (999 * x[:, 0]).sin()], 1), num_neighbors=8
    ),
    "fic": lambda x, y: gpyx.FICGP(x, y, num_inducing=30, active_set="sgma", tolerance=0.01),
    "rvm": lambda x, y: gpyx.RVM(x, y),
    "rvm_categorical": lambda x, y: gpyx.RVM(x, (2 * y).round().clamp(-1, 1), likelihood="categorical"),
}
# Files from version 0.2 on hold records of what their parameters mean.
FILES = [*MODELS, *(f"{name}.recorded" for name in MODELS)]


def restored(name):
    saved = torch.load(FOLDER / f"{name}.pt", weights_only=True)
    model = MODELS[Path(name).stem](saved["x"], saved["y"])
    model.load_state_dict(saved["state"])
    return model, saved


def without_records(state):
    return {key: value for key, value in state.items() if not key.endswith("_record")}


def assert_predicts_as_saved(model, saved):
    prediction = model.predict(saved["new_x"])
    assert_near(prediction.mean, saved["mean"], 1e-6)
    assert_each_near(prediction.variance, saved["variance"], 1e-6)


@pytest.mark.parametrize("name", FILES)
def test_a_released_checkpoint_opens_whole_and_predicts_the_same_or_nearer_the_exact_gp(name):
    model, saved = restored(name)
    torch.testing.assert_close(*map(without_records, (model.state_dict(), saved["state"])), rtol=0, atol=0)
    if not isinstance(model.covar_module, gpyx.VecchiaKernel):
        assert_predicts_as_saved(model, saved)
        return
    prediction = model.predict(saved["new_x"])
    model.covar_module.num_neighbors = 1000
    exact = model.predict(saved["new_x"])
    for field in "mean", "variance":
        now, then = (each - getattr(exact, field) for each in (getattr(prediction, field), saved[field]))
        assert now.norm() <= then.norm() + 1e-6 * saved[field].norm()
        assert_near(saved[field], getattr(exact, field), 0.5)


@pytest.mark.parametrize("name", MODELS)
def test_copies_and_pickles_predict_the_same(name):
    model, saved = restored(name)
    prediction = model.predict(saved["new_x"])
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_predicts_as_saved(other, saved | {"mean": prediction.mean, "variance": prediction.variance})


def write(name):
    (x, y), (new_x, _) = wave(80, noise=0.2), wave(10, seed=1)
    model = MODELS[Path(name).stem](x, y)
    gpyx.fit(model)
    prediction = model.predict(new_x)
    outcome = {"mean": prediction.mean.clone(), "variance": prediction.variance.clone()}
    torch.save(
        {"x": x, "y": y, "new_x": new_x, "state": model.state_dict(), **outcome}, FOLDER / f"{name}.pt"
    )


if __name__ == "__main__":
    for missing in set(FILES) - {path.stem for path in FOLDER.glob("*.pt")}:
        write(missing)
