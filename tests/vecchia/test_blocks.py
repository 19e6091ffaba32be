"""The block algebra and the sparse algebra, on each implementation, against dense algebra."""

import pytest
import torch
from gpytorch import kernels
from linear_operator.utils.warnings import NumericalWarning

import gpyx
from gpyx.vecchia.backends import choice
from gpyx.vecchia.backends.pattern import Pattern
from gpyx.vecchia.factor import conditionals, sparse
from gpyx.vecchia.factor.conditionals import conditional_weights
from gpyx.vecchia.factor.covariance import MemberKernel
from tests.support import assert_near, wave
from tests.vecchia.oracles import dense_factor, gradients, matern

KERNELS = {
    "matern12": lambda: matern(0.5),
    "matern32": lambda: matern(1.5, [0.3, 0.6]),
    "matern52": lambda: matern(2.5),
    "sum": lambda: matern(0.5, active_dims=[1]) + kernels.ScaleKernel(kernels.RBFKernel()),
    "product": lambda: kernels.RQKernel() * kernels.PeriodicKernel(),
}


def rows_and_pattern(x, m, grouped=False):
    own = torch.arange(len(x), device=x.device)
    if not grouped:
        rows = torch.cat([own[:, None], gpyx.ordered_neighbors(x, m)], -1)
        return rows, Pattern.from_padded(rows)
    # Runs of five rows, each conditioned on the run before it too.
    rows = own[:, None] - own[:10]
    rows = rows.where(rows >= (own[:, None] // 5 * 5 - 5).clamp_min(0), -1)
    groups = [torch.nn.functional.pad(run.flip(0), (0, 5 - len(run)), value=-1) for run in own.split(5)]
    return rows, Pattern.from_padded(rows, groups=torch.stack(groups))


def scattered(pattern, weights):
    return weights.new_zeros(len(weights), len(weights)).scatter_add(
        1, pattern.indices.long(), weights * pattern.is_entry
    )


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.interpreted
def test_weights_and_their_gradients(name, grouped, backend, device):
    kernel, x = KERNELS[name]().double().to(device), wave(43)[0].to(device).requires_grad_()
    noise = (0.05 + torch.rand(43).to(x)).requires_grad_()
    rows, pattern = rows_and_pattern(x, 6, grouped)
    actual = scattered(pattern, conditional_weights(MemberKernel(kernel, (), ()), x, noise, pattern))
    pairs = torch.cartesian_prod(rows[:, 0], rows[:, 0])
    covariance = kernel(x[pairs[:, 0]], x[pairs[:, 1]], diag=True).view(43, 43)
    expected = dense_factor(covariance + noise.diag(), rows)
    assert_near(actual, expected)
    cotangent = torch.randn_like(actual)
    assert_near(*(gradients(factor * cotangent, kernel, x, noise) for factor in (actual, expected)))


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_many_columns_and_repeated_rows_give_the_compiled_loops_result(nu):
    kernel, x = matern(nu, [1.0] * 12), wave(25, 12)[0].repeat(2, 1)[:30]
    pattern, cotangent, results = rows_and_pattern(x, 8)[1], torch.randn(30, 9).to(x), []
    for num_rows_in_all in 30, 10_000:
        arguments = MemberKernel(kernel, (), ()), x.requires_grad_(), x.new_full((30,), 0.1), pattern
        weights = conditional_weights(*arguments, num_rows_in_all=num_rows_in_all)
        results.append([weights, gradients(weights * cotangent, kernel, x)])
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected)


@pytest.mark.parametrize("name", ["matern32", "product"])
def test_the_widest_compiled_blocks_match_dense_algebra(name):
    width = choice.MAX_COMPILED_WIDTH + choice.SPARE_WIDTH
    kernel, x = KERNELS[name]().double(), wave(2 * width)[0]
    pattern = Pattern.from_padded(torch.arange(2 * width).view(2, width))
    assert choice.for_blocks(pattern, 10_000).name == "numba"
    noise = x.new_full((len(x),), 0.1)
    weights = conditional_weights(MemberKernel(kernel, (), ()), x, noise, pattern, num_rows_in_all=10_000)
    covariances = kernel(x.view(2, width, -1)).to_dense() + noise[:width].diag()
    column = torch.cholesky_inverse(torch.linalg.cholesky(covariances))[:, 0]
    assert_near(weights, column / column[:, :1].sqrt())


def test_recomputing_the_kernel_keeps_its_gradients(monkeypatch):
    kernel, x = KERNELS["product"]().double(), wave(60)[0].requires_grad_()
    _, pattern = rows_and_pattern(x, 6)

    def compute():
        weights = conditional_weights(MemberKernel(kernel, (), ()), x, torch.ones(60), pattern)
        return gradients(weights.square(), kernel, x)

    expected = compute()
    monkeypatch.setattr(conditionals, "MAX_RECORDED_PAIRS", 0)
    assert_near(compute(), expected)


@pytest.mark.interpreted
def test_only_singular_blocks_get_jitter(backend, device):
    x = wave(40)[0].to(device)
    x[-1] = x[-2]
    rows, pattern = rows_and_pattern(x, 4)
    kernel = matern(0.5, outputscale=1e-12).to(device)
    with pytest.warns(NumericalWarning, match="jitter") as caught:
        weights = conditional_weights(MemberKernel(kernel, (), ()), x, x.new_zeros(40), pattern)
    assert len(caught) == 1 and weights.isfinite().all()
    distances = torch.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist")
    expected = dense_factor(kernel.outputscale * (-distances / 0.3).exp(), rows[:-1])
    assert_near(scattered(pattern, weights)[:-1], expected, 1e-11)


@pytest.mark.parametrize(
    ("function", "definition"),
    [
        (sparse.multiply, lambda w, b: w @ b),
        (sparse.multiply_transposed, lambda w, b: w.T @ b),
        (sparse.solve, lambda w, b: w.inverse() @ b),
        (sparse.solve_transposed, lambda w, b: w.T.inverse() @ b),
        (
            lambda p, w, b: sparse.variances(p, w)[:, None] * b,
            lambda w, b: (w.T @ w).inverse().diag()[:, None] * b,
        ),
    ],
)
@pytest.mark.interpreted
def test_sparse_algebra_in_any_storage_order(function, definition, backend, device):
    rows, _ = rows_and_pattern(wave(70)[0].to(device), 5)
    slots = torch.randperm(70).to(device)
    pattern = Pattern.from_padded(slots[rows].where(rows >= 0, -1)[slots.argsort()], slots)
    weights = torch.rand(70, 6).double().to(device) + 3 * torch.eye(6).to(device)[0]
    inputs = [weights.requires_grad_(), torch.randn(70, 3).to(weights).requires_grad_()]
    actual, expected = function(pattern, *inputs), definition(scattered(pattern, weights), inputs[1])
    assert_near(actual, expected)
    for pair in zip(
        *(torch.autograd.grad(result.sin().sum(), inputs) for result in (actual, expected)), strict=True
    ):
        assert_near(*pair)


@pytest.mark.parametrize(("grouped", "by_entry"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize(("name", "rank"), [("matern32", 8), ("product", 11)])
@pytest.mark.interpreted
def test_features_are_taken_off_and_each_entry_may_have_its_own_noise(
    name, rank, grouped, by_entry, backend, device
):
    kernel, x = KERNELS[name]().double().to(device), wave(23)[0].to(device).requires_grad_()
    rows, pattern = rows_and_pattern(x, 6, grouped)
    noise = (0.5 + torch.rand(rows.shape if by_entry else 23).to(x)).requires_grad_()
    features = (0.05 * torch.randn(23, rank).to(x)).requires_grad_()
    actual = scattered(
        pattern, conditional_weights(MemberKernel(kernel, (), ()), x, noise, pattern, features)
    )
    rest = kernel(x, x + 0).to_dense() - features @ features.T
    spread = scattered(pattern, noise) if by_entry else noise.expand(23, -1)
    expected = torch.cat(
        [dense_factor(rest + own.diag(), row[None]) for own, row in zip(spread, rows, strict=True)]
    )
    assert_near(actual, expected)
    cotangent = torch.randn_like(actual)
    assert_near(
        *(gradients(factor * cotangent, kernel, x, noise, features) for factor in (actual, expected)), 1e-7
    )


@pytest.mark.parametrize("num_columns", [8, 72, 131])
def test_transposed_products_with_many_columns(num_columns, backend):
    rows, pattern = rows_and_pattern(wave(70)[0], 5)
    weights, columns = torch.rand(70, 6).double() * (rows >= 0), torch.randn(70, num_columns).double()
    dense = weights.new_zeros(70, 70).scatter_add(1, rows.clamp_min(0), weights)
    assert_near(sparse.multiply_transposed(pattern, weights, columns), dense.T @ columns)


def test_wide_features_are_right_whichever_variables_a_block_shares_with_the_last(backend):
    # Variables 4,096 apart compete for one entry in the compiled loop's table of slots.
    pool = torch.cat([torch.arange(8), 4096 + torch.arange(8)])
    rows = pool[torch.rand(60, 16).argsort()[:, :11]].where(
        torch.arange(11) < torch.randint(1, 12, (60, 1)), -1
    )
    kernel, x, features = matern(1.5), wave(4104)[0], 0.01 * torch.randn(4104, 300).double()
    actual = conditional_weights(
        MemberKernel(kernel, (), ()), x, x.new_ones(4104), Pattern.from_padded(rows), features
    )
    for weights, row in zip(actual, rows, strict=True):
        own = row[row >= 0]
        rest = kernel(x[own]).to_dense() + torch.eye(len(own)) - features[own] @ features[own].T
        first = rest.inverse()[0]
        assert_near(weights[: len(own)], first / first[0].sqrt())
