"""Hyperparameters to start from, in the units of the data."""

from typing import NamedTuple

import torch
from gpytorch import kernels
from gpytorch.kernels import Kernel
from gpytorch.likelihoods.noise_models import HomoskedasticNoise, MultitaskHomoskedasticNoise
from gpytorch.models import ExactGP
from gpytorch.module import Module
from torch import Tensor

from gpyx.bridge.means import orthonormalizer
from gpyx.fitting.terms import children_of, covariance_node, descend, is_trainable
from gpyx.kernels.anisotropic import AnisotropicKernel
from gpyx.kernels.coregionalization import CoregionalizationKernel
from gpyx.kernels.lonlat import LonLatKernel
from gpyx.kernels.nonstationary import NonstationaryKernel
from gpyx.kernels.tree import Node, output_indices

_FIRST_WIDTH = 0.5
"""The first lengthscale, as a share of the inputs' spread."""
_NARROWING = 4
"""Each summand starts this much narrower than the last, since equal ones would stay equal."""
_IDLE_WIDTH = 10.0
"""A lengthscale, in spreads, at which a column has little say."""
_LINE_SPACING = 0.005
"""In spreads: that of a few hundred rows on a line."""
_NOISE_SHARE = 0.1
_TAIL, _FENCE = 0.1, 5
"""A value is a far outlier if it lies this many times the range between the two tails beyond that range."""
_MAX_ROWS, _PROBE_ROWS = 100_000, 32
"""The most rows that are sorted or searched, and from how many the nearest is sought."""
_ROUNDING = 1e-26
"""A variance below this share of the targets' mean square is float64's rounding error."""


def least_squares_residuals(columns: Tensor, y: Tensor) -> Tensor:
    """In float64."""
    orthonormal = columns.double() @ orthonormalizer(columns)
    return y.double() - orthonormal @ (orthonormal.mT @ y.double())


def noise_floor(variance: Tensor) -> Tensor:
    """The least noise variance to learn, for targets with this variance about their trend."""
    return (1e-8 if variance.dtype == torch.float64 else 1e-6) * variance


def residual_variance(columns: Tensor, y: Tensor) -> Tensor:
    """The variance of `y` about its least-squares trend; where that is zero, a positive stand-in."""
    residuals, targets = least_squares_residuals(columns, y), y.double()
    size = targets.square().mean()
    candidates = (residuals.square().mean(), targets.var(correction=0), size)
    return next((value for value in candidates if value > _ROUNDING * size), size + 1).to(y)


def column_spreads(x: Tensor) -> Tensor:
    """The standard deviation of each column without its far outliers, `(d,)`; 1 for a constant one."""
    ordered = _thinned(x).sort(-2).values
    tail = int(_TAIL * ordered.shape[-2])
    low, high = ordered[..., tail : tail + 1, :], ordered[..., -1 - tail, :].unsqueeze(-2)
    fence = (_FENCE * (high - low)).where(high > low, torch.inf)
    kept = x.where((x >= low - fence) & (x <= high + fence), torch.nan)
    spreads = (kept - kept.nanmean(-2, keepdim=True)).square().nanmean(-2).sqrt()
    return spreads.where(x.amax(-2) > x.amin(-2), 1.0)


