"""A report's names, specs, loops, memory and schedule, against counts by hand and XLA's own account."""

import functools
import re

import jax
import jax.numpy as jnp
import planted
import pytest
from helpers import needs_gpu_compiler
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from planted import BF16, shaped

import workbench as wb
from workbench.programs.reading.program_text import read_program
from workbench.programs.records import UNUSED
from workbench.programs.source_lines import Blame, Frame

pytestmark = needs_gpu_compiler
MIB = 2**20


def h100s(sizes="x=8", explicit=False):
    return wb.make_mesh(sizes, hardware="h100", explicit=explicit)


@functools.cache
def lowered_scan():
    step, arguments, _ = planted.scanned(None)
    with jax.set_mesh(arguments[-1].sharding.mesh):
        return step.lower(*arguments)


@functools.cache
def scan_report():
    return wb.audit(lowered_scan())


def test_rows_have_the_name_shape_specs_and_pass():
    table = scan_report().table(grouped=True)
    up = table[table.name == "params['up']"]
    assert sorted(up.phase) == ["backward", "forward"] and set(up["count"]) == {8}
    assert set(zip(up["shape"], up.before, up.after)) == {((1024, 4096), "P('fsdp', 'tensor')", "P(None, 'tensor')")}
    assert set(table[table.kind == "reduce-scatter"].name) == {f"gradient for params['{w}']" for w in ("up", "down")}
    activations = table[table.kind == "all-reduce"]
    assert set(zip(activations["shape"], activations.before)) == {((64, 1024, 1024), "P('fsdp', None, None)")}
    assert list(table.total_bytes) == sorted(table.total_bytes, reverse=True)
    assert (
        table.total_bytes.sum() == pytest.approx(scan_report().bytes) and table.source.str.contains("planted.py").all()
    )


def test_a_gradient_is_named_for_its_weight_where_products_stand_between_them():
    def step(momentum, params, x):
        gradients = jax.grad(lambda params: jnp.tanh(jnp.tanh(x @ params["up"]) @ params["down"]).sum())(params)
        momentum = jax.tree.map(lambda old, new: 0.9 * old + new, momentum, gradients)
        return momentum, jax.tree.map(lambda weight, update: weight - update @ update, params, momentum)

    mesh = h100s()
    params = dict.fromkeys(["up", "down"], shaped(mesh, (512, 512), "x"))
    table = wb.audit(step, params, params, shaped(mesh, (65536, 512), "x")).table(grouped=True)
    assert set(table[table.kind == "reduce-scatter"].name) == {
        "gradient for params['up']",
        "gradient for params['down']",
    }


@pytest.mark.parametrize("hardware", [None, "h100"])
def test_an_all_to_all_is_the_reshard_that_was_asked_for(hardware):
    x = shaped(wb.make_mesh("x=2,y=4", hardware=hardware), (16, 32, 64), "y", None, "x")
    (collective,) = wb.audit(lambda x: jax.reshard(x, P(None, "y", "x")), x).collectives
    (moved,) = collective.arrays
    assert moved.name == "x" and (moved.before[0], moved.after[0]) == (("y",), ()) and moved.after[-1] == ("x",)
    assert jnp.prod(jnp.array(moved.shape)) == 16 * 32 * 64


@pytest.mark.parametrize(
    "build, name", [(planted.nnx_model, "model.layers[1].down.kernel"), (planted.equinox_model, "model.down")]
)
def test_flax_and_equinox_keep_their_paths_and_their_donations(build, name):
    step, arguments, _ = build(None, rows=8, length=256)
    report = wb.audit(step, *arguments)
    gathers = report.table().query("kind == 'all-gather'")
    assert any(name in names for names in gathers.name) and gathers.source.str.contains("planted.py").all()
    undonated, arguments, _ = build("not donated", rows=8, length=256)
    assert wb.audit(undonated, *arguments).peak_bytes > report.peak_bytes


