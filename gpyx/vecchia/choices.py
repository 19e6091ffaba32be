"""What a `VecchiaKernel`'s defaults stand for, given the data. It is decided here alone."""

from typing import NamedTuple

from gpyx.vecchia.graph.rules import GraphRule

VARIANTS = ("response", "latent", "sgv")
PREDICTIONS = ("nearest", "latent", "sgv", "response_first")

MAX_ROWS_FOR_LATENT = 800
"""For non-Gaussian data. Up to here fill-in costs little, and saves most of SGV's Newton steps."""

MAX_ENTRIES_TO_FILL = {1: 30_000_000, 2: 1_500_000, 3: 300_000, 4: 60_000}
"""By dimension, the n m up to which the latent posterior's fill-in takes some seconds at most."""


class Data(NamedTuple):
    """What the choices depend on."""

    num_rows: int
    num_dims: int  # of the kernel's metric
    is_gaussian: bool


class Choices(NamedTuple):
    variant: str
    prediction: str


def choose(variant: str, prediction: str | None, rule: GraphRule, data: Data) -> Choices:
    """Resolve the options as the user gave them."""
    if variant == "response" and not data.is_gaussian:
        # Conditioning on observations is defined for Gaussian ones only.
        variant = "latent" if data.num_rows <= MAX_ROWS_FOR_LATENT else "sgv"
    if prediction is None:
        # In gaps SGV's own posterior can have a hundred times the prior's variance, so it is no default.
        is_cheap = data.num_rows * rule.num_neighbors <= MAX_ENTRIES_TO_FILL[min(data.num_dims, 4)]
        is_latent = variant == "latent" or (variant == "sgv" and (is_cheap or rule.is_nested(data.num_dims)))
        prediction = "latent" if is_latent else "nearest"
    return Choices(variant, prediction)