def _thinned(x: Tensor) -> Tensor:
    return x[..., :: 1 + x.shape[-2] // _MAX_ROWS, :]


def _spread(node: Node) -> Tensor:
    """The lengthscale of the kernel at which rows lie about one lengthscale from their centre."""
    kernel, x = node
    spreads = column_spreads(x)
    if kernel.lengthscale.shape[-1] == x.shape[-1]:
        return spreads * x.shape[-1] ** 0.5
    varying = spreads.where(x.amax(-2) > x.amin(-2), 0.0)
    return varying.norm().reshape(1) if varying.any() else x.new_ones(1)


class Distances(NamedTuple):
    """Between the rows that reach a kernel, with an entry for each of its lengthscales.

    Attributes:
        spread: As for the first lengthscale.
        spacing: From a typical row to the nearest other place.
        gap: Between a column's neighbouring values, where it is on a grid; far smaller where it is not.
    """

    spread: Tensor
    spacing: Tensor
    gap: Tensor

    @classmethod
    def of(cls, node: Node) -> Distances:
        x, spread = _thinned(node.x).double(), _spread(node).double()
        scaled = (x - x[0]) / spread
        probes = scaled[:: 1 + len(x) // _PROBE_ROWS]
        distances = torch.cdist(probes, scaled, compute_mode="donot_use_mm_for_euclid_dist")
        nearest = distances.where(distances > 0, torch.inf).amin(-1).median()
        spacing, steps = nearest.nan_to_num(posinf=1.0) * spread, x.sort(0).values.diff(dim=0, prepend=x[:1])
        gap = steps.where(steps > 0, torch.nan).nanmedian(0).values.nan_to_num(0.0)
        return cls(spread, spacing, gap if len(gap) == len(spread) else gap.amin(0, keepdim=True))

    @property
    def ratio(self) -> float:
        """Of the longest start to the shortest."""
        return (self.lengthscale(0.0) / self.lengthscale(1.0)).max().item()

    def lengthscale(self, depth: float | Tensor, column: int | None = None) -> Tensor:
        """From the first lengthscale at depth 0 to two spacings at 1; or so for one column, the rest long."""
        longest = _FIRST_WIDTH * self.spread
        # Along one column alone, the rows lie much closer.
        spacing = self.spacing if column is None else self.spread * _LINE_SPACING
        shortest = (2 * spacing).minimum(longest / _NARROWING).maximum(self.gap).minimum(longest)
        result = longest * (shortest / longest) ** depth
        if column is None:
            return result
        return result.where(
            torch.arange(len(result), device=result.device) == column, _IDLE_WIDTH * self.spread
        )

    def is_unresolved(self, lengthscale: Tensor) -> bool:
        """Whether even the nearest rows are as good as independent."""
        return bool((self.spacing / lengthscale).square().mean().sqrt() > 2)


@torch.no_grad()
def start_model(model: ExactGP) -> None:
    """Set all the trainable variances and lengthscales of a model in training mode from its data."""
    if hasattr(model, "set_starting_values"):
        model.set_starting_values(overwrite=True)
        return
    y, node = model.train_targets, covariance_node(model)
    if node is None:
        raise TypeError("The model's covariance must be the output of one kernel.")
    noises = [
        part
        for part in model.likelihood.modules()
        if isinstance(part, HomoskedasticNoise | MultitaskHomoskedasticNoise)
    ]
    indices = (
        output_indices(part.kernel, part.x) for part in descend(node) if part.kernel.active_dims is None
    )
    outputs = next((index for index in indices if index is not None), None)
    groups = [y] if outputs is None else [y[outputs == output] for output in outputs.unique()]
    variance = torch.stack(
        [residual_variance(part.new_ones(len(part), 1), part) for part in groups]
    ).squeeze()
    # A likelihood with a family has a link, so the kernel is not on the targets' scale.
    variance = y.new_ones(()) if hasattr(model.likelihood, "family") else variance
    _start_node(node, (1 - _NOISE_SHARE) * variance, overwrite=True)
    for module in noises:
        noise = variance if variance.numel() == module.noise.numel() else variance.min()
        start_parameter(module, "noise", _NOISE_SHARE * noise, overwrite=True)


@torch.no_grad()
def start_kernel(kernel: Kernel, x: Tensor, variance: Tensor, *, overwrite: bool = False) -> None:
    """Set lengthscales from `x` and output scales from `variance`, a scalar or one an output.

    Frozen parameters are kept, and so are those that the user has set, unless `overwrite` is true.
    """
    _start_node(Node.called_on(kernel, x), variance, overwrite=overwrite)


def _start_node(root: Node, variance: Tensor, *, overwrite: bool) -> None:
    def visit(node: Node, variance: Tensor, width: float) -> None:
        kernel, x = node
        if isinstance(kernel, CoregionalizationKernel):
            start_parameter(kernel, "outputscale", variance, overwrite=overwrite)
            if overwrite and kernel.raw_correlation.requires_grad:
                kernel.raw_correlation.zero_()
            variance = variance.new_ones(())
        elif isinstance(kernel, kernels.ScaleKernel):
            # If one scale serves several outputs, a coregionalisation inside it takes their differences.
            scale = variance.min() if variance.dim() > len(kernel.batch_shape) else variance
            start_parameter(kernel, "outputscale", scale, overwrite=overwrite)
            variance = variance / scale
        elif isinstance(kernel, AnisotropicKernel):
            spreads = column_spreads(x)
            start_parameter(kernel, "stretch", spreads[0] / spreads[1:], overwrite=overwrite)
        elif isinstance(kernel, NonstationaryKernel):
            if not len(kernel.widths):
                kernel.initialize_from_data(x)
        elif isinstance(kernel, LonLatKernel) and kernel.num_dims:
            # The further columns reach the base kernel in units of this lengthscale, so it comes first.
            on_sphere = Node(kernel.on_sphere, kernel.transform(x)[..., :3])
            start_parameter(kernel.on_sphere, "lengthscale", width * _spread(on_sphere), overwrite=overwrite)
            start_parameter(kernel, "range", column_spreads(x)[2:], overwrite=overwrite)
        elif is_trainable(kernel, "lengthscale") and not isinstance(kernel, kernels.PeriodicKernel):
            start_parameter(kernel, "lengthscale", width * _spread(node), overwrite=overwrite)

        for index, child in enumerate(children_of(node)):
            if isinstance(kernel, kernels.AdditiveKernel):
                visit(child, variance / len(kernel.kernels), width / _NARROWING**index)
                continue
            visit(child, variance, width)
            # The first factor of a product that has a scale takes all of the variance.
            if isinstance(child.kernel, kernels.ScaleKernel | CoregionalizationKernel):
                variance = torch.ones_like(variance)

    visit(root, variance, _FIRST_WIDTH)


@torch.no_grad()
def start_parameter(module: Module, name: str, value: Tensor, *, overwrite: bool = False) -> None:
    """Set a constrained parameter, as far as its constraint and its prior allow."""
    raw = getattr(module, f"raw_{name}")
    # GPyTorch creates raw parameters as zeros.
    if not raw.requires_grad or (raw.any() and not overwrite):
        return
    prior = getattr(module, f"{name}_prior", None)
    if prior is not None and not prior.support.check(value).all():
        value = prior.mean
    new_raw = getattr(module, f"raw_{name}_constraint").inverse_transform(value.to(raw))
    raw.copy_(new_raw.where(new_raw.isfinite(), raw))