@pytest.mark.parametrize(
    "options",
    [
        {"optimization_level": 19},  # jax.CompilerEffortLevel.O1, which jax 0.10 does not export
        {"xla_gpu_enable_while_loop_double_buffering": True},
        {"xla_gpu_enable_while_loop_unrolling": "WHILE_LOOP_UNROLLING_FULL_UNROLL"},
    ],
    ids=["O1", "peeled", "unrolled"],
)
def test_loops_that_the_compiler_rewrites_count_as_before(options):
    def nested(w, x):
        def microbatch(x, _):
            return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0], None

        return lax.scan(microbatch, x, length=4)[0]

    mesh = h100s()
    arguments = shaped(mesh, (5, 1024, 1024), None, "x", dtype=BF16), shaped(mesh, (65536, 1024), "x", dtype=BF16)
    report = wb.audit(jax.jit(nested).lower(*arguments).compile(compiler_options=options))
    assert report.bytes == pytest.approx(4 * 5 * 2 * MIB * 7 / 8, rel=0.21) and not report.unread
    assert report.flops == pytest.approx(4 * 5 * 2 * 8192 * 1024**2, rel=0.01)


@pytest.mark.parametrize(
    "start, test, step, trips",
    [
        (1, lambda i: i < 8, 2, 4),
        (0, lambda i: i <= 8, 2, 5),
        (9, lambda i: i > 0, -4, 3),
        (1, lambda i: i * i < 50, 1, None),
    ],
)
def test_a_loop_without_a_stated_length_is_counted_from_its_counter(start, test, step, trips):
    def loop(x):
        return lax.while_loop(
            lambda state: test(state[0]), lambda state: (state[0] + step, state[1] @ state[1]), (start, x)
        )[1]

    text = jax.jit(loop).lower(jnp.ones((8, 8))).compile().as_text()
    report = read_program(text.replace("known_trip_count", "hidden"), {}, "cpu")
    assert (report.products, report.is_lower_bound) == (trips or 1, trips is None)


def test_a_conditional_counts_one_branch():
    def either(block):
        gathered = functools.partial(lax.all_gather, axis_name="x")
        return lax.cond(
            block[0, 0] > 0, lambda: jnp.sin(gathered(block)).sum(0), lambda: jnp.cos(gathered(block)).max(0)
        )

    fn = jax.shard_map(either, in_specs=P("x"), out_specs=P("x"), check_vma=False)
    report = wb.audit(fn, shaped(h100s(), (8 * 1024, 256), "x"))
    assert (report.bytes, report.unread) == (7 * MIB, ())


def test_a_ragged_all_to_all_has_its_axis_its_line_and_a_bound():
    def exchange(tokens, offsets):
        return lax.ragged_all_to_all(
            tokens, jnp.zeros((2048, 256)), offsets, offsets, offsets, offsets, axis_name="expert"
        )

    mesh = h100s("data=2,expert=4")
    fn = jax.shard_map(exchange, in_specs=P("expert"), out_specs=P("expert"), check_vma=False)
    report = wb.audit(fn, shaped(mesh, (4096, 256), "expert"), shaped(mesh, (16,), "expert", dtype="int32"))
    (ragged,) = (c for c in report.collectives if c.kind == "ragged-all-to-all")
    assert (ragged.axes, ragged.bytes) == (("expert",), 2 * MIB) and "bound" in ragged.warning
    assert "test_explanations.py:" in ragged.source and report.seconds > 0


def test_float8_takes_half_of_bfloat16s_time():
    def product(x):
        return lax.dot_general(x, x, (((1,), (1,)), ((), ())), preferred_element_type=BF16)

    narrow, wide = (wb.audit(product, shaped(h100s("x=1"), (8192, 8192), dtype=d)) for d in (jnp.float8_e4m3fn, BF16))
    assert narrow.seconds == pytest.approx(wide.seconds / 2, rel=0.02)


