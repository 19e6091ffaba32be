"""BoTorch runs in a process of its own, because importing it changes GPyTorch's global settings."""

from importlib.util import find_spec

import pytest

from tests.isolated import outcomes_of

pytestmark = pytest.mark.skipif(find_spec("botorch") is None, reason="needs BoTorch")

CHECKS = [
    "import_changes_no_ready_made_model",
    "stock_mll_is_not_dense",
    "fic_equals_its_dense_kernel",
    "vecchia_with_all_neighbours_is_exact",
    "vecchia_is_near_the_exact_gp",
    "cached_baseline_factor_fits_the_joint_posterior",
    "gradients_by_the_candidates",
    "vecchia_is_continuous",
    "replicates_do_not_fade",
    "new_observations",
    "paths_have_the_posterior_moments",
    "paths_can_be_optimised",
    "paths_of_several_outputs",
    "multitask_gp_is_exact_in_the_limit",
    "fit_and_optimise",
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    (outcomes,) = outcomes_of("tests.botorch_checks", tmp_path_factory.mktemp("botorch"))
    assert list(outcomes) == CHECKS
    return outcomes


@pytest.mark.parametrize("name", CHECKS)
def test_botorch(name, outcomes):
    assert outcomes[name] is None, outcomes[name]
