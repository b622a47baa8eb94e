"""The command `workbench sweep`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from workbench.cli.arguments import Devices, MeshText, Source, app, parse_overrides
from workbench.errors import WorkbenchError
from workbench.runs.config import load_config
from workbench.runs.sweeps.grid import RATE, SEED, own_part


def _split_at_commas(text: str) -> list[str]:
    """A comma within brackets, braces or double quotes belongs to its value."""
    values = [""]
    depth = 0
    for piece in re.findall(r'"[^"]*"|.', text, re.DOTALL):
        depth += (piece in "[{") - (piece in "]}")
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]


def _parse_grid(settings: list[str]) -> dict[str, list[Any]]:
    grid: dict[str, list[Any]] = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals:
            raise WorkbenchError("Write each setting as KEY=A,B,C with no spaces, such as seed=0,1,2.")
        if key in grid:
            raise WorkbenchError(f"{key} is given twice. Put its values in one list, as {key}=A,B.")
        values = _split_at_commas(text)
        if len(values) > 1 and "" in values:
            raise WorkbenchError(f"{key} has an empty value. Write null for none, and no space after a comma.")
        grid[key] = [parse_overrides([f"{key}={value}"])[key] for value in values]
    return grid


def _parse_part(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)):
        raise WorkbenchError(f"--part must read I/N, such as 0/4, not {text!r}.")
    return int(match[1]), int(match[2])


@app.command()
def sweep(
    config: Source,
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Gets a run directory for each point.")],
    settings: Annotated[list[str], typer.Argument(metavar="KEY=A,B,C...", help="Such as seed=0,1 train.steps=40.")],
    devices: Devices = None,
    mesh: MeshText = None,
    part: Annotated[
        str | None, typer.Option(metavar="I/N", help="Take every N-th point. Default: by the Slurm array.")
    ] = None,
) -> None:
    """Train a run for each combination of values. Run again, it does what is left. A failed point exits with 1."""
    from workbench.runs.sweeps.sweep import sweep

    grid = _parse_grid(settings)
    swept = {key: values for key, values in grid.items() if len(values) > 1 or key in (RATE, SEED)} or grid
    common = load_config(config, {key: values[0] for key, values in grid.items() if key not in swept})
    number, parts = own_part(_parse_part(part))
    result = sweep(directory, common, swept, devices, mesh=mesh, part=(number, parts))
    table = result.table()
    print(table.to_string(index=False))
    if len(table) > 1 and len(best := result.best()):
        print(f"\nThe best, by {best.attrs['metric']} over the seeds:\n{best.to_string(index=False)}")
    own_states = table.state.iloc[number::parts]
    raise typer.Exit(1 if (own_states == "failed").any() else 0)
