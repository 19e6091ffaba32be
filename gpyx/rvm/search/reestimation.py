"""The fixed-point update of MacKay (1992) and Tipping (2001)."""

from gpyx.rvm.search.evidence import ActiveSet

MIN_GAMMA = 1e-5
"""A column that the data determine less than this is pruned, once the evidence is higher without it."""

MIN_FREEDOM = 1e-6  # keeps the noise finite when the weights use up all the degrees of freedom


def reestimate(active: ActiveSet, noise_bounds: tuple[float, float]) -> ActiveSet:
    """Update every precision and the noise once, from a set whose noise is fixed. Cost: O(r^3)."""
    if not active.is_valid:
        raise ValueError("The prior variances are too large for the noise. Start from larger precisions.")
    weights, gamma = active.weights, active.gamma
    noise, (lower, upper) = active.noise, noise_bounds
    if lower < upper:
        noise = min(max(residual_noise(active), lower), upper)
    is_pruned = (gamma < MIN_GAMMA) & (active.excess < -gamma)
    ratio = (weights.square() / (gamma * noise)).masked_fill_(is_pruned, 0.0)
    return active.with_ratio(ratio, active.targets.with_noise(noise))


def residual_noise(active: ActiveSet) -> float:
    """The squared residuals over the degrees of freedom that the weights leave."""
    targets, weights = active.targets, active.weights
    misfit = targets.square + (weights @ (active.gram @ weights - 2 * active.projection)).item()
    return misfit / max(targets.num_rows - active.determination.trace().item(), MIN_FREEDOM)
