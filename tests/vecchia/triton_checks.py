"""Compiles the Triton kernels for absent cards, in a process without the interpreter.

The back end is called as usual, so each kernel is specialised on its arguments just as at a launch.
"""

import re
import subprocess
import sys
from functools import partial
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch

from gpyx.kernels.profiles import MATERN_12, MATERN_32, SLOPES
from gpyx.vecchia.backends import choice
from gpyx.vecchia.backends.interface import Blocks, Cotangents, Terms
from gpyx.vecchia.backends.pattern import Pattern
from tests.isolated import run_checks

ROWS = 70


def ones(*shape):
    return torch.ones(shape, dtype=torch.float64)


def chain(m):
    rows = torch.arange(ROWS)[:, None] - torch.arange(m + 1)
    return Pattern.from_padded(rows.clamp_min(-1))


def blocks_and_cotangents(m, rank):
    blocks = Blocks(chain(m), ones(ROWS), ones(ROWS), ones(ROWS, rank) if rank else None)
    return blocks, Cotangents(ones(ROWS, m + 1), ones(ROWS, m + 1), ones(ROWS if rank else 0, m + 1))


def terms(backend, m=30, rank=0, profiles=(MATERN_32,), has_adjoint=True):
    blocks, given = blocks_and_cotangents(m, rank)
    count = len(profiles)
    parts = Terms(list(profiles), [2] * count, ones(count), ones(ROWS, 2 * count))
    backend.terms.factor(blocks, parts)
    if has_adjoint:
        backend.terms.adjoint(blocks, parts, given)


def pairs(backend):
    blocks, given = blocks_and_cotangents(30, 0)
    (table,) = backend.pairs.tables(blocks.pattern)
    backend.pairs.factor(blocks, table, ones(len(table.left)), given.weights)
    backend.pairs.adjoint(blocks, table, ones(len(table.left)), given, None)


def sparse(backend):
    pattern, weights = chain(30), ones(ROWS, 31)
    for columns in ones(ROWS, 1), ones(ROWS, 40):
        backend.sparse.multiply(pattern, weights, columns)
        backend.sparse.multiply_transposed(pattern, weights, columns, ROWS)
        backend.sparse.sampled_outer(pattern, columns, columns)
        for transposed in False, True:
            backend.sparse.solve(pattern, weights, columns, transposed)


CALLS = {
    "matern": terms,
    "every profile and features": partial(terms, rank=40, profiles=range(len(SLOPES))),
    "prediction": partial(terms, m=60, rank=40, has_adjoint=False),
    "no neighbours": partial(terms, m=0),
    "pairs": pairs,
    "sparse": sparse,
}


def compiled_kernels(call, architecture):
    import triton
    from triton.backends.compiler import GPUTarget

    from gpyx.vecchia.backends.triton import blocks, sparse
    from gpyx.vecchia.backends.triton.launch import OPTIONS

    def compile_only(kernel, programs, *arguments, **options):
        kernels.add(kernel.warmup(*arguments, grid=(programs,), **options, **OPTIONS))

    kernels = set()
    blocks.launch = sparse.launch = compile_only
    card = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(card)
    call(choice.load("triton"))
    return kernels


def resources(kernel):
    """A thread's registers, and the bytes that did not fit in them."""
    import triton

    with NamedTemporaryFile() as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
        report = subprocess.check_output(command, text=True)
    registers, stack, local = (
        int(re.search(rf"{key}:(\d+)", report)[1]) for key in ("REG", "STACK", "LOCAL")
    )
    return registers, stack + local


def check(call, architecture):
    kernels = compiled_kernels(call, architecture)
    assert kernels
    for kernel in kernels:
        assert resources(kernel)[1] == 0, f"{kernel.name} spills."
        assert not re.search(r"(\b|x)f32\b", kernel.asm["ttir"]), f"{kernel.name} rounds to float32."
        # The one product in int32 is that of two positions in a block.
        assert not re.search(r"muli.*tensor<(?!1x1x32x)\S*i32>", kernel.asm["ttir"]), (
            f"{kernel.name} may overflow."
        )
        assert kernel.metadata.shared <= 48 * 1024, (
            f"{kernel.name} needs more shared memory than all cards have."
        )


def profiles_do_not_share_a_kernel():
    def both(backend):
        for profile in MATERN_32, MATERN_12:
            terms(backend, profiles=[profile], has_adjoint=False)

    assert len({kernel.asm["ptx"] for kernel in compiled_kernels(both, 90)}) == 2


CHECKS = {"specialisation": profiles_do_not_share_a_kernel} | {
    f"{name}, sm_{architecture}": partial(check, call, architecture)
    for name, call in CALLS.items()
    for architecture in (80, 90)
}

if __name__ == "__main__":
    run_checks(CHECKS, sys.argv[1])
