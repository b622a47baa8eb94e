"""Reports on disk, dumps of other people's jobs, baselines, and the command."""

import dataclasses
import json
import math
import subprocess
import sys

import jax
import planted
import pytest
from helpers import needs_gpu_compiler
from typer.testing import CliRunner

import workbench as wb
from workbench import cli


def compiled_mlp(mistake=None, hardware=None, **options):
    step, arguments, _ = planted.mlp(mistake, 64, 16, 64, sizes="fsdp=4,tensor=2", hardware=hardware)
    with jax.set_mesh(arguments[-1].sharding.mesh):
        return step.lower(*arguments).compile(compiler_options=options or None)


@pytest.fixture(scope="module")
def sound():
    return wb.audit(compiled_mlp())


@pytest.fixture(scope="module")
def broken():
    return wb.audit(compiled_mlp("constraint"))


def audit_command(*arguments):
    return CliRunner().invoke(cli.app, ["audit", *map(str, arguments)], catch_exceptions=False)


def test_a_saved_report_is_the_same_report(sound, tmp_path):
    sound.save(tmp_path / "new" / "audit.json")
    loaded = wb.load_audit(tmp_path / "new" / "audit.json")
    assert loaded == sound and repr(loaded) == repr(sound) and (loaded.transfers == sound.transfers).all()
    dataclasses.replace(sound, seconds=math.nan).save(tmp_path / "unknown")
    assert math.isnan(wb.load_audit(tmp_path / "unknown").seconds)


@pytest.mark.parametrize("hardware", [None, pytest.param("h100", marks=needs_gpu_compiler)])
def test_a_dump_reads_as_its_program_does_in_a_process_without_devices(hardware, tmp_path):
    direct = wb.audit(compiled_mlp("transposed", hardware, xla_dump_to=str(tmp_path)))
    dumped = wb.load_audit(tmp_path)
    assert dumped.table(grouped=True).equals(direct.table(grouped=True)) and dumped.mesh == {"fsdp": 4, "tensor": 2}
    assert (dumped.flops, dumped.seconds, dumped.chip, dumped.platform) == (
        direct.flops,
        direct.seconds,
        direct.chip,
        direct.platform,
    )
    assert dumped.peak_bytes == pytest.approx(direct.peak_bytes, rel=0.01) and not dumped.unread
    if hardware:
        code = "import sys, workbench as wb; print(wb.load_audit(sys.argv[1])); assert 'jax' not in sys.modules"
        printed = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, check=True)
        assert printed.stdout.strip() == repr(dumped)


@pytest.mark.parametrize("saved_as", [lambda text: text, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_text_alone_takes_its_mesh_and_chip_from_the_caller(sound, saved_as, tmp_path):
    path = tmp_path / "step.hlo"
    path.write_bytes(saved_as(compiled_mlp().as_text()).encode())
    bare = wb.load_audit(path)
    assert (bare.bytes, bare.flops, bare.peak_bytes, bare.seconds) == (sound.bytes, sound.flops, None, None)
    assert bare.memory().bytes.sum() == max(sound.memory_use.curve) and "params['up']" in repr(bare)
    told = wb.load_audit(path, "fsdp=-1,tensor=2", "h100")
    assert [c.axes for c in told.collectives] == [c.axes for c in sound.collectives] and told.seconds > 0


def test_files_that_are_no_audit_are_refused_by_what_they_are(sound, tmp_path):
    lowered = jax.jit(jax.numpy.sin).lower(1.0)
    text = compiled_mlp().as_text()
    sound.save(tmp_path / "good")
    saved = (tmp_path / "good").read_text()
    contents = [
        ("", "neither a saved report"),
        (lowered.as_text(), "not compiled yet"),
        (lowered.as_text("hlo"), "not compiled yet"),
        (text[: len(text) // 2], "cut short"),
        (text.replace("%param", "%lost", 3), "damaged"),
        (text.encode("utf-16"), "not UTF-8"),
        ('{"loss": 1}', "not a report"),
        (saved[:-50], "damaged"),
        (saved.replace('"devices": 8', '"devices": "many"'), "damaged at devices"),
        (json.dumps({"workbench_audit": 2}), "newer workbench"),
    ]
    for content, cause in contents:
        (tmp_path / "bad").write_bytes(content if isinstance(content, bytes) else content.encode())
        with pytest.raises(wb.WorkbenchError, match=cause):
            wb.load_audit(tmp_path / "bad")
    with pytest.raises(wb.WorkbenchError, match="no compiled program"):
        wb.load_audit(tmp_path)


def test_a_comparison_accounts_for_all_the_growth(sound, broken):
    worse = broken.compare(sound)
    traffic = worse.table().query("of == 'traffic'")
    assert (traffic.after - traffic.before).sum() == pytest.approx(broken.bytes - sound.bytes)
    assert (
        worse.exceeded == ("traffic", "memory")
        and "Traffic grew by" in repr(worse)
        and str(worse.changes[0]) in repr(worse)
    )
    better = sound.compare(broken)
    assert not better.exceeded and {c.what for c in better.removed} == {c.what for c in worse.added} != set()
    shifted = dataclasses.replace(
        sound, collectives=tuple(dataclasses.replace(c, source="a.py:1") for c in sound.collectives)
    )
    assert shifted.compare(sound).changes == ()


def test_the_command_guards_a_step(sound, broken, tmp_path):
    baseline, now = tmp_path / "baseline.json", tmp_path / "now.json"
    sound.save(baseline)
    broken.save(now)
    assert audit_command(baseline, "--baseline", now).exit_code == 0
    grown = audit_command(now, "--baseline", baseline, "--save", baseline)
    assert grown.exit_code == 1 and "Traffic grew by" in grown.output and "planted.py" in grown.output
    assert wb.load_audit(baseline) == sound, "a failed check does not become the baseline"


@pytest.mark.thorough
def test_the_command_audits_a_config(tmp_path):
    saved, page = tmp_path / "tiny.json", tmp_path / "tiny.html"
    result = audit_command("tiny", "optimizer.name=adamw", "--mesh", "fsdp=2", "--save", saved, "--html", page)
    expected = wb.audit(*wb.train_step(wb.load_config("tiny", {"optimizer.name": "adamw"}), "fsdp=2"))
    assert (
        result.exit_code == 0 and wb.load_audit(saved).bytes == expected.bytes and "layer.py" in page.read_text("utf-8")
    )


def test_traffic_in_a_loop_of_unknown_length_is_guarded_too(sound, broken):
    sound, broken = (
        dataclasses.replace(r, collectives=tuple(dataclasses.replace(c, count=None) for c in r.collectives))
        for r in (sound, broken)
    )
    assert "traffic" in broken.compare(sound).exceeded and not sound.compare(sound).exceeded
