"""Builds each member's scheme, and knows when it has gone stale."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpyx.guards.checks import require_finite
from gpyx.kernels.tree import select_active_dims
from gpyx.vecchia.factor.batch import Problem
from gpyx.vecchia.factor.plan import Plan
from gpyx.vecchia.graph.approximate import in_linear_time
from gpyx.vecchia.graph.neighborhoods import Neighborhoods
from gpyx.vecchia.graph.points import PointSet
from gpyx.vecchia.graph.rules import Graph, GraphRule
from gpyx.vecchia.scheme import auto
from gpyx.vecchia.scheme.auto import Remedy
from gpyx.vecchia.scheme.error import Probes
from gpyx.vecchia.scheme.knots import Knots, KnotSequence
from gpyx.vecchia.scheme.selection import informative_neighbors
from gpyx.vecchia.scheme.sites import Merged, Sites

MAX_DISTORTION = 0.15
"""The drift of the metric that training tolerates. In two dimensions it is a stretch of one axis by half."""

FEATURE_LENIENCY = 2
"""Learned features may drift this much further, since they jitter at every step.

Waiting longer, as for a fixed number of steps, can ruin the fit: stale neighbours remember the signal that
the features once had, and the network is then free to forget it.
"""

MAX_CONTRAST_CHANGE = 0.7
"""A remedy is chosen again once the log of the signal's variation over the noise has moved this far."""

_PROBE_ROWS = 256
_ROUNDING = 1e-9


class Wish(NamedTuple):
    """What a caller wants beyond the rule's own graph. The default is nothing.

    Attributes:
        is_automatic: Whether few rows may be exact, and each term of a sum may have its own knots.
    """

    remedy: Remedy = Remedy()
    merges_rows: bool = False
    is_automatic: bool = False
    tolerance: float = auto.TOLERANCE


class Scheme(NamedTuple):
    """All the discrete choices of one approximation. Its rows are the sites, if there are any.

    Attributes:
        plan: A `Plan`; or inside `sharded`, this rank's `Shard` of it.
        order: The rule's order of the rows.
        is_exact: Whether each row is conditioned on all earlier ones.
        error: The estimated distance from the exact GP, if choosing the remedy has measured it.
    """

    plan: Any
    order: Tensor
    sites: Sites | None
    knots: Tensor
    remedy: Remedy
    error: float | None
    is_exact: bool

    @property
    def is_plain(self) -> bool:
        return self.sites is None and not len(self.knots)

    @property
    def neighbors(self) -> str:
        """What an adaptive rule has resolved to."""
        return "all" if self.is_exact else "informative" if self.remedy.is_informative else "nearest"

    @torch.no_grad()
    def measured_error(self, whole: Problem) -> float:
        """The estimated distance from the exact GP, in nats a row."""
        problem, plan = Merged(whole, self.sites).problem, self.plan
        sets = [problem.kernel.point_set(problem.x), *problem.kernel.summand_sets(problem.x)]
        probes = Probes(problem, Neighborhoods(sets, plan.rows[plan.pattern.order]), plan.width - 1)
        (error,) = probes.error(Knots.at(problem, self.knots), plan.neighbors_of(probes.rows))
        return error * len(problem.x) / len(whole.x)

    def on(self, device: torch.device) -> Scheme:
        parts = self.order.to(device), self.sites and self.sites.on(device), self.knots.to(device)
        return Scheme(self.plan.on(device), *parts, self.remedy, self.error, self.is_exact)


