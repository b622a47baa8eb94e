"""The gap between the last step on the old mesh and the first on the new: a live resize against a restart."""

import statistics
import tempfile

import workbench as wb


def gap(run: wb.Run, devices: int, live: bool) -> float:
    if live:
        run.resize(devices=devices)
    else:
        run.stop()
        run.resume(devices=devices)
    run.wait(run.status.step + 5)
    rows = run.metrics()
    first = rows.index[rows.devices != devices][-1] + 1
    return rows.time[first] - rows.seconds[first] - rows.time[first - 1]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = wb.Run.create(folder, wb.load_config("small", {"train.steps": 10**6, "train.eval_every": 10**6}))
        run.start(devices=8)
        try:
            run.wait(5)
            gaps = [gap(run, devices, live=turn % 2 == 0) for turn, devices in enumerate([4, 6, 8, 4, 6, 8])]
        finally:
            run.stop()
    live, restart = statistics.median(gaps[::2]), statistics.median(gaps[1::2])
    print(
        f"Median gap on virtual devices: resize {live:.3f} s, restart {restart:.1f} s, a ratio of {live / restart:.4f}"
    )


if __name__ == "__main__":
    main()