def test_what_is_unread_makes_a_lower_bound_and_host_memory_a_note():
    report = wb.audit(lambda x: jnp.fft.fft(x).real, shaped(h100s(), (64, 64)))
    assert report.is_lower_bound and repr(report).count("at least") == 3 and "at least" not in repr(scan_report())
    on_host = jax.ShapeDtypeStruct((4, 64), "float32", sharding=NamedSharding(h100s(), P(), memory_kind="pinned_host"))
    assert "pinned_host" in repr(wb.audit(lambda w: jax.device_put(w[0], jax.memory.Space.Device), on_host))


@pytest.mark.parametrize("hardware", [None, "h100"])
@pytest.mark.parametrize("build", [planted.scanned, planted.mlp])
def test_the_arrays_at_the_peak_add_up_to_the_compilers_plan(build, hardware):
    step, arguments, _ = build(None, width=512, rows=64, length=512, sizes="fsdp=4,tensor=2", hardware=hardware)
    report = wb.audit(step, *arguments)
    table = report.memory()
    arrays = table[table.name != UNUSED]
    assert table.bytes.sum() == pytest.approx(report.peak_bytes, rel=0.1) and table.bytes.is_monotonic_decreasing
    assert arrays.bytes.sum() > (0.9 if hardware else 0.85) * report.peak_bytes, "a CPU's plan has wider gaps"
    assert list(table.columns[:5]) == ["name", "shape", "dtype", "bytes", "source"]
    assert arrays[arrays.name == "x"].iloc[0][["shape", "dtype", "bytes"]].tolist() == [(16, 512, 512), "bf16", 8 * MIB]
    assert max(report.memory_use.curve) == arrays.bytes.sum()


def test_saved_activations_are_named_and_xla_has_them_alive_too(tmp_path):
    compiled = lowered_scan().compile(compiler_options={"xla_dump_to": str(tmp_path), "xla_dump_hlo_as_text": True})
    largest = wb.audit(compiled).memory().iloc[0]
    assert (largest["name"], largest["shape"], largest.phase) == ("stacked by a loop", (8, 16, 1024, 1024), "forward")
    (live_ranges,) = tmp_path.glob("*live-range.txt")
    assert largest.bytes == max(
        map(int, re.findall(r"\}: (\d+) bytes", live_ranges.read_text().partition("(peak)")[2].partition("Stack")[0]))
    )


def test_the_schedule_adds_up_to_the_totals():
    report = scan_report()

    def seconds(spans, lane):
        return sum(span.trips * seconds(span.inside, lane) + span.seconds * (span.lane == lane) for span in spans)

    assert seconds(report.schedule, "waiting") == pytest.approx(report.waiting_seconds) and report.waiting_seconds > 0
    assert seconds(report.schedule, "waiting") + seconds(report.schedule, "compute") == pytest.approx(
        report.seconds, rel=1e-4
    )
    assert report.table().waiting_seconds.sum() == pytest.approx(report.waiting_seconds)


def test_the_printed_report_fits_a_screen():
    def many(xs):
        return [jax.reshard(x, P()) for x in xs]

    mesh = wb.make_mesh("x=8")
    report = wb.audit(many, [shaped(mesh, (8 * (n + 1), 4), "x") for n in range(40)])
    lines = repr(report).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 120 and "xs[39]" in lines[2] and "30 more rows" in lines[-1]


def test_the_users_line_is_blamed_or_else_the_caller_of_a_librarys_helper():
    cast, query, key, layer = (Frame("/env/site-packages/trainer/layers.py", line) for line in (766, 10, 11, 50))
    script, own = Frame("/job/main.py", 3), Frame("/job/model.py", 7)
    tracebacks = [(cast, query, layer, script), (cast, key, layer, script), (cast, own, script)]
    assert list(map(Blame(tracebacks), tracebacks)) == [query, key, own]
