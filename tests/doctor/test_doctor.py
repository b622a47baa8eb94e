import json
import os

import jax
import pytest
from helpers import cli
from jax._src import hardware_utils
from stand_in_gpus import gpu_environment

from workbench.devices.hardware import Hardware
from workbench.doctor import device_checks, examine, group


@pytest.mark.thorough
def test_a_healthy_machine_passes_and_keeps_no_files(tmp_path):
    report = json.loads(cli("doctor", "--json", cwd=tmp_path).stdout)
    checks = report["checks"]
    assert report["ok"] and {check["status"] for check in checks.values()} == {"ok"} and len(checks) == 7
    assert checks["all-reduce"]["figures"]["bytes_per_second"] > 0 and not list(tmp_path.iterdir())


def test_a_backend_that_cannot_start_is_explained():
    result = cli("doctor", check=False, env=os.environ | {"JAX_PLATFORMS": "tpu"})
    assert result.returncode == 1 and "Check JAX_PLATFORMS" in result.stdout and "Traceback" not in result.stderr


def test_a_failed_check_hides_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(device_checks, "STANDARD", (3.0, -3.2, 1.2))  # as if the devices computed something else
    statuses = {name: finding.status for name, finding in examine.examine(tmp_path / "missing")}
    assert [name for name, status in statuses.items() if status != "ok"] == ["Muon", "save and resume"]


def test_an_overlooked_gpu_gets_advice(monkeypatch):
    monkeypatch.setattr(hardware_utils, "has_visible_nvidia_gpu", lambda: True)
    finding = examine.check_devices(jax.devices("cpu"))
    assert finding.status == "warning" and ("jax[cuda13]" in finding.advice or "JAX_PLATFORMS" in finding.advice)


@pytest.mark.parametrize("measure", [device_checks.measure_products, device_checks.measure_all_reduce])
@pytest.mark.parametrize("peak, status", [(1e3, "ok"), (1e30, "warning")])
def test_rates_are_set_beside_the_chips_peak(monkeypatch, measure, peak, status):
    monkeypatch.setattr(device_checks, "chip_of", lambda _: Hardware("chip", peak, 1e9, 1e9, peak))
    finding = measure(jax.devices()[:2])
    assert finding.status == status and bool(finding.advice) == (status == "warning")


@pytest.mark.parametrize(
    "model, extra",
    [("NVIDIA H100, 570.124.06, 9.0", 12), ("Tesla V100, 580.65.06, 7.0", 12), ("Tesla T4, 580.65.06, 7.5", 13)],
)
def test_the_advice_names_the_cuda_that_the_driver_and_the_chip_can_run(tmp_path, monkeypatch, model, extra):
    monkeypatch.setenv("PATH", gpu_environment(tmp_path, [0], model=model)["PATH"])
    monkeypatch.setattr(hardware_utils, "has_visible_nvidia_gpu", lambda: True)
    assert f"jax[cuda{extra}]" in examine.check_devices(jax.devices("cpu")).advice


def test_a_group_whose_other_hosts_never_come_is_a_failed_check(tmp_path, monkeypatch):
    monkeypatch.setattr(group, "LIMIT_SECONDS", 3)
    for name, value in {"RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    ((name, finding),) = group.examine(tmp_path)
    assert (name, finding.status) == ("group", "failed") and "every host" in finding.advice and not os.listdir(tmp_path)
