import pytest
import torch

from gpyx.vecchia.backends import choice
from tests.simulated_gpu import interpreted_triton


def pytest_generate_tests(metafunc):
    """Without a GPU, Triton's slow interpreter runs only the tests that are marked for it."""
    if "backend" in metafunc.fixturenames:
        if torch.cuda.is_available():
            has_triton = "device" in metafunc.fixturenames
        else:
            has_triton = metafunc.definition.get_closest_marker("interpreted")
        names = [name for name in choice.NAMES if has_triton or name != "triton"]
        metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture
def backend(request, monkeypatch):
    """Sends small problems down each back end."""
    if request.param != "torch":
        monkeypatch.setattr(choice, "MAX_UNCOMPILED_ROWS", 0)
    if request.param == "numba":
        # On a GPU this stands for a large problem where there is no Triton.
        monkeypatch.setattr(choice, "runs_triton", lambda device: False)
    if request.param == "triton" and not torch.cuda.is_available():
        interpreted_triton(monkeypatch)
    return request.param