class _Record:
    """A scheme, with what it was made from: the inputs, and measurements on a few near and far pairs."""

    def __init__(self, scheme: Scheme, problem: Problem, wish: Wish) -> None:
        x, self.scheme, self.wish = problem.x, scheme, wish
        self.x, self.is_learned = x.detach().clone(), x.requires_grad
        draws = torch.from_numpy(np.random.default_rng(0).integers(len(scheme.order), size=(2, _PROBE_ROWS)))
        own, far = draws.to(x.device)
        rows = torch.cat([own.unsqueeze(-1), scheme.plan.neighbors_of(own)], -1)
        near = rows.gather(1, (rows >= 0).sum(-1, keepdim=True) - 1).squeeze(-1)
        self._pairs = torch.cat([own, own, near, far])
        self._pairs = self._pairs if scheme.sites is None else scheme.sites.first[self._pairs]
        self._log_distances = self._distances(problem)
        follows_parameters = wish.remedy != Remedy() and not scheme.is_exact
        self.contrasts = self._contrasts(problem) if follows_parameters else None
        distinct = self._log_distances[self._log_distances.isfinite()]
        # In many dimensions all distances are alike, so a small change reorders them.
        spread = float(distinct.std()) if len(distinct) > 1 else 1.0
        self.tolerance = max(_ROUNDING, min(MAX_DISTORTION, spread / 4))

    def keep_metric_of(self, earlier: _Record) -> None:
        """Drift counts from when the neighbours were found."""
        self._pairs, self._log_distances, self.tolerance = (
            earlier._pairs,
            earlier._log_distances,
            earlier.tolerance,
        )

    @torch.no_grad()
    def drift(self, problem: Problem, is_learned: bool) -> list[float]:
        """Whether the inputs are the same or learned, the metric's distortion, and the contrasts' change.

        They are read together, since each reading waits for the GPU.
        """
        is_same = problem.x.new_ones((), dtype=torch.bool)
        if not is_learned:
            own = self.x.to(problem.x)
            is_same, problem = (own == problem.x).all(), problem._replace(x=own)
        # An exact scheme serves any metric.
        distortion = torch.zeros_like(is_same).double() if self.scheme.is_exact else self._distortion(problem)
        change = torch.zeros_like(distortion)
        if self.contrasts is not None:
            change = (self._contrasts(problem) - self.contrasts.to(change)).abs().max()
        return torch.stack([is_same, distortion, change]).tolist()

    def _distortion(self, problem: Problem) -> Tensor:
        """The standard deviation of the log change of distances, which ignores shifts and common scales."""
        changes = (self._distances(problem) - self._log_distances.to(problem.x.device)).clamp(-1e3, 1e3)
        # Pairs that coincided and still do give NaN, and do not count.
        return (changes - changes.nanmean()).square().nanmean().nan_to_num().sqrt()

    def _distances(self, problem: Problem) -> Tensor:
        left, right = problem.kernel.metric(problem.x[self._pairs.to(problem.x.device)]).chunk(2)
        return torch.linalg.vector_norm(left - right, dim=-1).log()

    @torch.no_grad()
    def _contrasts(self, problem: Problem) -> Tensor:
        """For the near and the far pairs, the log of their differences' variance over that of the noise."""
        kernel, x, noise, scale = problem.take(self._pairs.to(problem.x.device))
        left, right = torch.arange(len(x), device=x.device).chunk(2)
        values = kernel.on_pairs(x)(torch.cat([left, right, left]), torch.cat([left, right, right])).view(
            3, 2, -1
        )
        signal = scale * (values[0] + values[1] - 2 * values[2]).mean(-1).abs()
        return (signal / (noise.median() + 1e-12 * scale * values[0].mean())).log1p()


