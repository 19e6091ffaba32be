"""Keeps caches usable after a call under `torch.inference_mode`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def lasting_tensors() -> Iterator[None]:
    """Turn inference mode into `no_grad`, since autograd refuses for good any tensor that is made in it."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            yield
    else:
        yield


@contextmanager
def as_when_made(had_graph: bool) -> Iterator[None]:
    """For work that was put off and is then kept: a first use under `no_grad` must not cost later ones."""
    with lasting_tensors(), torch.set_grad_enabled(had_graph or torch.is_grad_enabled()):
        yield
