import gc
import os
import shutil
import signal
import tempfile

import psutil
import pytest

# Many tests compile the same tiny step in a new process. They share one cache, which lasts for this test run,
# or for several if WORKBENCH_TEST_CACHE names a folder.
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["WORKBENCH_CACHE"] = tempfile.mkdtemp(prefix="workbench-tests-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = os.environ.get("WORKBENCH_TEST_CACHE", os.environ["WORKBENCH_CACHE"])
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.3"


def pytest_configure():
    import workbench as wb

    wb.setup(devices=8)
    gc.set_threshold(100_000)  # tracing makes so many objects that collecting them would take a twelfth of the time
    signal.signal(signal.SIGINT, signal.default_int_handler)  # so that children of a background job take Ctrl-C


def pytest_unconfigure():
    if "PYTEST_XDIST_WORKER" not in os.environ:
        shutil.rmtree(os.environ["WORKBENCH_CACHE"], ignore_errors=True)


@pytest.fixture
def live(tmp_path):
    """Makes a long run of a small regression, or of a Llama, and stops it after the test.

    Write `checkpoint__every` for `checkpoint.every`.
    """
    import regression
    from helpers import LONG

    import workbench as wb

    def create(llama=False, **overrides):
        task = {} if llama else regression.SETTINGS
        dotted = {key.replace("__", "."): value for key, value in overrides.items()}
        return wb.Run.create(tmp_path / "run", wb.load_config("tiny", LONG | task | dotted))

    yield create
    wb.Run.open(tmp_path / "run").stop()


@pytest.fixture(autouse=True)
def no_process_left_behind(tmp_path):
    """Every process of a run names the run's directory in its command line."""
    yield
    ours = [p for p in psutil.process_iter(["cmdline"]) if any(str(tmp_path) in arg for arg in p.info["cmdline"] or [])]
    _, alive = psutil.wait_procs(ours, timeout=10)
    alive = [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
    for process in alive:
        process.kill()
    assert not alive, [process.info["cmdline"] for process in alive]
