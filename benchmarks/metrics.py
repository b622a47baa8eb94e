"""Trains `small` in turns with and without a metric that has a value for each layer of each weight."""

import statistics
import tempfile
from pathlib import Path

import workbench as wb

ROUNDS = 25
STEPS = 60
SETTINGS = {
    "none": {},
    "sizes at every step": {"train.metrics": "layer_metrics.py:sizes"},
    "spectra every 20 steps": {"train.metrics": "layer_metrics.py:spectra", "train.metrics_every": 20},
}


def main() -> None:
    wb.setup(devices=2, virtual=True)
    with tempfile.TemporaryDirectory() as folder:
        length = {"train.steps": ROUNDS * STEPS, "train.eval_every": ROUNDS * STEPS, "checkpoint.every": STEPS}
        runs = {
            name: wb.Run.create(Path(folder, name), wb.load_config("small", length | settings))
            for name, settings in SETTINGS.items()
        }
        seconds: dict[str, list[float]] = {name: [] for name in runs}
        for turn in range(1, ROUNDS + 1):
            for name in list(runs)[:: (-1) ** turn]:
                runs[name].train(until=turn * STEPS, devices=2, progress=False)
                seconds[name].append(runs[name].metrics().seconds.tail(40).mean())
    for name, taken in seconds.items():
        ratio = statistics.median(own / plain for own, plain in zip(taken, seconds["none"]))
        print(f"{name}: {1e3 * statistics.median(taken):.1f} ms a step, {ratio:.3f} times as long as without")


if __name__ == "__main__":
    main()
