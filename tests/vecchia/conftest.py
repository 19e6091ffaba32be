import pytest

from gpyx.vecchia.backends import choice


@pytest.fixture(params=choice.NAMES)
def backend(request, monkeypatch):
    """Sends small problems down each back end."""
    if request.param == "numba":
        monkeypatch.setattr(choice, "MAX_UNCOMPILED_ROWS", 0)
    return request.param
