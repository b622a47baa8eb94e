"""The task of the soak, and the trainer that runs it. Its arithmetic is exact, so NumPy can say what each state is."""

import errno
import os
import resource
import time
import warnings

import numpy as np

import workbench as wb

SHAPE = (6, 4096)
DELAY = "SOAK_DELAY"  # a step, and how many seconds its batch takes
LIMIT_SECONDS = 1.5


def batch(step):
    late_step, seconds = os.environ.get(DELAY, "-1 0").split()
    if int(late_step) == step:
        time.sleep(float(seconds))
    return np.random.default_rng(step).integers(0, 1000, SHAPE, np.int32)


def advance(state, rows):
    state = (state * 31 + rows) % 65521
    return state, state.sum()


def build(config, mesh):
    from jax.sharding import NamedSharding, PartitionSpec

    def step(state, rows, key):
        state, total = advance(state, rows)
        return state, {"loss": total % 65521}

    return wb.Task(lambda key: batch(0), step, batch, lambda _: NamedSharding(mesh, PartitionSpec("fsdp")))


def break_the_store(fault):
    """A store that is "full" refuses the first uploads half way. One that "keeps" files ignores deletions."""
    from fsspec.implementations.local import LocalFileSystem

    put_file = LocalFileSystem.put_file
    refusals = iter(range(2))

    def put_or_refuse(self, source, target):
        put_file(self, source, target)
        if next(refusals, None) is not None:
            os.truncate(target, os.path.getsize(target) // 2)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if fault == "full":
        LocalFileSystem.put_file = put_or_refuse
    if fault == "keeps":
        LocalFileSystem.rm_file = lambda self, path: None


def train(
    directory, config, devices, until, errors, overrides=None, file_limit=None, store=None, delay=None, own=False
):
    """Trains as `run.train` does or, in its `own` process, as `workbench worker` does."""
    from workbench.runs.mirror import mirroring
    from workbench.runs.watchdog import handlers, watchdog
    from workbench.runs.workers import worker

    warnings.simplefilter("ignore")
    mirroring.FIRST_RETRY_SECONDS = 0.02
    break_the_store(store)
    if delay:
        os.environ[DELAY] = "{} {}".format(*delay)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        watchdog.LEAST_STEP_SECONDS = LIMIT_SECONDS if until else 60
        watchdog.LEAST_STOP_SECONDS = handlers.BACKSTOP_SECONDS = 0.5
        watchdog.STEP_MULTIPLE = watchdog.STOP_MULTIPLE = 0
    if file_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    try:
        if overrides is not None:
            wb.Run.create(directory, wb.load_config(config, overrides))
        if own:
            worker.work(wb.Run.open(directory).files, devices, None, until, supervised=False, detect=False)
        else:
            wb.Run.open(directory).train(until, devices, progress=False)
    except wb.WorkbenchError as error:
        errors.put(str(error))
