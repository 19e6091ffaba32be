"""Two real processes on loopback, started once for all the checks in `distributed_checks.py`."""

import os
import sys

import pytest

import gpyx
from tests.distributed_checks import CHECKS
from tests.isolated import outcomes_of


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return outcomes_of("tests.distributed_checks", tmp_path_factory.mktemp("ranks"), 2, environment)


@pytest.mark.parametrize("name", CHECKS)
def test_two_ranks(name, outcomes):
    for of_rank in outcomes:
        assert of_rank[name] is None, of_rank[name]


def test_sharding_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        gpyx.sharded()