class SchemeCache:
    """Keeps the schemes of the latest inputs, one for each member of their batch."""

    def __init__(self, rule: GraphRule) -> None:
        self.rule = rule
        self.is_frozen = False
        self.is_stale = False
        self.num_builds = 0
        self._records: list[_Record] = []
        self._is_holding = self._is_held = False

    @property
    def latest(self) -> list[Scheme]:
        return [record.scheme for record in self._records]

    def are_exact(self, num_rows: int) -> bool:
        """Whether the latest schemes are the exact GP on so many rows, and not on some subset."""
        return bool(self._records) and all(
            record.scheme.is_exact and len(record.x) == num_rows for record in self._records
        )

    def clear(self) -> None:
        self._records = []

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Keep whichever schemes the first evaluation in this context uses. Contexts may nest."""
        was_holding, self._is_holding = self._is_holding, True
        try:
            yield
        finally:
            self._is_holding, self._is_held = was_holding, self._is_held and was_holding

    def get(self, problems: Sequence[Problem], wish: Wish, *, is_exact: bool) -> list[Scheme]:
        """With `is_exact` they do not depend on earlier calls, unless frozen or held."""
        x = problems[0].x
        self.rule.check_size(len(x))
        # Merged rows would share one gradient.
        wish = wish._replace(merges_rows=False) if x.requires_grad and torch.is_grad_enabled() else wish
        self.is_stale, records = False, self._records
        if len(records) != len(problems) or records[0].x.shape != x.shape:
            records = [self._build(problem, wish) for problem in problems]
        else:
            records = [self._renew(*pair, wish, is_exact) for pair in zip(records, problems, strict=True)]
        if is_exact and records != self._records:
            auto.warn_if_far(max(record.scheme.error or 0.0 for record in records), self.rule.num_neighbors)
        self._records, self._is_held = records, self._is_holding
        return [record.scheme.on(x.device) for record in records]

    def lay_out(self, points: PointSet, order: Tensor, graph: Graph | None = None) -> Any:
        """The plan of `graph`, which by default is the rule's own."""
        return Plan.from_graph(graph or self.rule.build(points, order), points.spatial_order)

    def _renew(self, record: _Record, problem: Problem, wish: Wish, is_exact: bool) -> _Record:
        x, old = problem.x, record.scheme.on(problem.x.device)
        # Learned features move at every step; other inputs change only when the data do.
        is_learned = not is_exact and (x.requires_grad if torch.is_grad_enabled() else record.is_learned)
        fits_metric = fits_parameters = self.is_frozen
        if is_learned or self.is_frozen:
            require_finite(x, "the inputs")
        if not self.is_frozen:
            is_same, distortion, change = record.drift(problem, is_learned)
            if is_same:
                tolerance = (
                    _ROUNDING if is_exact else record.tolerance * (FEATURE_LENIENCY if is_learned else 1)
                )
                fits_metric = not self.rule.follows_metric or distortion <= tolerance
                fits_parameters = change <= (_ROUNDING if is_exact else MAX_CONTRAST_CHANGE)
            else:
                require_finite(x, "the inputs")
        if self._is_held and not (fits_metric and fits_parameters):
            self.is_stale = fits_metric = fits_parameters = True
        if old.sites is not None and not old.sites.fits(problem):
            return self._build(problem, wish)
        earlier = record.wish
        if old.is_exact and self._is_exact(len(old.order), wish):
            # No remedy applies, whichever is wished for.
            earlier = wish._replace(merges_rows=earlier.merges_rows)
        is_same_wish = earlier == wish or (old.sites is None and earlier == wish._replace(merges_rows=True))
        if is_same_wish and fits_metric and fits_parameters:
            return record
        if is_same_wish and fits_parameters and not is_exact:
            renewed = self._build(problem, wish._replace(remedy=old.remedy))
            renewed.wish, renewed.contrasts = wish, record.contrasts
            return renewed
        return self._build(problem, wish, record if fits_metric else None)

    @torch.no_grad()
    def _build(self, whole: Problem, wish: Wish, earlier: _Record | None = None) -> _Record:
        """The nearest neighbours of an `earlier` record are kept, if they still serve."""
        require_finite(whole.x, "the inputs")
        sites = Sites.find(whole) if wish.merges_rows else None
        problem, m = Merged(whole, sites).problem, self.rule.num_neighbors
        kernel, x, n = problem.kernel, problem.x, len(problem.x)
        if self.rule.follows_metric:
            points = kernel.point_set(x)
        else:
            points = PointSet(select_active_dims(kernel.kernel, x.detach()).double())
        require_finite(points.points, "the inputs over their lengthscales", "Check the kernel's parameters.")
        old = None if earlier is None or len(earlier.scheme.order) != n else earlier.scheme.on(x.device)
        quick = self._quickened(points)
        order = self.rule.order(quick) if old is None else old.order
        remedy, knots, graph, error = wish.remedy, order[:0], None, None
        if is_exact := self._is_exact(n, wish):
            remedy, error, graph = Remedy(), 0.0, Graph.previous(order, n - 1)
        elif remedy != Remedy():
            search = Neighborhoods([points, *kernel.summand_sets(x)], order)
            sequence = KnotSequence(problem, order, remedy.rank or 0, by_term=wish.is_automatic)
            if None in remedy:
                remedy, error = auto.training_remedy(problem, search, sequence, m, remedy, wish.tolerance)
                error *= n / len(whole.x)
            knots = sequence.first(remedy.rank or 0)
            if remedy.is_informative and m:
                search = Neighborhoods([quick, *map(self._quickened, search.sets[1:])], order)
                rows = quick.spatial_order
                table = informative_neighbors(problem, Knots.at(problem, knots), search, rows, m)
                graph = Graph.from_rows(order, rows, table)
        is_reusable = old is not None and graph is None and not (old.remedy.is_informative or old.is_exact)
        plan = old.plan if old is not None and is_reusable else self.lay_out(quick, order, graph)
        self.num_builds += not is_reusable
        scheme = Scheme(plan, order, sites, knots, remedy, error, is_exact)
        if error and quick is not points and isinstance(plan, Plan):
            # The remedy was chosen under exact searches.
            scheme = scheme._replace(error=scheme.measured_error(whole))
        record = _Record(scheme, whole, wish)
        if earlier is not None and is_reusable:
            record.keep_metric_of(earlier)
        return record

    def _quickened(self, points: PointSet) -> PointSet:
        return in_linear_time(points) if self.rule.is_named("auto") else points

    def _is_exact(self, n: int, wish: Wish) -> bool:
        is_small = n <= self.rule.num_neighbors + 1 or (wish.is_automatic and n <= auto.MAX_EXACT_ROWS)
        return is_small and not isinstance(self.rule.neighbors, Tensor)

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_records": self._records if self.is_frozen else []}
