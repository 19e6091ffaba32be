"""Every example, and every Python block of the README and the docs, runs."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import gpyx

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()
]


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("Agg")
    yield
    plt.close("all")


def run(script, *arguments):
    """In this process, unless the script imports BoTorch, which changes GPyTorch's global settings."""
    if "botorch" in script.read_text():
        subprocess.run([sys.executable, script, *arguments], check=True)
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [str(script), *arguments])
        runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_runs_and_saves_its_picture(script):
    has_picture = "--output" in script.read_text()
    run(script, "--quick", *(["--output", "picture.png"] if has_picture else []))
    assert not has_picture or plt.imread("picture.png").std() > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_blocks_of_a_page_run_in_order(page, tmp_path):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    (tmp_path / "blocks.py").write_text("\n".join(blocks))
    run(tmp_path / "blocks.py")


def test_the_api_page_lists_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    assert not [name for name in gpyx.__all__ if f"`{name}" not in page]


def test_importing_loads_no_slow_optional_package():
    slow = ["numba", "sklearn", "matplotlib", "pymetis", "scipy.sparse", "scipy.special", "scipy.optimize"]
    script = f"import sys, gpyx; sys.exit(', '.join(set({slow}) & set(sys.modules)) or None)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
