"""Times the CPU's own form of the Muon update against the accelerators' form, both on virtual CPU devices.

python benchmarks/muon_forms.py
"""

import contextlib
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from contenders import Contender
from muon import WORKLOADS
from timing import machine, race

import workbench as wb
from workbench.optim.muon.method import Method

PLATFORMS = ("cpu", "gpu")
STEPS = [("small", 8), ("small", 2), ("shakespeare", 2), ("shakespeare", 8)]  # (config, devices)
BUNDLED_TEXT = {"data.url": None, "data.sha256": None, "data.tokenizer": "bytes"}


@contextlib.contextmanager
def planned_for(platform: str) -> Iterator[None]:
    """Has Muon take the form of `platform`, whatever chip the mesh holds."""
    for_chip = Method.on
    with mock.patch.object(Method, "on", autospec=True) as patched:
        patched.side_effect = lambda method, _: for_chip(method, platform)
        yield
    patched.assert_called()


def update_ratio(name: str) -> float:
    updates = {}
    for platform in PLATFORMS:
        with planned_for(platform):
            contender = Contender(WORKLOADS[name], "ours", explicit=True, all_to_all=True)
        updates[platform] = contender.run
    seconds = race(updates, rounds=7)
    return seconds["gpu"] / seconds["cpu"]


def step_seconds(config: str, devices: int, platform: str) -> float:
    with tempfile.TemporaryDirectory() as folder, planned_for(platform):
        run = wb.Run.create(Path(folder) / "run", wb.load_config(config, BUNDLED_TEXT))
        run.train(devices=devices, until=60, progress=False)
        return run.metrics().time.diff().median()


def step_ratio(config: str, devices: int) -> float:
    ratios = [step_seconds(config, devices, "gpu") / step_seconds(config, devices, "cpu") for _ in range(5)]
    return statistics.median(ratios)


def main() -> None:
    wb.setup(devices=8)
    print(f"{machine()}; the time of the accelerators' form over the CPU's")
    for name in WORKLOADS:
        print(f"The update of {name}: {update_ratio(name):.2f}×", flush=True)
    for config, devices in STEPS:
        print(f"The whole step of {config} on {devices} devices: {step_ratio(config, devices):.2f}×", flush=True)


if __name__ == "__main__":
    main()
