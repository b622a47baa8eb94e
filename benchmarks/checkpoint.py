"""Times a large checkpoint against bare Orbax followed by a flush of its files, in one process and in two."""

import argparse
import concurrent.futures
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import pandas as pd
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from orbax.checkpoint import v1 as ocp

import workbench as wb
from workbench.devices import cluster, runtime
from workbench.disk import flush
from workbench.runs.checkpoints.arrays import Saver
from workbench.runs.checkpoints.store import CheckpointStore
from workbench.runs.group import Group

LEAF = (4096, 8192)  # 134 MB in float32


def make_state(gigabytes: float) -> dict[str, jax.Array]:
    sharding = NamedSharding(wb.make_mesh("fsdp=2", explicit=False), P("fsdp"))
    draw = jax.jit(lambda seed: jax.random.normal(jax.random.key(seed), LEAF), out_shardings=sharding)
    count = -int(-gigabytes * 1e9 // (4 * LEAF[0] * LEAF[1]))
    return jax.block_until_ready({f"leaf{number}": draw(number) for number in range(count)})


def time_orbax(state: dict, folder: Path) -> dict[str, float]:
    began = time.perf_counter()
    response = ocp.save_async(folder, state)
    held_up = time.perf_counter() - began
    response.result()
    if jax.process_index() == 0:
        with concurrent.futures.ThreadPoolExecutor() as flushers:
            list(flushers.map(flush, folder.rglob("*")))
    multihost_utils.sync_global_devices("flushed")
    return {"training held up, s": held_up, "reported after, s": time.perf_counter() - began}


def time_ours(state: dict, saver: Saver, store: CheckpointStore, step: int) -> dict[str, float]:
    began = time.perf_counter()
    saver.start(state, step, lambda files, _: store.publish(step, None, files))
    held_up = time.perf_counter() - began
    saver.wait()
    return {"training held up, s": held_up, "reported after, s": time.perf_counter() - began}


def work(options: argparse.Namespace) -> None:
    rank, size, port = options.worker
    runtime.request_virtual_devices(2 // size)
    if size > 1:
        cluster.join_group(f"127.0.0.1:{port}", size, rank, None, 60, 60)
    state = make_state(options.gigabytes)
    root = options.directory / "work"
    store = CheckpointStore(root, "benchmark")
    saver = Saver(store, Group(rank, size))
    contenders = {
        "Orbax": lambda turn: time_orbax(state, root / f"orbax-{turn}"),
        "ours": lambda turn: time_ours(state, saver, store, turn),
    }
    times: dict[str, list[dict[str, float]]] = {name: [] for name in contenders}
    for turn in range(options.rounds + 1):
        for name in sorted(contenders, reverse=turn % 2):
            if rank == 0:
                shutil.rmtree(root, ignore_errors=True)
                root.mkdir()
                os.sync()
            multihost_utils.sync_global_devices("cleared")
            times[name].append(contenders[name](turn))
    if rank == 0:
        table = pd.DataFrame({name: pd.DataFrame(rows[1:]).agg(statistics.median) for name, rows in times.items()})
        table["ours ÷ Orbax"] = table["ours"] / table["Orbax"]
        print(f"\n{sum(x.nbytes for x in state.values()) / 1e9:.1f} GB in {size} process(es)\n{table.round(3)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--directory", type=Path, help="on the disk to measure; by default the temporary one")
    parser.add_argument("--worker", type=int, nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options)
    for size in (1, 2):
        with tempfile.TemporaryDirectory(dir=options.directory) as folder:
            command = [sys.executable, *sys.argv, "--directory", os.path.abspath(folder), "--worker"]
            port = str(cluster.free_port())
            workers = [subprocess.Popen([*command, str(rank), str(size), port]) for rank in range(size)]
            if any([worker.wait() for worker in workers]):  # noqa: C419 (every worker is waited for)
                sys.exit("A worker failed.")


if __name__ == "__main__":
    main()
