"""Planted mistakes are named first, their sound twins get no finding, and a saving is what the compiler gives."""

import functools
import random
import warnings

import held_out
import jax
import jax.numpy as jnp
import planted
import pytest
from flax import nnx
from helpers import needs_gpu_compiler
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import workbench as wb
from workbench.compat import private_jax
from workbench.programs.diagnosis import diagnose

pytestmark = needs_gpu_compiler
MIB = 2**20


@functools.cache
def sound_mlp():
    step, arguments, _ = planted.mlp(None)
    return wb.audit(step, *arguments)


@pytest.mark.parametrize("mistake", ["constraint", "transposed", "replicated momentum", "not donated"])
def test_the_saving_is_the_difference_to_the_sound_program(mistake):
    step, arguments, named = planted.mlp(mistake)
    (finding,) = wb.diagnose(step, *arguments)
    broken, sound = wb.audit(step, *arguments), sound_mlp()
    assert any(word in finding.where for word in named) and sound.bytes == 480 * MIB
    assert finding.traffic_saved == broken.bytes - sound.bytes
    assert finding.memory_saved == pytest.approx(broken.peak_bytes - sound.peak_bytes, abs=MIB)
    assert ("donate" if mistake == "not donated" else "P('") in finding.fix and finding.message in " ".join(
        repr(finding).split()
    )


def test_the_sound_program_gets_no_finding_and_a_progress_bar(capsys):
    step, arguments, _ = planted.mlp(None)
    found = wb.diagnose(step, *arguments)
    assert found == [] and repr(found) == "No mistake was found." and "of at most 8 compiles" in capsys.readouterr().out


def split_rows(*shape):
    rows = NamedSharding(wb.make_mesh("data=8", explicit=False), P("data"))
    return jax.ShapeDtypeStruct(shape, "float32", sharding=rows)


def test_data_parallelism_is_sound_though_the_weights_have_no_specs():
    def step(params, x):
        grads = jax.grad(lambda params: jnp.square(jnp.tanh(x @ params[0]) @ params[1] - x).mean())(params)
        return jax.tree.map(jnp.subtract, params, grads)

    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((512, 2048), (2048, 512))]
    assert wb.diagnose(jax.jit(step, donate_argnums=0), params, split_rows(1024, 512)) == []


def test_one_device_and_a_loop_of_unknown_length_are_not_called_checked():
    assert "No argument is on a mesh" in repr(wb.diagnose(jnp.sum, jnp.ones(8)))
    doubling = functools.partial(jax.lax.while_loop, lambda x: x.max() < 9, lambda x: 2 * x)
    assert "counts for one pass" in repr(wb.diagnose(doubling, split_rows(8)))


def test_an_nnx_step_without_its_jit_keeps_its_update():
    def step(model, x):
        model.kernel[...] -= x.T @ model(x)

    model, x = nnx.Linear(4, 4, rngs=nnx.Rngs(0)), split_rows(8, 4)
    expected = wb.audit(nnx.jit(step), model, x).bytes
    assert wb.audit(step, model, x).bytes == expected > 0
    assert wb.audit(lambda model, x: step(model, x) or model, model, x).bytes == expected


def test_several_mistakes_are_found_within_eight_compiles_the_costliest_first(monkeypatch):
    step, (params, momentum, x), (line,) = planted.mlp("constraint")
    whole = planted.place(x.sharding.mesh, momentum, lambda *_: ())
    compiles = []
    compile_edited = private_jax.compile_edited
    monkeypatch.setattr(private_jax, "compile_edited", lambda *args: compiles.append(1) or compile_edited(*args))
    with jax.set_mesh(x.sharding.mesh):
        lowered = jax.jit(step.__wrapped__).lower(params, whole, x)
    before = lowered.as_text()
    first, second, third = wb.diagnose(lowered)
    assert line in first.where and second.where.startswith("momentum") and "Donate" in third.fix
    assert len(compiles) < diagnose.MAX_COMPILES and lowered.as_text() == before
    assert sum(finding.traffic_saved for finding in (first, second, third)) == wb.audit(lowered).bytes - 480 * MIB


def test_what_needs_a_change_of_code_has_no_saving():
    step, arguments, _ = planted.equinox_model("across", rows=8, length=256)
    (finding,) = wb.diagnose(step, *arguments)
    assert (finding.traffic_saved, finding.memory_saved) == (None, None) and "sort" in finding.message


def test_one_device_and_virtual_devices():
    cache = jax.ShapeDtypeStruct((1024, 1024), "float32")
    assert [finding.where for finding in wb.diagnose(lambda cache: cache.at[0].set(1), cache)] == ["cache"]
    assert wb.diagnose(lambda x: x + jnp.sin(x), cache) == [], "one array in and out is no state"
    step, arguments, (line,) = planted.mlp("constraint", 128, 16, 256, sizes="fsdp=4,tensor=2", hardware=None)
    assert line in wb.diagnose(step, *arguments)[0].where


