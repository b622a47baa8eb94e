"""The commands that need no run: audit, verify, doctor and init."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Annotated, Any

import typer

from workbench.arguments import expand_home
from workbench.cli.arguments import AsJson, MeshText, Overrides, app, parse_overrides
from workbench.errors import WorkbenchError
from workbench.runs.config import load_config
from workbench.settings import sections
from workbench.sharding.mesh_sizes import device_count

_COPIED_BY_INIT = {"notebooks": ("*.ipynb", "*.py"), "configs": ("**/*.yaml",), "docs": ("**/*.md", "*.png")}


def _audit_of(source: str, overrides: list[str] | None, mesh: str | None, hardware: str | None) -> Any:
    import workbench as wb

    path = expand_home(source)
    is_program = path.is_dir() or path.suffix.lower() not in (".yaml", ".yml") and (path.exists() or path.suffix)
    if is_program and not (path.is_dir() and source in sections.named_configs()):
        if overrides:
            raise WorkbenchError(f"{source} is not a config, so it takes no KEY=VALUE.")
        is_trace = path.suffix == ".pb" or path.is_dir() and any(path.rglob("*.xplane.pb"))
        if not is_trace:
            return wb.load_audit(path, mesh, hardware)
        print(profile := wb.load_profile(path, None, mesh, hardware), end="\n\n")
        return profile.report
    config = load_config(source, parse_overrides(overrides))
    sizes = mesh or config.placement.mesh
    if not hardware:
        wb.setup(device_count(sizes) or 8)
    return wb.audit(*wb.train_step(config, wb.make_mesh(sizes, hardware=hardware)))


@app.command()
def audit(
    source: Annotated[str, typer.Argument(metavar="PATH_OR_CONFIG", help="A config, saved report, XLA dump or trace.")],
    overrides: Overrides = None,
    mesh: MeshText = None,
    hardware: Annotated[str | None, typer.Option(metavar="CHIP", help="Such as h100. No GPU is needed.")] = None,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report, as JSON.")] = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Exit with 1 if it has grown from this.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page with figures and source.")] = None,
) -> None:
    """Say what a compiled program receives and holds, and whether that exceeds a baseline."""
    import workbench as wb

    earlier = wb.load_audit(baseline) if baseline else None  # first, so that a wrong path costs no compile
    report = _audit_of(source, overrides, mesh, hardware)
    comparison = report.compare(earlier) if earlier else None
    print(report, *[comparison] * bool(comparison), sep="\n\n")
    if html:
        from workbench.programs.figures.page import audit_page

        expand_home(html).parent.mkdir(parents=True, exist_ok=True)
        page = audit_page(report, f"Audit of {Path(source).name}", comparison)
        expand_home(html).write_text(page, "utf-8", errors="backslashreplace")
    has_grown = bool(comparison and comparison.exceeded)
    if save and baseline and has_grown and expand_home(save).resolve() == expand_home(baseline).resolve():
        print(f"{save} is kept as it was, since it is the baseline. To accept the growth, leave out --baseline.")
    elif save:
        report.save(save)
    raise typer.Exit(1 if has_grown else 0)


@app.command()
def verify(
    source: Annotated[str, typer.Argument(metavar="CONFIG", help="A bundled name or a path.")],
    overrides: Overrides = None,
    mesh: Annotated[
        list[str] | None, typer.Option(metavar="SIZES", help="A mesh to check. Repeat it for more.")
    ] = None,
) -> None:
    """Check on virtual devices that a config's step gives one device's numbers. Exit with 1 if it does not."""
    import workbench as wb

    config = load_config(source, parse_overrides(overrides))
    wb.setup(max((device_count(sizes) or 8 for sizes in mesh or ()), default=8), virtual=True)
    print(findings := wb.verify(config, mesh or None))
    raise typer.Exit(1 if findings else 0)


@app.command()
def doctor(
    as_json: AsJson = False,
    directory: Annotated[Path, typer.Option(metavar="DIR", help="Where to try a save. Nothing is left.")] = Path(),
) -> None:
    """Check this machine's devices end to end, and say what to change."""
    from workbench.doctor.examine import examine

    findings = {}
    for name, finding in examine(expand_home(directory)):
        findings[name] = finding
        if not as_json:
            print(finding.describe(name), flush=True)
    healthy = all(finding.status != "failed" for finding in findings.values())
    if as_json:
        print(json.dumps({"ok": healthy, "checks": {name: dataclasses.asdict(f) for name, f in findings.items()}}))
    raise typer.Exit(0 if healthy else 1)


@app.command()
def init(directory: Annotated[Path, typer.Argument(metavar="DIR", help="Where to put them.")]) -> None:
    """Copy the notebooks, the configs and the manual into DIR. Files that are already there are kept."""
    for folder, patterns in _COPIED_BY_INIT.items():
        source = sections.bundled(folder)
        for file in sorted(file for pattern in patterns for file in source.glob(pattern)):
            target = expand_home(directory) / folder / file.relative_to(source)
            print(f"{'kept' if target.exists() else 'wrote'} {target}")
            if not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, target)
