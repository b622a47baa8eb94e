"""Runs everything that needs a real GPU, in under ten minutes, and writes what it printed to one Markdown file."""

import argparse
import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
CHECK_SECONDS = 240
ALL_SECONDS = 590


def notebook(name: str, scratch: str, *parameters: str) -> list[str]:
    source = str(ROOT / "notebooks" / name)
    where = ["-p", "directory", f"{scratch}/{name}.runs"]
    return ["-m", "papermill", source, f"{scratch}/{name}", "--log-output", "--no-progress-bar", *where, *parameters]


def benchmark(name: str, *arguments: str) -> list[str]:
    return [str(ROOT / "benchmarks" / name), *arguments]


def checks(scratch: str) -> dict[str, list[str]]:
    """These time nothing, so they share the GPU."""
    return {
        "doctor": ["-m", "workbench", "doctor"],
        "quickstart": notebook("00_quickstart.ipynb", scratch),
        "panel": notebook("04_pause_and_resume.ipynb", scratch, "-p", "virtual", "False"),
        "forms": benchmark("attention_gpu.py", "check"),
    }


TIMINGS = {
    "kernels": benchmark("attention_gpu.py", "kernels"),
    "muon": benchmark("muon_gpu.py"),
    "1b": benchmark("attention_gpu.py", "speed"),
}


def kill_with_children(pid: int) -> None:
    """A notebook's kernel and a run's workers would otherwise keep the GPU."""
    parent = psutil.Process(pid)
    for process in [*parent.children(recursive=True), parent]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def run_part(deadline: float, name: str, arguments: list[str]) -> tuple[bool, str]:
    """Returns whether a part passed before the `deadline`, and its section of the report."""
    began = time.perf_counter()
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([sys.executable, *arguments], stdout=output, stderr=output, env=environment)
        try:
            process.wait(deadline - began)
        except subprocess.TimeoutExpired:
            kill_with_children(process.pid)
            output.write("\nIt ran out of time. Run it alone, with --only.")
        passed = process.wait() == 0
        output.seek(0)
        heading = f"{name}: {'passed' if passed else 'FAILED'} in {time.perf_counter() - began:.0f} s"
        print(heading, flush=True)
        return passed, f"## {heading}\n\n```\n{output.read().strip()}\n```\n\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="the Markdown file to write")
    parser.add_argument("--only", nargs="+", choices=[*checks(""), *TIMINGS], help="run only these parts")
    options = parser.parse_args()
    began = time.perf_counter()

    with tempfile.TemporaryDirectory() as scratch, options.report.open("w", buffering=1) as report:

        def run_all(parts: dict[str, list[str]], at_once: int, seconds: float) -> list[bool]:
            chosen = {name: part for name, part in parts.items() if name in (options.only or parts)}
            verdicts = []
            with ThreadPoolExecutor(at_once) as pool:
                for passed, section in pool.map(functools.partial(run_part, began + seconds), chosen, chosen.values()):
                    report.write(section)
                    verdicts.append(passed)
            return verdicts

        verdicts = run_all(checks(scratch), 4, CHECK_SECONDS) + run_all(TIMINGS, 1, ALL_SECONDS)
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
