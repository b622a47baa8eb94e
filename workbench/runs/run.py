"""`Run`: a client of a run directory. Steering and watching need no JAX backend, and import no user code."""

import asyncio
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.disk import read_json
from workbench.errors import WorkbenchError
from workbench.runs import creation, steering
from workbench.runs.commands import Command, Name
from workbench.runs.config import ConfigSource, load_config
from workbench.runs.directory.run_directory import local_path
from workbench.runs.directory.status import Status
from workbench.runs.goodput import Goodput, measure_goodput
from workbench.runs.mirror.uploads import mirrored_step
from workbench.runs.opening import open_run
from workbench.runs.placement import check_timeout, resolve_placement, whole_number
from workbench.runs.record import DataUse, Parent, summarize

if TYPE_CHECKING:
    import pandas as pd

    from workbench.optim.distribute.plan import MatrixPlan
    from workbench.sharding.layout import TreeLayout

PathLike = str | os.PathLike[str]
METRICS = [
    "step",
    "loss",
    "val_loss",
    "devices",
    "tokens",
    "learning_rate",
    "grad_norm",
    "param_norm",
    "seconds",
    "time",
]


class Run:
    """One experiment and its directory.

    Where a method takes `devices` and `mesh`, the first is a count and the second is sizes or a mesh.
    With neither, the run stays where it last was. With `devices` alone, it fills `placement.mesh`.
    """

    def __init__(self, directory: PathLike):
        if not isinstance(directory, str | os.PathLike) or "\0" in str(directory):
            raise WorkbenchError(f"A run's directory must be a path, not {directory!r}.")
        self.files = open_run(directory)

    @classmethod
    def create(cls, directory: PathLike, config: ConfigSource) -> "Run":
        """Creates a run, or opens `directory` if it already holds this experiment. Any other run is refused.

        Args:
          directory: A new or empty folder.
          config: A config, a bundled name such as "tiny", or a path.

        Returns:
          The run, which has not started.

        Example:
          >>> run = wb.Run.create("runs/first", wb.load_config("tiny", {"train.steps": 40}))
          >>> run.train(devices=4)
        """
        is_new = not os.path.exists(local_path(directory) / "run.json")
        run = cls(creation.create_or_adopt(directory, load_config(config)))
        return run._announced() if is_new else run

    def _announced(self) -> "Run":
        """Prints the summary of a new run's data."""
        if account := self.files.record.inputs.account:
            print(summarize(account), flush=True)
        return self

    @classmethod
    def open(cls, directory: PathLike) -> "Run":
        """Opens a run, and so reattaches to its workers if it has any."""
        return cls(directory)

    def __repr__(self) -> str:
        status = self.status
        return f"Run({self.directory.name!r}, {status.phase} at step {status.step} of {self.config.train.steps})"

    @property
    def directory(self) -> Path:
        """The run directory's absolute path."""
        return self.files.path

    @property
    def config(self) -> Any:
        """The run's config, with every default filled in."""
        return self.files.config

    @property
    def status(self) -> Status:
        """Where the run stands now."""
        return self.files.status()

    @property
    def checkpoints(self) -> list[int]:
        """The steps that can be restored."""
        return self.files.store.steps()

    @property
    def mirrored(self) -> int | None:
        """The newest step that is whole at `checkpoint.remote`, or None if there is none."""
        return mirrored_step(self.files)

    @property
    def parent(self) -> Parent | None:
        """For a fork, the `id` and `directory` of the run that it left, and the `step` at which it did."""
        return self.files.record.parent

    def metrics(self) -> "pd.DataFrame":
        """Returns one row per step, from 1, with your own metrics last.

        A metric is NaN in the steps that did not take it. A vector is a NumPy array in each of the others, so that
        `np.stack(run.metrics()[name].dropna())` has a row for each.
        """
        import numpy as np
        import pandas as pd

        table = pd.DataFrame(self.files.metrics.read())
        for name in table.select_dtypes(object):
            table[name] = table[name].map(np.asarray, na_action="ignore")
        usual = [name for name in METRICS if name in table or name == "val_loss"]
        own = [name for name in table if name not in (*METRICS, "eval_seconds")]
        return table.reindex(columns=usual + own if len(table) else METRICS).astype({"val_loss": float})

    def events(self) -> "pd.DataFrame":
        """Returns the changes of state and placement, the checkpoints and the failures, in order."""
        import pandas as pd

        return pd.DataFrame(self.files.events.read(), columns=["time", "event", "step", "mesh", "seconds", "message"])

    def data(self) -> "pd.DataFrame":
        """Returns how many of each file's records and bytes are trained on, held out or left out, and why.

        Its columns are `source`, `file`, `use`, `reason`, `records` and `bytes`.
        """
        import pandas as pd

        return pd.DataFrame([dict(row) for row in self.files.record.inputs.account], columns=list(DataUse.model_fields))

    def goodput(self) -> Goodput:
        """Returns the time spent training, compiling, saving, waiting and redoing steps."""
        return measure_goodput(self.files.events.read(), self.files.metrics.read())

    def layout(self) -> "TreeLayout":
        """Returns where the state lay when the run last trained."""
        from workbench.sharding.layout import TreeLayout

        if not (self.directory / "layout.json").exists():
            raise WorkbenchError(
                "The run has not been placed yet. Train it, or see wb.train_step for a layout from shapes."
            )
        return TreeLayout.from_json(read_json(self.directory / "layout.json"))

    def plan(self) -> "MatrixPlan":
        """Returns which device of the last mesh works on each matrix, under Muon or `wb.per_matrix`."""
        from workbench.runs import snapshots

        return snapshots.plan(self.files, self.status.mesh or "data=1")

    def train(self, until: int | None = None, devices: Any = None, mesh: Any = None, progress: bool = True) -> Status:
        """Trains in this process. An interrupt checkpoints before it is raised.

        Args:
          until: The step at which to pause. By default the run goes to its end.
          devices: A count over all processes, or a list of devices.
          mesh: Sizes such as "fsdp=-1,tensor=2", or a mesh.
          progress: Whether to show a progress bar.

        Returns:
          Where the run stands afterwards.
        """
        from workbench.runs.workers import inline

        inline.train(self.files, whole_number("until", until, 0), devices, mesh, progress)
        return self.status

    def start(self, until: int | None = None, devices: Any = None, mesh: Any = None, processes: int = 1) -> Status:
        """Starts training in worker processes, which outlive this one, and returns at once.

        Args:
          until, devices, mesh: As for `train`.
          processes: How many workers on this machine share the devices.

        Returns:
          The status, which is "starting" unless there is nothing left to do.

        Raises:
          WorkbenchError: If this process or another holds the accelerators that the workers need. It says which.
        """
        placement = resolve_placement(self.files.reload_config(), self.status, devices, mesh, processes)
        steering.launch(self.files, placement, whole_number("until", until, 0))
        return self.status

    def pause(self) -> Status:
        """Checkpoints and pauses at the next step boundary. The workers wait `elastic.idle_seconds`, then exit."""
        steering.send(self.files, Command("pause"))
        return self.status

    def checkpoint(self) -> Status:
        """Saves a checkpoint at the next step boundary, and trains on. It is never pruned."""
        steering.checkpoint(self.files)
        return self.status

    def stop(self) -> Status:
        """Checkpoints and ends the workers. The run can still be resumed."""
        steering.stop(self.files)
        return self.status

    def resume(
        self, devices: Any = None, mesh: Any = None, processes: int | None = None, until: int | None = None
    ) -> Status:
        """Trains on in the background. Paused workers move the state in memory; otherwise new ones restore it.

        Args:
          devices, mesh, processes, until: As for `start`. By default the run stays where it was.

        Returns:
          The status once the command has been taken.
        """
        return self._move("resume", devices, mesh, processes, whole_number("until", until, 0))

    def resize(self, devices: Any = None, mesh: Any = None, processes: int | None = None) -> Status:
        """Moves the run to other devices. It trains on while the new mesh compiles, and a paused run stays paused.

        Args:
          devices, mesh: As for `train`.
          processes: As for `start`. By default as many as now, or fewer if they do not divide the devices.

        Returns:
          The status after the move.

        Raises:
          WorkbenchError: With the reason, if the run cannot work there. It goes on where it was.
        """
        return self._move("resize", devices, mesh, processes, None)

    def remove_worker(self) -> Status:
        """Kills a local worker and keeps it away, as when a host is lost. `add_worker` gives it back."""
        steering.remove_worker(self.files)
        return self.status

    def add_worker(self) -> Status:
        """Gives back a worker that `remove_worker` took. The group checkpoints and grows."""
        steering.add_worker(self.files)
        return self.status

    def wait(self, step: int | None = None, timeout: float | None = None) -> Status:
        """Blocks until `step` is done, or until the run no longer trains.

        Args:
          step: By default, the run's end or pause.
          timeout: In seconds. By default there is none.

        Returns:
          The status at that moment.

        Raises:
          RunFailed: With the worker's error, if the run failed.
          TimeoutError: After `timeout` seconds.
        """
        check_timeout(timeout)
        began = time.monotonic()
        while (status := steering.arrived(self.files, step)) is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise TimeoutError(f"{self!r} after {timeout:g} s. {self.status.message}".strip())
            time.sleep(steering.POLL_SECONDS)
        return status

    async def until(self, step: int | None = None) -> Status:
        """Is `wait` for notebooks. While it is awaited, the control panel's buttons still work."""
        while (status := steering.arrived(self.files, step)) is None:
            await asyncio.sleep(steering.POLL_SECONDS)
        return status

    def restore(self, step: int | None = None, devices: Any = None, mesh: Any = None) -> Any:
        """Loads a checkpoint onto this process's devices.

        Args:
          step: By default the newest good checkpoint. Step 0 is the untrained state.
          devices, mesh: As for `train`.

        Returns:
          A task's own state, or the language model's, which has `step`, `params`, `buffers` and `opt_state`.
        """
        from workbench.runs import snapshots

        return snapshots.restore(self.files, step, resolve_placement(self.config, self.status, devices, mesh))

    def sample(
        self,
        prompt: str | Sequence[int] | Sequence[Mapping[str, Any]] = "\n",
        tokens: int = 200,
        temperature: float = 0.8,
        seed: int = 0,
        step: int | None = None,
    ) -> Any:
        """Continues a prompt with a checkpoint of a language model, or calls a task's own `sample`.

        Args:
          prompt: Text, token ids, or messages with a `role` and `content`.
          tokens: How many to add. An answer to messages, or a tuned model's completion, may end sooner.
          temperature: 0 always takes the likeliest token.
          seed: Of the draws.
          step: As for `restore`.

        Returns:
          The prompt and its continuation, in the prompt's form. Messages get the assistant's answer as one more.
        """
        from workbench.runs import snapshots

        return snapshots.sample(self.files, prompt, tokens, temperature, seed, step)

    def export(self, directory: PathLike, step: int | None = None, adapter: bool = False) -> Path:
        """Writes a checkpoint as safetensors that `transformers` loads, or with a task's own `export`.

        Args:
          directory: A new or empty folder.
          step: As for `restore`.
          adapter: Writes only LoRA's weights, in PEFT's format. Otherwise they are merged into the model's.

        Returns:
          That folder.
        """
        from workbench.runs import snapshots

        return snapshots.export(self.files, directory, step, adapter)

    def batch(self, step: int = 1, held_out: bool = False) -> Any:
        """Returns a batch. A language model's shows its text with the scored tokens marked.

        Args:
          step: The step whose loss the batch gives. A fork's first steps have the batches of its parent.
          held_out: Takes the batch of that number, counted from 1, of all the held-out rows instead.
        """
        from workbench.runs import snapshots

        return snapshots.batch(self.files, step, held_out)

    def fork(
        self,
        directory: PathLike,
        step: int | None = None,
        overrides: Mapping[str, Any] | None = None,
        cooldown: int | None = None,
        skip_steps: int = 0,
        fresh_data: bool = False,
    ) -> "Run":
        """Makes a new run from a checkpoint of this one, with its metrics so far. This also extends a finished run.

        Args:
          directory: A new or empty folder.
          step: As for `restore`.
          overrides: Settings to change, by dotted key. Those that shape the state cannot.
          cooldown: Ends the new run after so many steps, in which the rate falls from that at `step` to the final one.
          skip_steps: Leaves out so many of the next batches, to go round a spike in the loss.
          fresh_data: Starts a new epoch of the language model's data, which may then have changed in any way.

        Returns:
          The new run, paused at `step`. Its `parent` says where it came from.

        Example:
          >>> run.fork("runs/cooled", step=800, cooldown=200).train()
        """
        from workbench.runs import forks

        return Run(forks.fork(self.files, directory, step, overrides, cooldown, skip_steps, fresh_data))._announced()

    def profile(self, steps: int = 3) -> Path:
        """Takes a JAX trace of a run that is training in other processes.

        Args:
          steps: How many of the next steps to trace. A pause or the run's end cuts that short.

        Returns:
          The trace's folder, for `wb.load_profile`, XProf or TensorBoard. Perfetto opens the `.trace.json.gz` in it.
        """
        command = Command("profile", steps=whole_number("steps", steps) or 1)
        steering.send(self.files, command)
        if not (folder := self.files.profile_folder(command.id)).exists():
            raise WorkbenchError(f"Only a run that is training can be profiled, and this one is {self.status.state}.")
        return folder

    def _move(self, name: Name, devices: Any, mesh: Any, processes: Any, until: int | None) -> Status:
        self.files.check_in_place()
        config = self.files.reload_config() if name == "resume" else self.config
        target = resolve_placement(config, self.status, devices, mesh, processes)
        if processes is not None:
            command = Command(name, target.mesh, target.devices, until, processes=target.processes)
        elif target.asked_for:
            command = Command(name, target.mesh, target.devices, until)
        else:
            command = Command(name, until=until)  # wherever earlier commands leave the run
        steering.move(self.files, command, target)
        return self.status
