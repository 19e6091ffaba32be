import pytest

from gpyx.vecchia.backends import choice as backends
from gpyx.vecchia.graph import points as search


@pytest.fixture(params=["portable", "compiled"])
def backend(request, monkeypatch):
    """Sends small problems down each implementation."""
    if request.param == "compiled":
        monkeypatch.setattr(backends, "MAX_PORTABLE_ROWS", 0)
        monkeypatch.setattr(search, "MAX_PORTABLE_ROWS", 0)
        monkeypatch.setitem(search.MAX_BRUTE_FORCE_PAIRS, "cpu", 0)
    return request.param
