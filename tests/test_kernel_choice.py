"""The default kernel that `fit` chooses, and the kernels that it must leave alone."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel

import gpyx
from gpyx.fitting import kernel_choice
from gpyx.fitting.optimizer import Optimizer
from gpyx.fitting.restarts import Contest
from tests.draws import draw
from tests.support import StockGP, assert_near, wave

PLAIN = partial(gpyx.VecchiaGP, num_neighbors=15, neighbors="nearest")
KINDS = [PLAIN, partial(gpyx.FICGP, num_inducing=40, active_set="kmeans")]


def chosen(model):
    assert gpyx.fit(model).converged
    return model.covar_module.base_kernel.choice


def slanted(n):
    x = torch.rand(n, 2).double()
    return x, draw(MaternKernel(2.5), x @ x.new_tensor([[3.0, 0.3], [3.0, -0.3]])) + 0.05 * torch.randn(n)


@pytest.mark.parametrize(
    ("truth", "name"),
    [(MaternKernel(0.5), "Matérn 1/2"), (MaternKernel(1.5), "Matérn 3/2"), (RBFKernel(), "RBF")],
)
def test_the_smoothness_of_the_data_is_chosen(truth, name):
    x = torch.rand(200, 1).double()
    model = PLAIN(x, draw(truth, 8 * x) + 0.01 * torch.randn(200))
    assert chosen(model) == name and name in model.summary(standard_errors=False).title


def test_a_second_scale_is_added():
    x = torch.rand(400, 1).double()
    y = 5 * draw(RBFKernel(), 8 * x) + 0.5 * draw(RBFKernel(), 150 * x) + 0.02 * torch.randn(400)
    assert " + " in chosen(PLAIN(x, y))


@pytest.mark.parametrize("kind", KINDS)
def test_a_rotation_is_found_and_checkpoints_carry_it(kind, tmp_path):
    (x, y), (new_x, _) = slanted(150), wave(5)
    model, other = kind(x, y), kind(x, y)
    before, expected_before = (
        {key: value.clone() for key, value in model.state_dict().items()},
        model.predict(new_x).mean,
    )
    assert chosen(model).startswith("rotated")
    other.load_state_dict(model.state_dict())
    gpyx.save(model, tmp_path / "model.pt")
    for restored in other, gpyx.load(tmp_path / "model.pt"):
        assert_near(restored.predict(new_x).mean, model.predict(new_x).mean)
    # Version 0.1 wrote no records, and had one default kernel.
    other.load_state_dict({key: value for key, value in before.items() if not key.endswith("_record")})
    assert_near(other.predict(new_x).mean, expected_before)


def test_a_refused_checkpoint_leaves_the_chosen_kernel():
    x, y = slanted(150)
    name = chosen(model := PLAIN(x, y))
    with pytest.raises(ValueError, match="another model"):
        model.load_state_dict(PLAIN(x, y, ScaleKernel(RBFKernel(ard_num_dims=2))).state_dict())
    assert model.covar_module.base_kernel.choice == name


@pytest.mark.parametrize("how", ["passed", "frozen"])
def test_a_kernel_that_the_user_has_a_hand_in_keeps_its_form(how):
    x, y = slanted(100)
    model = PLAIN(x, y)
    kernel = model.covar_module.base_kernel
    kernel.raw_outputscale.requires_grad_(how != "frozen")
    model = PLAIN(x, y, kernel) if how == "passed" else model
    assert chosen(model) == "Matérn 3/2" and model.covar_module.base_kernel is kernel


def test_an_interrupted_choice_keeps_the_best_kernel(monkeypatch):
    def install(self, terms, install=kernel_choice._Choice._install):
        install(self, terms)
        raise KeyboardInterrupt

    monkeypatch.setattr(kernel_choice._Choice, "_install", install)
    model = PLAIN(*wave(60))
    with pytest.raises(KeyboardInterrupt):
        gpyx.fit(model)
    assert model.covar_module.base_kernel.choice == "Matérn 3/2" and model.noise < 0.02


@pytest.mark.parametrize("kind", KINDS)
def test_a_kernel_with_no_scale_gets_one(kind):
    x, y = wave(60)
    bare, scaled = (gpyx.fit(kind(x, 1e3 * y, kernel)) for kernel in (RBFKernel(), ScaleKernel(RBFKernel())))
    assert bare.log_likelihood == scaled.log_likelihood


def test_a_checkpoint_from_before_that_stays_without_a_scale():
    x, y = wave(60)
    old = StockGP(x, y, gpyx.VecchiaKernel(RBFKernel(), 15, neighbors="nearest"))
    model = PLAIN(x, y, RBFKernel())
    others = {key: value for key, value in model.state_dict().items() if not key.startswith("covar_module")}
    model.load_state_dict(others | old.covar_module.state_dict(prefix="covar_module."))
    assert_near(model.covar_module.base_kernel(x).to_dense(), old.covar_module.base_kernel(x).to_dense())


@pytest.mark.parametrize("is_judged", [False, True])
def test_a_judge_overrules_a_gain_that_only_the_rough_objective_sees(is_judged):
    model, is_accurate = StockGP(*wave(20), RBFKernel()), [False]
    raw = model.covar_module.raw_lengthscale

    def objective():
        # Peaks near -1 and 1, of which the rough objective prefers the second.
        return (-((raw**2 - 1) ** 2) + (-0.2 if is_accurate[0] else 0.2) * raw).sum()

    @contextmanager
    def judging():
        is_accurate[0] = True
        yield
        is_accurate[0] = False

    with Contest(Optimizer(model), objective, judging=judging if is_judged else None) as contest:
        for start in -1.0, 1.0:
            contest.climb(partial(raw.data.fill_, start))
    assert (raw < 0) == is_judged
