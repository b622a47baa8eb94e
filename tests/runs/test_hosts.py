"""Two hosts with a link between them."""

import re

import pytest
from helpers import eventually
from hosts import Host, require, script_from_manual
from regression import assert_numpys_losses

pytestmark = pytest.mark.system

ADDRESSES = {"ash": "10.77.0.1", "birch": "10.77.0.2"}


def connect(ash, birch):
    ash.run("ip", "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", str(birch.pid))
    for host, address in zip((ash, birch), ADDRESSES.values()):
        host.run("ip", "address", "add", f"{address}/24", "dev", "wire")
        host.run("ip", "link", "set", "wire", "up")


def test_the_run_comes_back_after_the_link_is_cut(live, tmp_path):
    run = live(elastic__heartbeat_seconds=8, checkpoint__every=4)
    require()
    script = script_from_manual("retry.sh", tmp_path)
    with Host("ash", ADDRESSES, tmp_path) as ash, Host("birch", ADDRESSES, tmp_path) as birch:
        connect(ash, birch)
        launched = [
            host.start("bash", script, run.directory, RANK=str(rank), WORLD_SIZE="2")
            for rank, host in enumerate((ash, birch))
        ]
        eventually(lambda: run.checkpoints)
        birch.run("ip", "link", "set", "wire", "down")
        eventually(lambda: run.status.state != "running")
        cut_at = run.status.step
        birch.run("ip", "link", "set", "wire", "up")
        eventually(lambda: run.status.step >= cut_at + 10, seconds=240)
        assert run.stop().state == "stopped"
        assert [process.wait(60) for process in launched] == [0, 0]
    assert list(run.events().event).count("placed") == 2
    assert run.status.processes == 2
    assert_numpys_losses(run)


def test_a_host_that_cannot_resolve_the_first_says_so(live, tmp_path):
    run = live()
    require()
    with Host("ash", ADDRESSES, tmp_path) as ash, Host("birch", {}, tmp_path) as birch:
        ash.start("workbench", "worker", run.directory, RANK="0", WORLD_SIZE="2")
        second = birch.start("workbench", "worker", run.directory, RANK="1", WORLD_SIZE="2")
        assert second.wait(120) == 2
    assert "birch cannot resolve ash" in birch.log.read_text()


def test_doctor_reduces_between_the_hosts(tmp_path):
    require()
    with Host("ash", ADDRESSES, tmp_path) as ash, Host("birch", ADDRESSES, tmp_path) as birch:
        connect(ash, birch)
        doctors = [
            host.start("workbench", "doctor", RANK=str(rank), WORLD_SIZE="2") for rank, host in enumerate((ash, birch))
        ]
        assert [doctor.wait(400) for doctor in doctors] == [0, 0]
    assert re.search(r"2 processes on 2 hosts.*\nok +group locks.*\nok +group all-reduce", birch.log.read_text())
