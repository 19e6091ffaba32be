"""What a step asks of a GPU, counted on the simulated one."""

import gpytorch
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gpyx
from gpyx.vecchia.backends import choice
from gpyx.vecchia.scheme import auto
from tests.simulated_gpu import GPU, interpreted_triton, simulated_gpu
from tests.support import StockGP, assert_each_near, assert_near, log_likelihood, wave
from tests.vecchia.oracles import gradients, matern
from tests.vecchia.test_kernel import IgnoresDiag


class Costs(TorchDispatchMode):
    """Counts the operations that are not views, and the bytes of all the new tensors, freed or not."""

    operations = allocated = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def sizes(values):
            storages = (
                leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)
            )
            return {storage.data_ptr(): storage.nbytes() for storage in storages}

        result, given = func(*args, **(kwargs or {})), sizes((args, kwargs))
        self.operations += not func.is_view
        self.allocated += sum(size for address, size in sizes(result).items() if address not in given)
        return result


def second_step(n, kernel, has_triton):
    """Its costs and its waits, after a first on the CPU has found the graph. Checks its results too."""
    model = StockGP(*wave(n), kernel, mean=gpytorch.means.ConstantMean())
    with pytest.MonkeyPatch.context() as on_host:
        on_host.setattr(choice, "runs_triton", lambda device: False)
        value = log_likelihood(model)
        expected = value, gradients(value, model)
    with Costs() as costs, simulated_gpu(has_triton) as waits:
        with torch.no_grad():
            kernel.refresh_plan()
            log_likelihood(model.to(GPU))
        costs.operations = costs.allocated = 0
        waits.clear()
        value = log_likelihood(model)
        actual = value, gradients(value, model)
        counts = costs.operations, costs.allocated, len(waits)
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair)
    return counts


@pytest.mark.parametrize("neighbors", ["nearest", "auto"])
def test_a_triton_step_waits_three_times_and_takes_2_kb_a_row(neighbors, monkeypatch):
    launches = interpreted_triton(monkeypatch, tile_entries=2**16)
    monkeypatch.setattr(choice, "MAX_UNCOMPILED_ROWS", 0)
    monkeypatch.setattr(auto, "MAX_EXACT_ROWS", 0)
    (operations, allocated, waits), (more_operations, more_allocated, more_waits) = (
        second_step(n, gpyx.VecchiaKernel(matern(1.5, 0.03), 30, neighbors=neighbors), has_triton=True)
        for n in (40, 120)
    )
    assert waits == more_waits <= 3 and operations == more_operations
    assert (more_allocated - allocated) / 80 <= 2048
    assert launches[-5:] == ["_factor", "_gather", "_sample", "_scatter", "_adjoint"]


def test_a_kernel_without_a_diagonal_takes_few_large_tiles():
    counts = [
        second_step(n, gpyx.VecchiaKernel(IgnoresDiag(), 10, neighbors="nearest"), has_triton=False)[::2]
        for n in (200, 780)
    ]
    assert counts[0] == counts[1]


def test_triton_predicts_and_samples_as_the_cpu_does(monkeypatch):
    def results(device):
        kernel = gpyx.VecchiaKernel(matern(), 6, neighbors="nearest", rank=5)
        model = StockGP(*wave(40), kernel).to(device)
        value = log_likelihood(model)
        covariance = model.likelihood(model(*model.train_inputs)).lazy_covariance_matrix
        sample = covariance.root_decomposition().root @ wave(40, seed=1)[0].to(device)
        prediction = model.eval()(wave(20, seed=2)[0].to(device))
        return prediction.variance, prediction.mean, value, gradients(value, model), sample

    expected = results("cpu")
    launches = interpreted_triton(monkeypatch)
    monkeypatch.setattr(choice, "MAX_UNCOMPILED_ROWS", 0)
    with simulated_gpu(has_triton=True):
        actual = results(GPU)
    assert_each_near(actual[0], expected[0])
    for pair in zip(actual[1:], expected[1:], strict=True):
        assert_near(*pair)
    assert launches.count("_gather") > 10


@pytest.mark.parametrize("is_frozen", [False, True])
def test_inputs_that_turn_to_nan_are_still_named(is_frozen):
    with simulated_gpu():
        model = StockGP(*wave(40), gpyx.VecchiaKernel(matern(), 5).freeze_plan(is_frozen)).to(GPU)
        log_likelihood(model)
        model.train_inputs[0][7, 1] = torch.inf
        with pytest.raises(ValueError, match="Row 7 of the inputs"):
            log_likelihood(model)
