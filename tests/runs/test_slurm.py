"""The manual's batch script under real Slurm daemons, on a host that has only loopback. Its GPUs are dummies."""

import os
import stat

import pytest
from helpers import eventually
from hosts import Host, require, script_from_manual
from regression import assert_numpys_losses
from stand_in_gpus import gpu_environment

pytestmark = pytest.mark.system

GPUS = 4
CONFIG = """
ClusterName=test
SlurmctldHost=node
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node CPUs=4 Gres=gpu:{gpus}
PartitionName=all Nodes=node Default=YES
"""


@pytest.fixture
def node(tmp_path_factory):
    require("munged", "mungekey", "slurmctld", "slurmd", "sbatch")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, gpus=GPUS))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{GPUS - 1}]\n")
    (folder / "spool").mkdir()
    for gpu in range(GPUS):
        os.mknod(folder / f"gpu{gpu}", stat.S_IFCHR, os.stat(os.devnull).st_rdev)
    with Host("node", {"node": "127.0.0.1"}, folder) as host:
        inherited = {name: value for name, value in host.environment.items() if not name.startswith("SLURM_")}
        host.environment = inherited | {"SLURM_CONF": str(folder / "slurm.conf")}
        host.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # with 127.0.0.1 alone, Slurm resolves no name
        host.run("mungekey", f"--keyfile={folder}/munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        host.start("munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        eventually((folder / "munge").exists)
        host.start("slurmctld", "-D")
        host.start("slurmd", "-D")
        eventually(lambda: host.run("sinfo", "--noheader", "--format=%T") == "idle", pause=0.5)
        yield host


def test_a_job_saves_before_its_time_limit_and_comes_back_on_more_tasks(node, live, tmp_path):
    run = live(checkpoint__every=10**6)
    gpus = gpu_environment(tmp_path / "bin", range(GPUS))
    node.environment |= gpus | {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{node.environment['PATH']}"}
    script = script_from_manual("train.sbatch", tmp_path)
    options = ["--parsable", f"--output={node.log}", "--ntasks=2", "--gpus-per-task=1"]
    job = node.run("sbatch", *options, script, run.directory)

    def wait_for_job(state):
        query = ["squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T"]
        eventually(lambda: node.run(*query) == state, pause=0.5)

    eventually(lambda: run.status.step >= 3)
    assert (run.status.processes, run.status.devices) == (2, 2)
    node.run("scontrol", "update", f"JobId={job}", "TimeLimit=2")  # which brings the signal forward to now
    wait_for_job("PENDING")
    signalled_at = run.status.step
    assert (run.status.state, run.checkpoints) == ("stopped", [signalled_at])

    node.run("scontrol", "update", f"JobId={job}", "NumTasks=3", "NumCPUs=3", "TimeLimit=60")
    eventually(lambda: run.status.step >= signalled_at + 10)
    assert (run.status.processes, run.status.devices) == (3, 3)
    run.stop()
    wait_for_job("COMPLETED")
    assert run.goodput().steps_redone == 0
    assert_numpys_losses(run)
