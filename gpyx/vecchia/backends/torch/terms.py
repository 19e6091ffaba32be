"""Blocks of a sum of stationary terms, a chunk at a time. With no table of pairs, any number of rows fits."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gpyx.kernels.profiles import evaluate_profile
from gpyx.vecchia.backends.interface import Blocks, Cotangents, Terms
from gpyx.vecchia.backends.torch.blocks import blocks_at_once, factorise, pull_back, variables, write_weights


def factor(blocks: Blocks, terms: Terms) -> Tensor:
    weights = blocks.jitter.new_zeros(blocks.pattern.indices.shape)
    for chunk, groups in _chunks(blocks, terms):
        matrices = _covariances(terms, variables(blocks.pattern, groups))
        write_weights(blocks.pattern, groups, *factorise(chunk, groups, matrices), weights)
    return weights


def adjoint(blocks: Blocks, terms: Terms, given: Cotangents) -> list[Tensor]:
    variances, coordinates = leaves = [part.detach().requires_grad_() for part in terms[2:]]
    totals = [*map(torch.zeros_like, leaves), blocks.jitter.new_zeros(blocks.diagonal.numel())]
    terms = terms._replace(variances=variances, coordinates=coordinates)
    for chunk, groups in _chunks(blocks, terms):
        with torch.enable_grad():
            matrices = _covariances(terms, variables(blocks.pattern, groups))
        lower, _ = factorise(chunk, groups, matrices.detach().clone())
        by_matrices = pull_back(chunk, groups, lower, given, totals[2])
        for total, gradient in zip(totals, torch.autograd.grad(matrices, leaves, by_matrices), strict=False):
            total += gradient
    return totals


def _chunks(blocks: Blocks, terms: Terms) -> Iterator[tuple[Blocks, Tensor]]:
    width, rank = blocks.pattern.width, 0 if blocks.features is None else blocks.features.shape[1]
    size = blocks_at_once(blocks.pattern, width * max(width * sum(terms.widths), rank))
    for jitter, groups in zip(blocks.jitter.split(size), blocks.pattern.blocks.split(size), strict=True):
        yield blocks._replace(jitter=jitter), groups


def _covariances(terms: Terms, listed: Tensor) -> Tensor:
    parts = terms.coordinates[listed].split(terms.widths, -1)
    first, *others = (
        variance * evaluate_profile(profile, _squared_distances(local))[0]
        for profile, variance, local in zip(terms.profiles, terms.variances, parts, strict=True)
    )
    return sum(others, first)


def _squared_distances(local: Tensor) -> Tensor:
    # The norm reads the differences once, where squaring them would make a second array of their size.
    return torch.linalg.vector_norm(local.unsqueeze(1) - local.unsqueeze(2), dim=-1).square()
