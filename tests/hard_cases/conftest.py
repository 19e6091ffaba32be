from copy import deepcopy
from functools import cache, partial

import pytest

from tests.hard_cases.interfaces import INTERFACES, METHODS, X, Y


@pytest.fixture(params=METHODS)
def method(request):
    return request.param


@pytest.fixture(params=INTERFACES)
def interface(request):
    return INTERFACES[request.param]


@pytest.fixture
def fit(interface, method):
    return partial(interface, method)


@pytest.fixture
def clean(interface, method):
    """The fit to `X` and `Y`, as a copy that the test may change."""
    return deepcopy(_clean_fit(interface, method))


@cache
def _clean_fit(interface, method):
    return interface(method, X, Y)
