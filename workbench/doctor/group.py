"""The checks of a group that a launcher started: its shared folder, its locks, and an all-reduce between its hosts.

Each host runs them in a process apart, which can be ended if it hangs, and which frees the devices afterwards.
"""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax

from workbench.compat import private_jax
from workbench.devices import cluster, gpus, runtime
from workbench.devices.processes import python_command
from workbench.doctor import device_checks
from workbench.doctor.finding import Finding
from workbench.runs.directory.logs import last_error
from workbench.runs.directory.run_directory import LOCAL_LOCKS
from workbench.runs.workers import worker
from workbench.runs.workers.roll_call import Member, RollCall
from workbench.units import format_count

MEETING_SECONDS = 90  # NFS may hide a new file for a minute
LIMIT_SECONDS = 300
_LAUNCH_VARIABLES = ("MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
_ADVICE_BY_CHECK = {
    "group": "Start the command on every host with the launcher, and give --directory a folder that all of them share.",
    "group locks": "Every host must resolve the name of worker 0's host, and reach any TCP port there.",
    "group all-reduce": "Check the firewall between the hosts. On GPUs, run again with NCCL_DEBUG=INFO.",
}


def _launch() -> str:
    return "-".join(filter(None, map(os.environ.get, _LAUNCH_VARIABLES))).replace("/", "-")


def _meeting_place(directory: Path) -> Path:
    return directory / f".workbench-doctor-{_launch()}"


def _check_locks(members: list[Member], rank: int) -> Finding:
    """Every member holds a lock, and has looked for the others'."""
    unseen = [member["host"] for member in members if not member["locked"]]
    store = private_jax.key_value_store()
    store.key_value_set(f"doctor/{rank}", json.dumps(unseen))
    reports = (store.blocking_key_value_get(f"doctor/{other}", 1000 * LIMIT_SECONDS) for other in range(len(members)))
    if hidden := sorted({host for report in reports for host in json.loads(report)}):
        advice = f"Runs work here, but a lost host is noticed later. {LOCAL_LOCKS}"
        return Finding("warning", f"locks are local: those of {', '.join(hidden)} do not show everywhere", advice)
    return Finding("ok", "each process sees the locks of all the others")


def _check_all(directory: Path) -> Iterator[Finding]:
    rank, size = cluster.rank_and_size()
    roll_call = RollCall(_meeting_place(directory), rank, size, MEETING_SECONDS)
    roll_call.enrol(_launch(), None, [gpu.uuid for gpu in gpus.visible_gpus()])
    members = roll_call.meet()
    hosts = sorted({member["host"] for member in members})
    summary = f"{size} processes on {format_count(len(hosts), 'host')} share {directory}"
    yield Finding("ok", summary, figures={"hosts": hosts})
    runtime.request_virtual_devices(1)
    own_gpus = worker.choose_gpus(rank, members, None)
    cluster.join_group(worker.find_coordinator(members), size, rank, own_gpus, MEETING_SECONDS, MEETING_SECONDS)
    yield _check_locks(members, rank)
    yield device_checks.measure_all_reduce(jax.devices())


def examine(directory: Path) -> Iterator[tuple[str, Finding]]:
    """Yields the name and finding of each check of the group. All its processes call this together."""
    with tempfile.NamedTemporaryFile() as errors:
        command = python_command(__name__, str(directory.resolve()))
        try:
            printed = subprocess.run(command, stdout=subprocess.PIPE, stderr=errors, timeout=LIMIT_SECONDS).stdout
            cause = last_error(Path(errors.name))
        except subprocess.TimeoutExpired as expired:
            printed = expired.stdout or b""
            cause = f"it had not ended after {LIMIT_SECONDS} s"
    shutil.rmtree(_meeting_place(directory), ignore_errors=True)
    findings = [Finding(**json.loads(line)) for line in printed.splitlines() if line.startswith(b'{"status"')]
    yield from zip(_ADVICE_BY_CHECK, findings)
    for name, advice in list(_ADVICE_BY_CHECK.items())[len(findings) :][:1]:
        yield name, Finding("failed", cause, advice)


if __name__ == "__main__":
    for finding in _check_all(Path(sys.argv[1])):
        print(json.dumps(dataclasses.asdict(finding)), flush=True)
