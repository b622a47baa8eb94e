"""A run directory from its mirror. Fetching writes nothing to the mirror."""

import glob
import os
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

from workbench.disk import flush
from workbench.errors import WorkbenchError
from workbench.runs import creation
from workbench.runs.directory import code, stored_config
from workbench.runs.directory.run_directory import RunDirectory
from workbench.runs.mirror.layout import Damaged, Mirror, Upload, checksum
from workbench.runs.mirror.remote_files import check_url
from workbench.runs.mirror.uploads import MirrorState, write_state
from workbench.runs.opening import open_run
from workbench.settings.sections import Key, single_values
from workbench.urls import lacks_secret


def fetch(url: str, directory: str | os.PathLike[str], step: int | None = None) -> Path:
    """Makes `directory` from the mirror's checkpoint of `step`, or from its newest good one."""
    mirror = Mirror(check_url(url))
    path = creation.build_directory(directory, lambda folder: _fill(mirror, folder, step))
    for message in _find_missing_inputs(open_run(path)):
        warnings.warn(message, stacklevel=2)
    return path


def _fill(mirror: Mirror, folder: Path, step: int | None) -> None:
    damaged: dict[Upload, str] = {}
    while True:
        claim = mirror.claim()
        uploads = mirror.uploads()
        damaged = {upload: why for upload, why in damaged.items() if upload in uploads}  # or else it was pruned
        untried = [upload for upload in uploads if upload not in damaged and step in (None, upload.step)]
        if not untried:
            raise _nothing_to_fetch(mirror.url, uploads, damaged, step)
        chosen = untried[-1]
        try:
            mirror.download(chosen, folder)
            break
        except Damaged as error:
            damaged[chosen] = str(error)
            shutil.rmtree(folder)
            folder.mkdir()
    for upload, why in damaged.items():
        message = f"The mirror's checkpoint of step {upload.step} is damaged ({why}), so step {chosen.step} is used."
        warnings.warn(message, stacklevel=2)
    run = open_run(folder)
    run.config = run.config.override({"checkpoint.remote": mirror.url})  # the mirror may have been moved
    run.write_config()
    if any(upload.step == chosen.step for upload in mirror.kept()):
        run.store.keep(chosen.step)
    _end_at(run, chosen.step)
    tokens = [claim.token] if claim and claim.token else []
    serial = max(upload.serial for upload in uploads)
    write_state(run, MirrorState(chosen.step, "", claim.number if claim else 0, tokens, serial))
    for path in folder.rglob("*"):
        flush(path)


def _nothing_to_fetch(url: str, uploads: list[Upload], damaged: dict[Upload, str], step: int | None) -> WorkbenchError:
    if damaged:
        found = "; ".join(f"step {upload.step} is damaged ({why})" for upload, why in damaged.items())
        return WorkbenchError(f"There is no good checkpoint to fetch at {url}: {found}.")
    if uploads:
        steps = sorted({upload.step for upload in uploads})
        return WorkbenchError(f"There is no checkpoint of step {step} at {url}. It has {steps}.")
    return WorkbenchError(f"There is no mirrored checkpoint at {url}. Give the run's checkpoint.remote.")


def _end_at(run: RunDirectory, step: int) -> None:
    """Drops what the logs say of later steps, and leaves the run stopped at `step`."""
    run.metrics.rewrite([row for row in run.metrics.read() if row["step"] <= step])
    events = run.events.read()
    saves = [index for index, event in enumerate(events) if (event["event"], event["step"]) == ("checkpoint", step)]
    events = events[: saves[-1] + 1] if saves else [event for event in events if event["step"] <= step]
    state = "finished" if step >= run.config.train.steps else "stopped"
    ending = [{"time": event["time"], "event": state, "step": step} for event in events[-1:]]
    run.events.rewrite(events + ending)
    run.log_event("fetched", step)
    run.update_status(state=state, step=step)


def _missing_paths(run: RunDirectory) -> Iterator[tuple[str, str]]:
    """Yields the key and the path of data that is not here. An input that shapes the state is in the checkpoint."""
    for key, value in run.config.values_marked(Key.INPUT).items():
        paths = [] if key in run.config.keys_marked(Key.SHAPES_STATE) else map(str, single_values(value))
        for path in filter(os.path.isabs, paths):
            if not os.path.exists(path) and not glob.glob(path, recursive=True):
                yield key, path


def _find_missing_inputs(run: RunDirectory) -> Iterator[str]:
    """Yields what the user must put back. Fetching writes nothing outside the run directory."""
    for file in code.named_files(run.config.hooks().values()):
        copy = run.path / code.copy_name(file)
        if copy.is_file() and not file.is_file():
            yield (
                f"The run needs {file}, which is not on this machine. Copy it there from {copy}, or write the "
                "copy's path in its place in config.yaml."
            )
        elif copy.is_file() and checksum(copy) != checksum(file):
            yield f"{file} differs from the file that the run trained with, which is {copy}."
    manifest = run.store.read_manifest(run.status().step)
    for path, trained in manifest.get("uncopied_code", {}).items():
        if not os.path.isfile(path):
            yield f"The run trained with {path}, which is not on this machine and is not mirrored. Put it there."
        elif checksum(Path(path)) != trained:
            yield f"{path} differs from the file that the run trained with, which is not mirrored."
    for key in stored_config.keys_with_text(run.config, lacks_secret):
        yield (
            f"The mirror does not have the password or the query of the URL in {key}. Give it again: "
            f"workbench train DIR/config.yaml DIR {key}=..."
        )
    for key, path in _missing_paths(run):
        yield (
            f"The run reads {path}, which is not on this machine and is not mirrored. Put it there, or give "
            f"its new place: workbench train DIR/config.yaml DIR {key}=PATH"
        )
