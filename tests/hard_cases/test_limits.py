"""Requests past the size limits are refused before they allocate."""

import sys

import pytest

from tests.isolated import outcomes_of

if sys.platform != "linux":
    pytest.skip("caps memory in the way that Linux does", allow_module_level=True)

from tests.hard_cases.limit_checks import CHECKS


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return outcomes_of("tests.hard_cases.limit_checks", tmp_path_factory.mktemp("limits"))[0]


@pytest.mark.parametrize("name", CHECKS)
def test_under_a_cap(name, outcomes):
    assert outcomes[name] is None, outcomes[name]
