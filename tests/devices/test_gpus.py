"""Which accelerators workers take, and what they do when others hold them. The driver is a stand-in."""

import os
import re
import subprocess
import sys

import pytest
from jaxlib import xla_client
from regression import assert_numpys_losses
from stand_in_gpus import gpu_environment

import workbench as wb
from workbench.devices import runtime
from workbench.devices.gpus import share_gpus, visible_gpus
from workbench.runs.directory.status import Status
from workbench.runs.placement import resolve_placement
from workbench.runs.workers import occupancy, worker

PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
SHARE, OLD_SHARE = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Gives this process, and those that it starts, stand-in GPUs."""
    for name in ("CUDA_VISIBLE_DEVICES", PREALLOCATE, SHARE, OLD_SHARE, "WORKBENCH_SET_VARIABLES"):
        monkeypatch.setenv(name, "")  # so that what the test sets is undone as well
        monkeypatch.delenv(name)

    def install(gpus, selection=None, **state):
        for name, value in gpu_environment(tmp_path / "bin", gpus, **state).items():
            monkeypatch.setenv(name, value)
        if selection is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", selection)
        return [gpu.uuid for gpu in visible_gpus()]

    return install


@pytest.mark.parametrize("isolation", ["cgroup", "variable"])
def test_eight_slurm_tasks_that_each_see_one_gpu_take_their_own(host, isolation):
    if isolation == "cgroup":
        views = [host([task], selection="0") for task in range(8)]
    else:
        views = [host(range(8), selection=str(task)) for task in range(8)]
    assert views == [[f"GPU-{task}abc"] for task in range(8)]
    assert share_gpus(views) == [[0]] * 8


@pytest.mark.parametrize(
    ("views", "per_process", "shares"),
    [
        (["abcd", "abcd"], None, [[0, 1], [2, 3]]),
        (["abcd", "abcd"], 1, [[0], [1]]),
        (["abcd", "efgh"], None, [[0, 1, 2, 3]] * 2),
        (["abcd", "efgh"], 3, [[0, 1, 2]] * 2),
        (["abcd"] * 3, None, [[0], [1], [2]]),
        (["abcd", "efgh", "abcd"], None, [[0, 1], [0, 1], [2, 3]]),
        (["abcd", "ef"], None, [[0, 1], [0, 1]]),
        (["ab", "ab", "cd", "cd"], None, [[0], [1], [0], [1]]),
        (["ab", "ba"], None, [[0], [0]]),
        (["ab", "a"], None, [[1], [0]]),
    ],
)
def test_workers_get_equal_shares_and_no_gpu_twice(views, per_process, shares):
    assert share_gpus(views, per_process) == shares


@pytest.mark.parametrize(
    ("views", "per_process", "message"),
    [
        (["ab"] * 3, None, "Worker 2 sees 2 GPU(s), too few for 3 worker(s) to take 1 each"),
        (["abcd"] * 2, 3, "Worker 1 sees 4 GPU(s), too few for 2 worker(s) to take 3 each"),
        (["ab", ""], None, "Worker 1 sees no GPU"),
    ],
)
def test_too_few_gpus(views, per_process, message):
    with pytest.raises(wb.WorkbenchError, match=re.escape(message)):
        share_gpus(views, per_process)


@pytest.mark.parametrize(
    ("selection", "seen"),
    [
        ("2,0", ["GPU-2abc", "GPU-0abc"]),
        ("GPU-3a", ["GPU-3abc"]),
        ("1,-1,2", ["GPU-1abc"]),
        ("MIG-7", ["MIG-7"]),
        ("4", []),
        ("", []),
    ],
)
def test_cuda_visible_devices(host, selection, seen):
    assert host(range(4), selection) == seen


def test_processes_divide_the_gpus_unless_jax_is_kept_to_the_cpu(host, monkeypatch):
    def devices(processes):
        return resolve_placement(wb.load_config("tiny"), Status(), None, None, processes).devices

    host(range(4))
    assert [devices(2), devices(3)] == [4, 3]
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert devices(2) == 8


@pytest.mark.thorough
def test_two_launched_workers_on_four_gpus_train_on_two_each(host, live):
    host(range(4))
    run = live(elastic__idle_seconds=0)
    code = "import atexit, jax; from workbench.cli import main; "
    code += "atexit.register(lambda: print('took', jax.config.read('jax_cuda_visible_devices'))); main()"
    workers = []
    for rank in range(2):
        environment = os.environ | {"OMPI_COMM_WORLD_RANK": str(rank), "OMPI_COMM_WORLD_SIZE": "2"}
        command = [sys.executable, "-c", code, "worker", run.directory, "--until=3"]
        workers.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True))
    taken = [re.findall("took (.*)", process.communicate(timeout=300)[0]) for process in workers]
    assert taken == [["0,1"], ["2,3"]]
    assert (run.status.step, run.status.devices) == (3, 4)
    assert_numpys_losses(run)


@pytest.mark.parametrize(
    ("state", "arguments", "message"),
    [
        ({}, {"processes": 2}, r"2 devices in 2 process\(es\) .* has 1 GPU"),
        ({"free": 900, "holders": [os.getpid()]}, {}, r"no room.*this process.*run\.train\(\).*wb\.setup"),
        ({"free": 900, "holders": [os.getppid()]}, {}, rf"no room.*pid {os.getppid()} \(.*End that"),
        ({"free": 900}, {}, "no room.*does not name"),
        ({"mode": "Exclusive_Process", "holders": [os.getpid()]}, {}, "exclusive mode.*this process"),
    ],
    ids=["too few", "this kernel", "another process", "a hidden process", "exclusive mode"],
)
def test_start_says_at_once_why_it_cannot_have_the_gpu(host, live, state, arguments, message):
    host([0], **state)
    run = live()
    for begin in (run.start, run.resume):
        with pytest.raises(wb.WorkbenchError, match=message):
            begin(**arguments)
    assert run.status.state == "created"


def test_start_trains_beside_a_kernel_that_holds_three_quarters(host, live):
    host([0], free=19_000, holders=[os.getpid()])
    run = live()
    with pytest.warns(UserWarning, match="memory that is left.*this process"):
        run.start(until=1, devices=1)
    assert run.wait().step == 1


@pytest.mark.parametrize(
    ("free", "inherited", "chosen"),
    [
        (80_000, {PREALLOCATE: "false", "WORKBENCH_SET_VARIABLES": PREALLOCATE}, "true"),
        (40_000, {PREALLOCATE: "false", "WORKBENCH_SET_VARIABLES": PREALLOCATE}, "false"),
        (19_000, {}, "false"),
        (80_000, {PREALLOCATE: "false"}, "false"),
        ("[N/A]", {}, "true"),
    ],
)
def test_workers_preallocate_only_on_idle_gpus(host, monkeypatch, free, inherited, chosen):
    host([0], free=free)
    monkeypatch.setattr(runtime, "backends_are_initialized", lambda: False)
    for name, value in inherited.items():
        monkeypatch.setenv(name, value)
    occupancy.choose_preallocation(visible_gpus())
    assert os.environ[PREALLOCATE] == chosen


def test_a_kernel_and_then_its_worker_can_use_the_whole_gpu_by_jaxs_own_reading_of_the_variables(host, monkeypatch):
    monkeypatch.setattr(runtime, "backends_are_initialized", lambda: False)
    for preallocate in (False, True):
        runtime.choose_gpu_memory(preallocate)
        options = xla_client.generate_pjrt_gpu_plugin_options()
        grows = options["preallocate"] and options.get("memory_fraction_policy", "").endswith("+")
        assert options["preallocate"] == preallocate and (grows or options["memory_fraction"] == 0.95)
    monkeypatch.setenv(OLD_SHARE, "0.5")
    runtime.choose_gpu_memory(False)
    assert xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"] == 0.5


@pytest.mark.parametrize(
    ("free", "message"), [(19_000, f"held by pid {os.getppid()}"), (81_000, "^RESOURCE")], ids=["shared", "alone"]
)
def test_a_worker_out_of_memory_names_the_other_holder_if_there_was_one(host, free, message):
    host([0], free=free, holders=[os.getppid(), os.getpid()])
    with pytest.raises(Exception, match=message), worker._naming_other_holders(visible_gpus()):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 30GiB.")


@pytest.mark.skipif(sys.platform != "linux", reason="TPU hosts run Linux")
def test_start_says_who_holds_the_tpu(live, tmp_path, monkeypatch):
    chip = tmp_path / "accel0"
    monkeypatch.setenv("JAX_PLATFORMS", "tpu")
    monkeypatch.setattr(occupancy, "TPU_FILES", re.compile(re.escape(str(chip))))
    run = live()
    with chip.open("w") as file:
        with pytest.raises(wb.WorkbenchError, match=r"one process at a time.*this process.*run\.train"):
            run.start()
        other = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file)
    with other, pytest.raises(wb.WorkbenchError, match=rf"held by pid {other.pid} \(cat\)"):
        run.start()