def test_a_partial_keeps_its_donations_and_a_compiled_program_is_refused():
    step, (params, momentum, x), _ = planted.mlp(None)
    assert wb.diagnose(functools.partial(step, params), momentum, x) == []
    with pytest.raises(wb.WorkbenchError, match="cannot be changed"):
        wb.diagnose(jax.jit(jnp.sin).lower(1.0).compile())


@pytest.mark.parametrize("axis", ["my x", "größe"])
def test_an_axis_of_any_name_is_quoted(axis):
    if not axis.isascii() and jax.__version_info__ < (0, 12):
        pytest.skip("This XLA aborts on such a name, in any program.")
    mesh = jax.sharding.Mesh(jax.devices(), (axis,))
    x = planted.shaped(mesh, (1024, 1024), axis)
    (finding,) = wb.diagnose(lambda x: jnp.sin(jax.lax.with_sharding_constraint(2 * x, P())).sum(), x)
    assert f"P('{axis}', None)" in finding.fix


def score(programs, seeded):
    """Returns how many mistakes there are, those that the first finding does not name, and the false alarms."""
    mistakes, missed, false_alarms = 0, [], []
    for name, (build, planted_mistakes) in programs.items():
        sizes = {"rows": random.Random(name).choice([32, 64, 128])} if seeded else {}
        for mistake in (None, *planted_mistakes):
            fn, arguments, named = build(mistake, **sizes)
            found = wb.diagnose(fn, *arguments)
            mistakes += mistake is not None
            if mistake is None and found:
                false_alarms.append((name, found))
            elif mistake and not (found and any(word in found[0].where for word in named)):
                missed.append((name, mistake, found))
    return mistakes, missed, false_alarms


@pytest.mark.thorough
@pytest.mark.parametrize("half", [0, 1])
def test_nine_in_ten_planted_mistakes_are_named_first(half):
    mistakes, missed, false_alarms = score(dict(list(planted.PROGRAMS.items())[half::2]), seeded=True)
    assert not false_alarms and len(missed) <= mistakes / 10, missed


@pytest.mark.soak
def test_and_so_are_those_in_programs_that_were_written_after_the_rules():
    mistakes, missed, false_alarms = score(held_out.PROGRAMS, seeded=False)
    assert not false_alarms and len(missed) <= mistakes / 10, missed


@pytest.mark.soak
def test_our_own_step_is_sound():
    config = wb.load_config("llama-8b", {"model.layers": 2, "train.batch_size": 16, "optimizer.name": "adamw"})
    assert wb.diagnose(*wb.train_step(config, wb.make_mesh("data=2,fsdp=4,tensor=2", hardware="h100"))) == []


def test_a_missing_constraint_after_a_lookup():
    mesh = wb.make_mesh("fsdp=4,tensor=2", hardware="h100", explicit=False)

    def loss(table, tokens):
        return jax.nn.logsumexp(table[tokens] @ table.T, -1).mean()

    step = jax.jit(lambda table, tokens: table - jax.grad(loss)(table, tokens), donate_argnums=0)
    arguments = (
        planted.shaped(mesh, (32768, 512), "tensor", "fsdp"),
        planted.shaped(mesh, (64, 512), "fsdp", dtype="int32"),
    )
    finding = wb.diagnose(step, *arguments)[0]
    assert "P('fsdp', None, 'tensor')" in finding.fix and finding.traffic_saved > 0.9 * wb.audit(step, *arguments).bytes


def test_a_forward_pass_has_no_state_to_donate():
    _, (model, _, x), _ = planted.nnx_model(None, rows=8, length=256)
    assert wb.diagnose(nnx.jit(lambda model, x: model(x)), model, x) == []
    assert wb.diagnose(lambda query, key: (2 * query, 2 * key), x, x) == []


def test_specs_that_cannot_be_edited_are_said_to_be_unchecked():
    mesh = wb.make_mesh("fsdp=4,tensor=2")

    def unreduced(w, x):
        return jax.reshard(jnp.dot(x, w, out_sharding=P("fsdp", None, unreduced={"tensor"})), P("fsdp"))

    arguments = planted.shaped(mesh, (512, 512), "tensor"), planted.shaped(mesh, (2048, 512), "fsdp", "tensor")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*unreduced axes")  # a newer JAX lowers them to a shard_map
        assert wb.diagnose(unreduced, *arguments) == []

    other = wb.make_mesh("all=8", explicit=False)
    arguments = (
        planted.shaped(wb.make_mesh("x=2,y=4", explicit=False), (8, 8), "x"),
        planted.shaped(other, (8, 8), "all"),
    )
    with pytest.warns(UserWarning, match="several meshes"):
        assert wb.diagnose(jax.jit(jnp.dot).lower(*arguments)) == []
