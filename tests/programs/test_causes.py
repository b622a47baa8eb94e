"""Programs of the kinds that other people write: each fault is named for its cause, and the advice holds."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import random_programs
from helpers import needs_gpu_compiler
from jax import lax
from jax.sharding import PartitionSpec as P
from planted import BF16, lines, shaped

import workbench as wb

pytestmark = needs_gpu_compiler
MIB = 2**20
pin = lax.with_sharding_constraint


def h100s(sizes="fsdp=8", explicit=False):
    return wb.make_mesh(sizes, hardware="h100", explicit=explicit)


def sgd(loss):
    return jax.jit(lambda w, x: jax.tree.map(jnp.subtract, w, jax.grad(loss)(w, x)), donate_argnums=0)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(4, 16))]
)
def test_a_random_program_is_read_and_its_advice_saves_what_it_claims(seed, tmp_path):
    random_programs.check(seed, tmp_path)


def test_a_fusion_that_returns_a_nested_tuple():
    report = wb.audit(lambda x: (x.argmax(-1), x.sum(-1)), shaped(h100s(), (1024, 17504), "fsdp"))
    assert report.bytes == 0 and report.memory().iloc[0].spec == "P('fsdp', None)"


def test_a_function_is_traced_again_after_its_helper_has_changed():
    specs = [P()]

    def layer(x, _):
        return pin(jnp.sin(x), specs[-1]), None

    def forward(x):
        return lax.scan(layer, x, length=2)[0]

    x = shaped(h100s(), (1024, 1024), "fsdp")
    assert wb.audit(forward, x).bytes > 0
    specs.append(P("fsdp"))
    assert wb.audit(forward, x).bytes == 0


def test_a_shard_map_beside_the_mistake_hides_nothing_and_is_said_to_be_unchecked():
    def forward(w, x):
        total = jax.shard_map(lambda x: lax.psum(x.sum(), "fsdp"), in_specs=P("fsdp"), out_specs=P())(x)
        return total + jax.nn.gelu(pin(x @ w, P(None, None))).sum()

    found = wb.diagnose(forward, shaped(h100s(), (256, 1024)), shaped(h100s(), (8192, 256), "fsdp"))
    assert [each.fix for each in found] == ["Use P('fsdp', None) here."] and "shard_map" in found.unchecked[0]


@pytest.mark.thorough
def test_a_step_with_no_constraints_gets_one_finding_whose_specs_can_be_written():
    mesh = h100s("fsdp=32")

    def model(wrap):
        def loss(w, x):
            def layer(h, w):
                return h + wrap(jnp.tanh(wrap(h @ w[0])) @ w[1]), None  # products

            return jnp.square(lax.scan(layer, wrap(w["in"][x]), w["layers"])[0]).mean()  # products

        return sgd(loss)

    layers = [shaped(mesh, (4, 1024, 4096), None, None, "fsdp"), shaped(mesh, (4, 4096, 1024), None, "fsdp")]
    arguments = (
        {"in": shaped(mesh, (16, 1024), None, "fsdp"), "layers": layers},
        shaped(mesh, (256, 1024), "fsdp", dtype="i4"),
    )
    (finding,) = wb.diagnose(model(lambda x: x), *arguments)
    assert any(line in finding.where for line in lines(model, "products")) and "P('fsdp', None, None)" in finding.fix
    saved = (
        wb.audit(model(lambda x: x), *arguments).bytes - wb.audit(model(lambda x: pin(x, P("fsdp"))), *arguments).bytes
    )
    assert finding.traffic_saved == pytest.approx(saved, rel=0.05)


def test_scanned_layers_are_not_split_along_the_scan():
    def loss(w, x):
        return lax.scan(lambda h, w: (pin(jnp.tanh(h @ w.astype(BF16)), P("fsdp")), None), x, w)[0].astype("f4").sum()

    mesh = h100s("fsdp=32")
    (finding,) = wb.diagnose(sgd(loss), shaped(mesh, (32, 4096, 4096)), shaped(mesh, (65536, 4096), "fsdp", dtype=BF16))
    assert finding.fix == "Give w the spec P(None, 'fsdp', None)."


def test_microbatches_of_images_are_blamed_on_the_reshape():
    def total(w, images, is_sound=False):
        parts = images.reshape(4, 64, 64, 64, 64)  # reshape
        parts = images.reshape(64, 4, 64, 64, 64).swapaxes(0, 1) if is_sound else parts
        return lax.map(lambda part: jnp.tanh(part @ w).sum(), parts).sum()

    arguments = shaped(h100s(), (64, 64)), shaped(h100s(), (256, 64, 64, 64), "fsdp")
    (finding,) = wb.diagnose(total, *arguments)
    assert finding.where.endswith(*lines(total, "reshape")) and "swap" in finding.fix
    assert (
        finding.traffic_saved
        == wb.audit(total, *arguments).bytes - wb.audit(lambda *a: total(*a, True), *arguments).bytes
    )


def grouped(x):
    kernel = jnp.ones((3, 3, 8, 32))
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 4)


def foreign(x):
    return jax.ffi.ffi_call("lapack_spotrf_ffi", (x, jax.ShapeDtypeStruct(x.shape[:2], "i4")))(x, uplo=np.uint8(76))[0]


@pytest.mark.parametrize("operation", [grouped, foreign])
def test_an_operation_that_xla_cannot_partition_gets_a_shard_map(operation):
    x = shaped(wb.make_mesh("x=8", explicit=False), (64, 32, 32, 32), "x")
    received = wb.audit(operation, x).bytes
    (finding,) = wb.diagnose(operation, x)
    assert "cannot partition" in finding.message and "shard_map" in finding.fix and finding.traffic_saved == received
    assert wb.audit(jax.shard_map(operation, in_specs=P("x"), out_specs=P("x"), check_vma=False), x).bytes == 0


@pytest.mark.parametrize("returns_weights", [False, True])
def test_new_moments_get_their_weights_specs(returns_weights):
    weights = {"up": shaped(h100s(), (1024, 1024), None, "fsdp"), "down": shaped(h100s(), (1024, 1024), "fsdp")}
    (finding,) = wb.diagnose(lambda w: (optax.adam(1).init(w), w if returns_weights else None), weights)
    assert "nu['down'] the spec P('fsdp', None)" in finding.fix and "nu['up'] the spec P(None, 'fsdp')" in finding.fix
    assert finding.memory_saved == pytest.approx(4 * 4 * MIB * 7 / 8, rel=0.01)


def test_dropout_with_the_old_random_numbers_is_blamed_on_the_flag():
    def dropout(key, x):
        return x * jax.random.bernoulli(key, 0.9, x.shape)

    arguments = shaped(h100s(), (2,), dtype="uint32"), shaped(h100s(), (4096, 4096), "fsdp")
    with jax.threefry_partitionable(False):
        (finding,) = wb.diagnose(dropout, *arguments)
        assert (
            "jax_threefry_partitionable" in finding.message
            and finding.traffic_saved == wb.audit(dropout, *arguments).bytes
        )


@pytest.mark.thorough
def test_a_captured_constant_is_named_and_leaves_the_other_specs_known():
    table = np.random.default_rng(0).random((4096, 4096), np.float32)
    x = shaped(wb.make_mesh("x=8", explicit=False), (4096, 4096), "x")
    (finding,) = wb.diagnose(lambda x: x @ table, x)
    assert "captures 1 constant of 64.0 MiB" in finding.message and finding.where.startswith("test_causes.py:")
    assert wb.audit(lambda x: x @ table, x).memory().set_index("name").spec["x"] == "P('x', None)"


def test_a_spec_in_the_table_of_memory_is_true_or_unknown():
    mesh = h100s("replica=2,fsdp=2,other=2")

    def step(w, momentum, x):
        momentum += jax.grad(lambda w: jnp.square(jnp.tanh(x @ w) @ w.T).mean())(w)
        return w - momentum, momentum

    w, momentum = shaped(mesh, (1024, 512), "fsdp"), shaped(mesh, (1024, 512), ("fsdp", "replica"))
    report = wb.audit(step, w, momentum, shaped(mesh, (65536, 1024), ("replica", "fsdp", "other")))
    known = [array for array in report.memory_use.at_peak if array.spec and len(array.shape) == 2]
    wholes = {frozenset(size * 2 ** len(axes) for size, axes in zip(each.shape, each.spec)) for each in known}
    assert len(known) > 3 and wholes <= set(map(frozenset, [(1024, 512), (65536, 1024), (65536, 512)]))


def test_a_helpers_collectives_are_put_down_to_its_callers():
    def gather(w):
        return lax.all_gather(w, "fsdp", tiled=True)

    def forward(first, second):
        first = gather(first)  # caller
        return first.sum() * gather(second * first.max())  # caller

    weight = shaped(h100s(), (1024, 1024), "fsdp")
    report = wb.audit(jax.shard_map(forward, in_specs=P("fsdp"), out_specs=P("fsdp")), weight, weight)
    assert [each.source.removeprefix("test_causes") for each in report.collectives] == lines(forward, "caller")


def test_keys_that_are_plain_strings_are_joined_with_dots():
    @dataclasses.dataclass
    class Node:
        children: dict

    jax.tree_util.register_pytree_with_keys(
        Node,
        lambda node: (list(node.children.items()), tuple(node.children)),
        lambda keys, own: Node(dict(zip(keys, own))),
    )
    state = Node({"weights": Node({f"w_{at}": shaped(h100s(), (1024, 1024), "fsdp") for at in range(33)})})

    def step(state):
        return jax.tree.map(lambda w: w.at[:, 0].set(1), state)

    assert "state.weights.w_7" in set(wb.audit(step, state).memory().name)
    assert [(each.where, each.fix[:13]) for each in wb.diagnose(step, state)] == [("state", "Donate state,")]


def test_a_program_that_does_not_fit_says_so_and_names_what_it_saves(capfd):
    def loss(w, x):
        return lax.scan(lambda h, w: (jnp.sin(h @ w), None), x, w)[0].sum()  # saved

    arguments = shaped(h100s(), (64, 256, 256)), shaped(h100s(), (2**23, 256), "fsdp")
    report = wb.audit(sgd(loss), *arguments)
    assert (
        report.fits is False
        and "does not fit" in repr(report)
        and "does not fit" in wb.show(report, "memory").get_suptitle()
    )
    (finding,) = wb.diagnose(sgd(loss), *arguments)
    assert (
        "backward pass" in finding.message and lines(loss, "saved")[0] in finding.where and "checkpoint" in finding.fix
    )
    assert "remat" not in capfd.readouterr().err


def test_under_explicit_axes_the_saving_is_that_of_the_edit():
    mesh = h100s("fsdp=4,tensor=2", explicit=True)

    def model(hidden):
        def loss(w, x):
            h = jnp.matmul(x, w[0], out_sharding=hidden)  # hidden
            return jnp.square(jnp.matmul(jnp.tanh(h), w[1], out_sharding=P("fsdp"))).mean()

        return sgd(loss)

    w = [shaped(mesh, (1024, 4096), "fsdp", "tensor"), shaped(mesh, (4096, 1024), "tensor", "fsdp")]
    arguments = w, shaped(mesh, (65536, 1024), "fsdp")
    (finding,) = wb.diagnose(model(P(None, "tensor")), *arguments)
    assert finding.where.endswith(*lines(model, "hidden")) and finding.fix == "Use P('fsdp', 'tensor') here."
    before, after = (wb.audit(model(P(axis, "tensor")), *arguments) for axis in (None, "fsdp"))
    assert finding.traffic_saved == pytest.approx(before.bytes - after.bytes, rel=0.05)
