"""Runs everything that needs a real GPU within nine minutes, and writes what it prints to one Markdown file.

The most valuable parts come first, and one that fails does not stop the others. The trace of a training step is saved
beside the report.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, NamedTuple

import psutil

ROOT = Path(__file__).resolve().parent.parent
ALL_SECONDS = 530


class Part(NamedTuple):
    """Python's arguments, and the seconds that they may take."""

    name: str
    arguments: list[str]
    seconds: float = ALL_SECONDS


def list_parts(report: Path, scratch: str, rehearses: bool) -> tuple[list[Part], list[Part]]:
    """Returns the parts that time something, and so need the GPU alone, and those that can share it."""

    def benchmark(name: str, *arguments: str) -> list[str]:
        return [str(ROOT / "benchmarks" / name), *arguments, *["--rehearse"] * rehearses]

    def notebook(name: str, *parameters: str) -> list[str]:
        files = [str(ROOT / "notebooks" / name), f"{scratch}/{name}"]
        where = ["-p", "directory", f"{scratch}/{name}.runs"]
        return ["-m", "papermill", *files, "--log-output", "--no-progress-bar", *where, *parameters]

    timings = [
        Part("muon", benchmark("muon_gpu.py", "llama-8b-4-layers"), 150),
        Part("step", benchmark("model_gpu.py", "step", "--trace", str(report.with_suffix(".xplane.pb"))), 170),
        Part("doctor", ["-m", "workbench", "doctor"], 90),
        Part("attention", benchmark("model_gpu.py", "attention"), 90),
        Part("experts", benchmark("model_gpu.py", "experts"), 60),
    ]
    checks = [
        Part("forms", benchmark("model_gpu.py", "forms")),
        Part("quickstart", notebook("00_quickstart.ipynb")),
        Part("panel", notebook("04_pause_and_resume.ipynb", "-p", "virtual", str(rehearses))),
    ]
    return timings, checks


def kill_with_children(pid: int) -> None:
    """A notebook's kernel and a run's workers would otherwise keep the GPU."""
    parent = psutil.Process(pid)
    for process in [*parent.children(recursive=True), parent]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def run_part(part: Part, seconds: float, output: IO[str], is_alone: bool) -> bool:
    """Writes a part's section to `output` while it runs, and returns whether it passed."""
    began = time.perf_counter()
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": str(is_alone).lower(), "PYTHONUNBUFFERED": "1"}
    print(f"## {part.name}\n\n```", file=output, flush=True)
    process = subprocess.Popen([sys.executable, *part.arguments], stdout=output, stderr=output, env=environment)
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        kill_with_children(process.pid)
        print(f"\nIt ran out of time. Run it alone, with --only {part.name}.", file=output)
    passed = process.wait() == 0
    verdict = f"{part.name} {'passed' if passed else 'FAILED'} in {time.perf_counter() - began:.0f} s."
    print(f"```\n\n{verdict}\n", file=output, flush=True)
    print(verdict, flush=True)
    return passed


def main() -> None:
    names = [part.name for parts in list_parts(Path("report"), "", False) for part in parts]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="the Markdown file to write")
    parser.add_argument("--only", nargs="+", choices=names, help="run only these parts, with all the time")
    parser.add_argument("--rehearse", action="store_true", help="run at tiny sizes, on any device")
    options = parser.parse_args()
    deadline = time.perf_counter() + ALL_SECONDS

    def seconds_for(part: Part) -> float:
        left = deadline - time.perf_counter()
        return left if options.only or options.rehearse else min(part.seconds, left)

    options.report.write_text("")
    with tempfile.TemporaryDirectory() as scratch, options.report.open("a") as report:

        def run_beside_others(part: Part) -> bool:
            with tempfile.TemporaryFile("a+") as section:
                passed = run_part(part, seconds_for(part), section, is_alone=False)
                section.seek(0)
                print(section.read(), end="", file=report, flush=True)
            return passed

        listed = list_parts(options.report, scratch, options.rehearse)
        timings, checks = ([part for part in parts if part.name in (options.only or names)] for parts in listed)
        verdicts = [run_part(part, seconds_for(part), report, is_alone=True) for part in timings]
        with ThreadPoolExecutor() as pool:
            verdicts += pool.map(run_beside_others, checks)
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
