"""Checks that need processes of their own, reported to pytest one by one."""

import json
import subprocess
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch


def run_checks(checks, report, between=lambda: None):
    """In the other process: run the named functions, and write each one's traceback or None to `report`."""
    outcomes = dict.fromkeys(checks)
    for name, check in checks.items():
        torch.manual_seed(0)
        try:
            check()
        except Exception, pytest.fail.Exception:
            outcomes[name] = traceback.format_exc()
        between()
    Path(report).write_text(json.dumps(outcomes))


def outcomes_of(module, folder, count=1, environment=None):
    """Run `module REPORT NUMBER` in `count` processes at once, and return their reports."""
    reports = [folder / f"{number}.json" for number in range(count)]
    with ExitStack() as stack:
        processes = []
        for number, report in enumerate(reports):
            command = [sys.executable, "-m", module, report, str(number)]
            processes.append(subprocess.Popen(command, cwd=Path(__file__).parents[1], env=environment))
            stack.callback(processes[-1].kill)
        codes = [process.wait(900) for process in processes]
    assert codes == [0] * count, f"{module} exited with {codes}."
    return [json.loads(report.read_text()) for report in reports]
