"""Wrong programs are named by their line, and sound ones pass, in float32 and in bfloat16."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import wrong_steps
from flax import nnx
from helpers import ROOT
from jax import lax
from jax.sharding import PartitionSpec as P
from planted import lines, shaped
from typer.testing import CliRunner

import workbench as wb
from workbench.cli import app

DTYPES = ["float32", pytest.param("bfloat16", marks=pytest.mark.thorough)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("program", wrong_steps.PROGRAMS, ids=lambda program: program.__name__)
def test_a_mistake_is_named_by_its_line_and_its_twin_passes(program, dtype):
    (finding,) = wb.verify(wrong_steps.builder(program, True, dtype), ["x=4"])
    assert any(line in finding.where for line in marked(program)), finding
    assert wrong_steps.PROGRAMS[program] in finding.message, finding
    found = wb.verify(wrong_steps.builder(program, False, dtype), ["x=4", "x=2"])
    assert found == [] and not found.unchecked


def marked(program):
    return lines(program, program.__name__) or lines(wrong_steps.loss_of, "either gradient")


@pytest.mark.parametrize("mesh", ["x=4", "x=6"])
def test_a_chance_multiple_among_round_numbers_does_not_hide_the_cause(mesh):
    """On x=4 the smallest of the devices' means is a fifth of the true mean."""

    def mean_of_means(losses, mask):
        return lax.pmean((losses * mask).sum() / mask.sum(), "x")

    def build(mesh):
        losses = jnp.arange(48.0)
        return jax.shard_map(mean_of_means, in_specs=P("x"), out_specs=P()), losses, losses % 8 <= losses // 8

    (finding,) = wb.verify(build, [mesh])
    assert "uneven" in finding.message, finding


def over_rows(fn, *args, out_axis=None):
    specs = {"in_specs": P("x"), "out_specs": P(out_axis) if out_axis else P()}
    return lambda mesh: (jax.shard_map(fn, **specs, check_vma=False), *args)


def test_sums_are_rounded_in_a_program_without_float_arguments():
    def sample(keys):
        draws = jax.vmap(lambda key: jax.random.uniform(key, (64,), "bfloat16"))(keys)
        return lax.psum(draws.sum(0), "x")

    found = wb.verify(over_rows(sample, jax.random.split(jax.random.key(0), 16)), ["x=4"])
    assert found == [] and not found.unchecked


def test_a_mask_of_floats_hides_no_mistake():
    def pooled(x, mask):
        return jax.nn.softmax(x + (1 - mask) * -1e9).sum(0), jnp.where(mask == 1, x, 0).sum()

    found = wb.verify(over_rows(pooled, jax.ShapeDtypeStruct((8, 8), "float32"), jnp.tri(8)), ["x=4"])
    assert found[0].results == ("result[0]", "result[1]") and not found.unchecked


def test_complex_numbers_are_rounded_too():
    def centred(z):
        return lax.psum((z - lax.pmean(z.mean(0), "x")).sum(0), "x")

    assert wb.verify(over_rows(centred, jax.ShapeDtypeStruct((16, 8), "complex64")), ["x=4"]) == []


def test_a_value_is_not_taken_for_a_part_by_chance(capfd):
    """The last of the devices' edges is their largest, and a mean's copies add up to the sum."""

    def shifted(x):
        return jnp.concatenate([x[-1:], x[:-1]])

    def total(x):
        kept = jax.new_ref(x.sum())
        return lax.pmean(kept[...], "x")

    (edge,) = wb.verify(over_rows(shifted, jnp.arange(16.0), out_axis="x"), ["x=4"])
    (mean,) = wb.verify(over_rows(total, jnp.arange(16.0)), ["x=4"])
    assert "slice here differs" in edge.message and "div here is 4 times too small" in mean.message
    assert "rematerialization" not in capfd.readouterr().err


def test_a_wrong_ring_is_named_by_its_result():
    def ring(x):
        size, own = lax.axis_size("x"), lax.axis_index("x")
        pairs = [(at, (at + 1) % size) for at in range(size)]

        def turn(number, carry):
            gathered, held = carry
            gathered = lax.dynamic_update_slice(gathered, held, [(own + number) % size * len(x)])  # ring
            return gathered, lax.ppermute(held, "x", pairs)

        return lax.fori_loop(0, size, turn, (jnp.zeros(16), x))[0]

    (finding,) = wb.verify(over_rows(ring, jnp.arange(16.0)), ["x=4"])
    assert finding.where.endswith(*lines(ring, "ring")) and "The result of this line" in finding.message, finding


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_labels_that_are_floats_stay_exact(dtype):
    def build(combine):
        def loss(logits, labels):
            return combine((logits * (labels[:, None] == jnp.arange(8))).sum(), "x")

        logits, labels = jnp.linspace(1, 2, 128, dtype=dtype).reshape(16, 8), (jnp.arange(16) % 8).astype(dtype)
        return lambda mesh: (jax.shard_map(loss, in_specs=P("x"), out_specs=P()), logits, labels)

    (finding,) = wb.verify(build(lax.pmean), ["x=4"])
    assert "4 times too small" in finding.message
    found = wb.verify(build(lax.psum), ["x=4"])
    assert found == [] and not found.unchecked


