"""A noise variance that is learned as a function of the inputs."""

import pytest
import torch

import gpyx
from tests.support import assert_each_near, wave

MODELS = {
    "vecchia": lambda x, y: gpyx.VecchiaGP(x, y, noise="varying", num_neighbors=10, neighbors="nearest"),
    "fic": lambda x, y: gpyx.FICGP(x, y, noise="varying", num_inducing=20),
}


def deviations(x):
    return (3 * x[:, 0] - 3.5).exp()


@pytest.mark.parametrize("name", MODELS)
def test_the_noise_is_found_at_new_rows_and_restored(name, tmp_path):
    (x, latent), (new_x, _) = wave(400, 1, noise=0), wave(50, 1, seed=1)
    y = latent + deviations(x) * torch.randn(400)
    model = MODELS[name](x, y)
    assert gpyx.fit(model).converged
    noise, variance = model.noise_at(new_x), model.predict(new_x).variance
    assert (noise.sqrt() / deviations(new_x)).log().abs().mean() < 0.15
    assert_each_near(variance - model.predict(new_x, noise=False).variance, noise)
    restored = MODELS[name](x, y)
    restored.load_state_dict(model.state_dict())
    gpyx.save(model, tmp_path / "model.pt")
    for other in restored, gpyx.load(tmp_path / "model.pt"):
        assert_each_near(other.predict(new_x).variance, variance, 1e-6)
    with pytest.raises(ValueError, match="pass them too"):
        model.likelihood(model(new_x))


def test_a_constant_noise_stays_nearly_constant():
    x, y = wave(300)
    model = MODELS["vecchia"](x.float(), y.float())
    gpyx.fit(model)
    assert_each_near(model.noise_at(x).sqrt(), torch.full((300,), 0.1), 0.25)


def test_rows_that_repeat_exactly():
    x = torch.rand(150).double()
    y = (6 * x).sin() + (0.02 + x) * torch.randn(150)
    rows = torch.arange(160) % 150
    gpyx.fit(model := gpyx.VecchiaGP(x[rows], y[rows], noise="varying"))
    quiet, loud = model.noise_at([0.05, 0.95])
    assert loud > 10 * quiet
