"""The compiled code follows its sources, and needs no folder to write to."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gpyx

LOOP = """
from gpyx.parallel.compiler import compiled, inlined
from gpyx.middle import evaluate_profile

profile = inlined(evaluate_profile)

@compiled
def value():
    return profile()
"""
SCRIPT = "from gpyx.loop import value; print(value(), sum(value.stats.cache_hits.values()))"


@pytest.fixture
def package(tmp_path):
    """The compiler's module, a loop, and a helper that the loop reaches through a third module."""
    root = tmp_path / "gpyx"
    (root / "parallel").mkdir(parents=True)
    shutil.copy(Path(gpyx.__file__).parent / "parallel" / "compiler.py", root / "parallel")
    (root / "__init__.py").touch()
    (root / "loop.py").write_text(LOOP)
    (root / "middle.py").write_text("from gpyx.helper import evaluate_profile")
    (root / "helper.py").write_text("def evaluate_profile(): return 1")
    return root


def value_and_cache_hits(package, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"} | variables
    command = [sys.executable, "-B", "-c", SCRIPT]
    output = subprocess.check_output(command, cwd=package.parent, env=environment)
    return list(map(int, output.split()))


def test_a_change_to_an_inlined_helper_in_another_file_is_compiled_again(package):
    assert [value_and_cache_hits(package) for _ in range(2)] == [[1, 0], [1, 1]]
    (package / "helper.py").write_text("def evaluate_profile(): return 2")
    assert value_and_cache_hits(package) == [2, 0]


def test_without_a_writable_folder_it_compiles_in_memory(package):
    # A file where a folder should be stops the superuser too.
    (blocked := package / "__pycache__").touch()
    assert value_and_cache_hits(package, HOME=str(blocked), XDG_CACHE_HOME=str(blocked)) == [1, 0]
    assert not list(package.parent.rglob("*.nbi"))
