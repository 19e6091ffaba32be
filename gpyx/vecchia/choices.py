"""What a `VecchiaKernel`'s defaults stand for. All that needs no look at the kernel's values is decided here;
`scheme/auto.py` fills in the rest.
"""

from dataclasses import dataclass

from gpyx.vecchia.graph.rules import GraphRule
from gpyx.vecchia.predict.conditioning import Request
from gpyx.vecchia.scheme.auto import LATENT_TOLERANCE, MAX_EXACT_ROWS, TOLERANCE, Remedy
from gpyx.vecchia.scheme.cache import Wish

VARIANTS = ("response", "latent", "sgv")
LATENT_PREDICTIONS = ("latent", "sgv", "response_first")
PREDICTIONS = ("multiscale", "nearest", "exact", *LATENT_PREDICTIONS)

MAX_ROWS_FOR_LATENT = 800
"""For non-Gaussian data. Up to here fill-in costs little, and saves most of SGV's Newton steps."""

MIN_PREDICTION_NEIGHBORS, MOST_ADDED_FOR_PREDICTION = 24, 60


@dataclass
class Latest:
    """The training data that a kernel has last seen, and how it has last predicted."""

    num_rows: int = 0
    is_gaussian: bool = True
    predictor: str = ""


def variant_for(variant: str, data: Latest) -> str:
    if variant != "response" or data.is_gaussian:
        return variant
    # Conditioning on observations is defined for Gaussian ones only.
    return "latent" if data.num_rows <= MAX_ROWS_FOR_LATENT else "sgv"


def request_for(
    rule: GraphRule, rank: int | None, variant: str, kind: str | None, count: int | None, data: Latest
) -> Request:
    """How to predict, from the options as the user gave them."""
    m, is_auto, is_default = rule.num_neighbors, rule.is_named("auto"), count is None
    if kind is None:
        # A named rule with a given count is a textbook model.
        kind = (
            "latent" if variant == "latent" else "multiscale" if rule.is_adaptive or is_default else "nearest"
        )
    if count is None:
        count = max(MIN_PREDICTION_NEIGHBORS, m + min(m, MOST_ADDED_FOR_PREDICTION))
        # SGV is chosen for noisy data, where more rows count, and a named rule gets no knots for that.
        count *= 2 if variant == "sgv" and data.is_gaussian and not is_auto else 1
    # With so few rows, one factorisation of them all is cheaper than one for each new row.
    few = MAX_EXACT_ROWS if is_auto else min(4 * count, MAX_EXACT_ROWS // 2)
    max_dense_rows = max(count, few if is_default else 0, m + 1 if isinstance(rule.neighbors, str) else 0)
    has_maximin_order = rule.follows_metric and isinstance(rule.ordering, str) and rule.ordering == "maximin"
    # A non-Gaussian row says little, so under any rule a few dozen would fall far short.
    adapts = is_auto or (is_default and kind == "multiscale" and not data.is_gaussian)
    return Request(
        kind, count, max_dense_rows, has_maximin_order, adapts and rank is None, adapts and is_default
    )


def predicts_with_scheme(rule: GraphRule, rank: int | None, request: Request, num_rows: int) -> bool:
    """Whether a prediction from observations needs the sites, the knots or the factor of training."""
    has_use = rule.is_adaptive or bool(rank) or request.kind == "exact" or request.may_add_knots
    return has_use and num_rows > request.max_dense_rows


def wish_for(rule: GraphRule, rank: int | None, *, is_rough: bool, is_gaussian: bool) -> Wish:
    """For the response variant. A rough scheme is for the first stages of a fit."""
    is_auto = rule.is_named("auto")
    remedy = Remedy(
        None if is_auto and rank is None else rank or 0, None if is_auto else rule.is_named("informative")
    )
    tolerance = TOLERANCE if is_gaussian else LATENT_TOLERANCE
    return Wish(Remedy() if is_rough else remedy, rule.is_adaptive, is_auto and rank is None, tolerance)


def graph_only(rule: GraphRule) -> Wish:
    """For those who need one plan over all the rows, and nothing else: minibatches and latent values."""
    return Wish(Remedy(0, rule.is_named("informative")))
