"""`benchmarks/gpu.py` is rehearsed on the CPU, since a GPU is rarely at hand."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import workbench as wb

SCRIPT = Path(__file__).parents[2] / "benchmarks/gpu.py"


def run(report, *arguments):
    finished = subprocess.run([sys.executable, SCRIPT, report, *arguments], capture_output=True, cwd=report.parent)
    return finished.returncode, re.findall(r"^(\w+) (passed|FAILED) in", report.read_text(), re.M)


@pytest.mark.thorough
def test_every_part_passes_at_tiny_sizes_and_the_steps_trace_comes_back(tmp_path):
    status, verdicts = run(tmp_path / "report.md", "--rehearse")
    assert status == 0 and len(verdicts) == 8, (tmp_path / "report.md").read_text()
    assert len(wb.load_profile(tmp_path / "report.xplane.pb").table()) > 100


@pytest.mark.thorough
def test_it_goes_on_after_a_part_fails(tmp_path):
    status, verdicts = run(tmp_path / "report.md", "--only", "experts", "muon")
    assert (status, verdicts) == (1, [("muon", "FAILED"), ("experts", "FAILED")])
    assert "JAX finds no accelerator" in (tmp_path / "report.md").read_text()