def test_a_small_error_in_float32_is_found_and_the_same_in_bfloat16_is_rounding():
    def build(dtype):
        def scaled(w, x):
            return (x.astype(dtype) @ w.astype(dtype)) * (1 + 1e-4 * (lax.axis_size("x") > 1))

        specs = {"in_specs": (P(), P("x")), "out_specs": P("x")}
        return lambda mesh: (jax.shard_map(scaled, **specs), shaped(mesh, (64, 64)), shaped(mesh, (64, 64), "x"))

    assert len(wb.verify(build("float32"), ["x=2"])) == 1 and wb.verify(build("bfloat16"), ["x=2"]) == []


def test_a_tie_in_a_router_is_too_sensitive_to_judge():
    def route(w, x):
        return jnp.stack([(x * w).sum(1), (x * w * 3).sum(1) / 3]).argmax(0)

    found = wb.verify(lambda mesh: (route, shaped(mesh, (64,), "x"), shaped(mesh, (256, 64), None, "x")), ["x=4"])
    assert found == [] and "Too sensitive to judge: result" in repr(found)


def test_shapes_suit_adam_and_lookups_and_donated_arrays_survive():
    adam, table = optax.adam(1e-2), jnp.ones((16, 8))

    def step(table, moments, tokens, key):
        grads = jax.grad(lambda table: jnp.sin(jnp.take(table, tokens, 0) * jax.random.normal(key, (8,))).sum())(table)
        updates, moments = adam.update(grads, moments)
        return table + updates, moments

    def build(mesh):
        shapes = jax.eval_shape(adam.init, table), shaped(mesh, (12, 4), "x", dtype="int32")
        return jax.jit(step, donate_argnums=(0, 1)), table, *shapes, jax.eval_shape(jax.random.key, 0)

    found = wb.verify(build, ["x=4", "x=6"])
    assert found == [] and not found.unchecked and table.sum() == 128


def test_explicit_axes_and_a_module_that_changes_in_place():
    def build(mesh):
        def step(model, x, rate):
            model.kernel[...] += rate * jnp.matmul(x.T, model(x), out_sharding=P()) * mesh.size

        return step, nnx.Linear(4, 2, rngs=nnx.Rngs(0)), shaped(mesh, (8, 4), "x"), 0.5

    (finding,) = wb.verify(build, [wb.make_mesh("x=2")])
    assert finding.results == ("model.kernel.value",) and "2 times too large" in finding.message


def test_a_plan_gives_one_devices_numbers():
    def step(w, x):
        return jax.tree.map(jnp.subtract, w, jax.grad(lambda w: jnp.square(jnp.tanh(x @ w[0]) @ w[1]).mean())(w))

    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((256, 512), (512, 256), (8, 256))]

    def build(mesh):
        return wb.autoshard(step, shapes[:2], shapes[2], mesh=mesh).step, shapes[:2], shapes[2]

    assert wb.verify(build, ["a=2,b=4"]) == []


@pytest.mark.parametrize(
    "build, meshes, message",
    [
        (lambda mesh: (jnp.sin, np.ones(mesh.size)), ["x=2"], r"is \(2,\) on x=2, and \(1,\) on one device"),
        (lambda mesh: jnp.sin, ["x=2"], "must return a function and its arguments"),
        (lambda mesh: (jnp.sin, 1.0), None, "no mesh"),
        ("llama-8b", None, "too large to verify.*model.layers=32"),
    ],
)
def test_what_cannot_be_compared_is_refused(build, meshes, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.verify(build, meshes)


MIXING = """
from flax import nnx

class Model(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(256, 16, rngs=rngs)

    def __call__(self, tokens):
        h = self.embed(tokens)
        return self.embed.attend(h - h.mean(0))

def build(config, rngs):
    return Model(rngs)
"""


@pytest.mark.thorough
def test_the_command_fails_for_a_model_that_mixes_the_rows_of_a_batch(tmp_path):
    (tmp_path / "mixing.py").write_text(MIXING)
    done = CliRunner().invoke(
        app, ["verify", "tiny", f"model.factory={tmp_path}/mixing.py:build", "optimizer.name=adamw"]
    )
    assert done.exit_code == 1 and "mixing.py:10" in done.output and "pads the batch" in " ".join(done.output.split())


OPTIMIZERS = ("soap", "shampoo", "normuon", "cautious_decay", "muon_h")
EXAMPLES = [
    *(("tiny", {"optimizer.factory": f"{name}.py:build"}) for name in OPTIMIZERS),
    *(("tiny", {"model.factory": name}) for name in ("small_gpt.py:GPT", "mixture_of_experts.py:build")),
    ("tiny", {"train.task": "spirals.py:build"}),
    ("tiny", {"train.metrics": "layer_metrics.py:spectra"}),
]


@pytest.mark.parametrize(
    "name, files",
    [
        pytest.param("tiny", {}, marks=pytest.mark.thorough),
        *(
            pytest.param(*each, marks=pytest.mark.soak)
            for each in [*EXAMPLES, ("small", {}), ("shakespeare", {}), ("speedrun", {})]
        ),
    ],
    ids=str,
)
def test_the_bundled_configs_and_the_examples_are_sound(name, files):
    found = wb.verify(wb.load_config(name, {key: f"{ROOT}/notebooks/{file}" for key, file in files.items()}))
    assert found == [] and "metrics/loss" not in repr(found), found
