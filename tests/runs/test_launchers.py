"""`workbench worker` under other launchers. WORKBENCH_TEST_TOOLS is the `bin` of an environment that has them."""

import os
import subprocess
import sys

import psutil
import pytest
from helpers import eventually, popen, tool
from regression import assert_numpys_losses

import workbench as wb
from workbench.devices.cluster import free_port
from workbench.runs.workers.roll_call import RollCall


def test_a_host_that_never_arrives(live):
    run = live(elastic__timeout_seconds=1)
    worker = popen("worker", run.directory, env=os.environ | {"RANK": "0", "WORLD_SIZE": "3"})
    assert "Worker 1, 2 of 3 did not start within 1 s" in worker.communicate(timeout=60)[1]
    assert run.status.state == "failed"


@pytest.mark.thorough
def test_a_host_with_other_settings(live):
    run = live()
    workers = [
        popen("worker", run.directory, f"--until={rank}", env=os.environ | {"RANK": str(rank), "WORLD_SIZE": "2"})
        for rank in range(2)
    ]
    assert all("Worker 1 has another config" in worker.communicate(timeout=60)[1] for worker in workers)


def test_a_worker_that_lingers_from_a_lost_group_does_not_count_as_present(tmp_path):
    fresh, lingering = (RollCall(tmp_path, rank, 2, patience=0.3) for rank in range(2))
    lingering.enrol("", None, [])
    lingering.note_joined()
    fresh.enrol("", None, [])
    with pytest.raises(wb.RunFailed, match="Worker 1 of 2 did not start"):
        fresh.meet()


def detecting_worker(run, found, *options):
    """Starts `workbench worker --detect` with a stand-in for JAX's detection, which answers `found`."""
    code = f"""
from unittest import mock
import jax
from jax._src.clusters import ClusterEnv
from workbench.cli import main
with mock.patch.object(ClusterEnv, "auto_detect_unset_distributed_params", autospec=True, return_value={found}):
    try:
        main()
    finally:
        print("switches:", jax.config.jax_enable_preemption_service, jax.config.jax_enable_compilation_cache)
"""
    command = [sys.executable, "-c", code, "worker", run.directory, "--detect", *options]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.parametrize(
    ("found", "message"),
    [(("127.0.0.1:1", 2, 0, None), "Worker 1 of 2 did not start within 1 s"), ((None,) * 4, "JAX found no cluster")],
)
def test_detect_names_what_is_missing(live, found, message):
    worker = detecting_worker(live(elastic__timeout_seconds=1), found)
    assert message in worker.communicate(timeout=60)[0]


@pytest.mark.thorough
def test_a_detected_group_saves_together_on_sigterm(live):
    run = live()
    address = f"127.0.0.1:{free_port()}"
    workers = [detecting_worker(run, (address, 2, rank, None)) for rank in range(2)]
    eventually(lambda: run.status.step >= 3)
    workers[1].terminate()
    assert all("switches: False False" in worker.communicate(timeout=120)[0] for worker in workers)
    assert (run.status.state, run.status.processes, run.checkpoints[-1]) == ("stopped", 2, run.status.step)
    assert_numpys_losses(run)


@pytest.mark.system
def test_a_fixed_group_under_mpirun_is_steered_like_any_other(live):
    run = live()
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
    command = [tool("mpirun"), *options, sys.executable, "-m", "workbench", "worker", run.directory, "--until=10"]
    with subprocess.Popen(command) as launcher:
        try:
            eventually(lambda: run.status.state == "paused")
            assert (run.status.devices, run.status.processes) == (2, 2)
            run.resume(until=20)
            assert run.wait().step == 20 and run.stop().state == "stopped"
            assert launcher.wait(60) == 0
        finally:
            launcher.terminate()
    assert_numpys_losses(run)


@pytest.mark.system
def test_torchrun_goes_from_three_agents_to_two_and_back(live):
    run, port, agents = live(checkpoint__every=4, elastic__heartbeat_seconds=10), free_port(), []

    def add_agent():
        conf = f"is_host={int(not agents)},last_call_timeout=5,keep_alive_interval=1,keep_alive_max_attempt=6"
        command = [tool("torchrun"), "--nnodes=2:3", "--nproc-per-node=1", "--max-restarts=9", "--rdzv-backend=c10d"]
        command += [f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1", f"--rdzv-conf={conf}", "--no-python"]
        command += [sys.executable, "-m", "workbench", "worker", run.directory]
        agents.append(psutil.Popen(command, env=os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}))

    def kill(agent):
        for process in [agent, *agent.children(recursive=True)]:
            process.kill()

    def train_on(devices):
        eventually(lambda: (run.status.state, run.status.devices) == ("running", devices), seconds=240)
        step = run.status.step
        eventually(lambda: max(run.checkpoints, default=0) > step)

    try:
        for _ in range(3):
            add_agent()
        train_on(3)
        kill(agents[2])
        train_on(2)
        add_agent()
        train_on(3)
        assert run.stop().state == "stopped"
        assert agents[0].wait(60) == 0
    finally:
        for agent in agents:
            if agent.poll() is None:
                kill(agent)
    assert list(run.metrics().devices[lambda d: d.diff() != 0])[-3:] == [3, 2, 3]
    assert_numpys_losses(run)
