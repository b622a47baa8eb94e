"""One worker of a launched group."""

import contextlib
import functools
import os
import signal
import socket
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

import jax

from workbench.devices import cluster, gpus, runtime
from workbench.errors import RunFailed, WorkbenchError
from workbench.runs.commands import CommandQueue
from workbench.runs.directory import hangs, stored_config
from workbench.runs.directory.run_directory import LOCAL_LOCKS, RunDirectory
from workbench.runs.group import Group
from workbench.runs.loop.loop import Loop
from workbench.runs.placement import virtual_devices
from workbench.runs.watchdog.handlers import Exit
from workbench.runs.watchdog.outcomes import Outcome, reporting_failure
from workbench.runs.watchdog.watchdog import Watchdog
from workbench.runs.workers import occupancy
from workbench.runs.workers.relaunch import REHEARSE
from workbench.runs.workers.roll_call import RollCall
from workbench.runs.workers.supervisor import FINAL_ERROR
from workbench.sharding.mesh import make_mesh
from workbench.sharding.mesh_sizes import refit_sizes


def choose_gpus(rank: int, members: list[dict[str, Any]], per_process: int | None) -> list[int] | None:
    """Returns the numbers of this worker's GPUs, or None for whatever devices JAX finds."""
    if chosen := os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return [int(number) for number in chosen.split(",")]
    views = [member["gpus"] for member in members]
    if any(views):
        shares = gpus.share_gpus(views, per_process)
        unused = len(set().union(*views)) - sum(map(len, shares))
        if unused and rank == 0 and not per_process:
            warnings.warn(f"{unused} GPU(s) stay idle: all workers must have as many, {len(shares[0])}.", stacklevel=1)
        return shares[rank]
    # GPUs that nvidia-smi does not list are taken by position. JAX ignores these numbers on CPU and TPU.
    neighbours = [other for other, member in enumerate(members) if member["host"] == members[rank]["host"]]
    each = per_process or 1
    first = neighbours.index(rank) * each
    return list(range(first, first + each)) if len(neighbours) > 1 else None


def find_coordinator(members: list[dict[str, Any]]) -> str:
    """Returns the address that worker 0 announced: on loopback, if all share a host."""
    host, port = members[0]["host"], members[0]["port"]
    if all(member["host"] == host for member in members):
        return f"127.0.0.1:{port}"
    try:
        socket.getaddrinfo(host, port)
    except socket.gaierror:
        raise RunFailed(
            f"{socket.gethostname()} cannot resolve {host}, the host of worker 0. Add it to DNS or to /etc/hosts."
        ) from None
    return f"{host}:{port}"


@contextlib.contextmanager
def _naming_other_holders(own: list[gpus.Gpu]) -> Iterator[None]:
    """Says who else held this worker's GPUs, if it runs out of memory."""
    try:
        yield
    except Exception as error:
        if "RESOURCE_EXHAUSTED" in str(error) and (cause := occupancy.explain_shortage(own)):
            raise RunFailed(f"{cause} {error}") from error
        raise


def _stop_with_supervisor() -> None:
    while os.read(sys.stdin.fileno(), 1):  # the supervisor holds the other end
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def _wait_for_more_devices(run: RunDirectory, elastic: bool) -> None:
    """Below `elastic.min_devices`, waits to be restarted in a larger group, if the launcher can do that."""
    least = run.config.elastic.min_devices or 0
    patience = run.config.elastic.timeout_seconds
    if jax.device_count() < least:
        if elastic and jax.process_index() == 0:
            run.note_wait(least, jax.device_count())
        time.sleep(patience if elastic else 0)
        raise RunFailed(f"The group has {jax.device_count()} devices, and elastic.min_devices is {least}. Add workers.")


def _exit_after_stall(run: RunDirectory, supervised: bool, outcome: Outcome, terminated: bool) -> NoReturn:
    run.release_locks()
    if supervised or outcome == "retry":
        os._exit(hangs.EXIT_CODE)
    os._exit(FINAL_ERROR if outcome == "failed" else 128 + signal.SIGTERM if terminated else 0)


def work(
    run: RunDirectory, per_process: int | None, sizes: str | None, until: int | None, supervised: bool, detect: bool
) -> int:
    """Runs one worker, and returns its exit code, which is not 0 after a signal so that torchrun restarts it."""
    sys.path.append(os.getcwd())  # for what the user's files import. It comes last, so it hides nothing
    config = run.reload_config()
    timeout = max(10, int(config.elastic.timeout_seconds))
    if detect:
        address, size, rank = cluster.detect_group(timeout)
    else:
        address = None
        rank, size = cluster.rank_and_size()
    elastic = "TORCHELASTIC_RUN_ID" in os.environ and not supervised
    group = Group(rank, size)
    config.check_axes(sizes or config.placement.mesh)
    patience = config.elastic.heartbeat_seconds if elastic else 0.5  # the last group may still be saving
    with contextlib.ExitStack() as stack:
        if supervised:
            threading.Thread(target=_stop_with_supervisor, daemon=True).start()
        if group.leader:
            for role in ("writer",) if supervised else ("owner", "writer"):
                stack.enter_context(run.lock(role, patience))
            if not supervised:
                CommandQueue(run).begin(same_launch=elastic and run.written_status().state in ("starting", "running"))
                run.set_state("starting", launcher="torchrun" if elastic else "external", until=until)
        elif not supervised and run.alive and run.written_status().launcher in ("inline", "local"):
            raise WorkbenchError(f"Another process is already training in {run.path}. Stop it, or fork the run.")
        visible = gpus.visible_gpus()
        launch = os.environ.get("MASTER_PORT", "")
        roll_call = RollCall(run.path / "members", rank, size, config.elastic.timeout_seconds)
        settings = [stored_config.as_text(config), run.record.id, per_process, sizes, until]
        roll_call.enrol(launch, settings, [gpu.uuid for gpu in visible], patience)
        stack.enter_context(reporting_failure(run, final=group.leader and not supervised, retried=elastic))
        handler = Exit(run, rank, functools.partial(_exit_after_stall, run, supervised))
        watchdog = Watchdog(run, rank, size, handler).__enter__()  # to the end, since leaving a group can hang too
        members = roll_call.meet()
        if group.leader and not all(member.get("locked", True) for member in members):
            warnings.warn(f"The locks of other workers do not show on this host. {LOCAL_LOCKS}", stacklevel=1)
        numbers = choose_gpus(rank, members, per_process)
        own = [gpu for number, gpu in enumerate(visible) if number in (numbers or [])]
        occupancy.choose_preallocation(own if size > 1 else visible)  # a lone worker opens them all, to grow into
        stack.enter_context(_naming_other_holders(own))
        each = per_process or len(own) or 1
        runtime.request_virtual_devices(each if size > 1 else virtual_devices(config, per_process))
        if size > 1:
            heartbeat = int(config.elastic.heartbeat_seconds)
            cluster.join_group(address or find_coordinator(members), size, rank, numbers, timeout, heartbeat)
            roll_call.note_joined()
        if not supervised:
            _wait_for_more_devices(run, elastic)
        devices = jax.device_count() if size > 1 or not (per_process or elastic) else each
        wanted = sizes or config.placement.mesh
        mesh = make_mesh(refit_sizes(wanted, devices) if elastic else wanted, devices, explicit=False)
        loop = Loop(run, group, watchdog, until, config.elastic.idle_seconds, elastic=elastic, supervised=supervised)
        loop.train(mesh, rehearse=supervised and REHEARSE in os.environ)
    return 128 + loop.signal if loop.signal else 0
