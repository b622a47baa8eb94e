"""Programs compiled for GPUs that are not there. Every expected figure is counted by hand."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import needs_gpu_compiler
from hosts import require
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import workbench as wb
from workbench.devices import compile_only

pytestmark = needs_gpu_compiler


def on_gpus(shape, spec, sizes="x=8", dtype="float32", hardware="h100"):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(wb.make_mesh(sizes, hardware=hardware), spec))


def per_device(fn, spec=P(("x", "y"))):  # noqa: B008
    return jax.shard_map(fn, in_specs=spec, out_specs=spec, check_vma=False)


@pytest.mark.parametrize("hardware", ["a100", "H100", "h200", "NVIDIA B200"])
def test_a_column_sum_is_one_all_reduce(hardware):
    report = wb.audit(lambda x: x.sum(0), on_gpus((1024, 4096), P("x"), hardware=hardware))
    assert [(c.kind, c.axes, c.count, c.bytes) for c in report.collectives] == [("all-reduce", ("x",), 1, 28_672)]
    assert (report.platform, report.chip, report.unread) == ("gpu", hardware.upper().split()[-1], ())
    assert report.collectives[0].source.startswith("test_gpu_compiler.py:")


# Each device holds f32[64, 256], or 65,536 bytes. Axis y lies in a node, and axis x crosses between two.
COLLECTIVES = {
    "all-reduce": (lambda b: lax.psum(b, "y"), "y", 114_688),
    "all-gather": (lambda b: jnp.sin(lax.all_gather(b, "x")).sum(0), "x", 65_536),
    "reduce-scatter": (lambda b: jnp.tile(lax.psum_scatter(b, "y", tiled=True), (8, 1)), "y", 57_344),
    "all-to-all": (lambda b: lax.all_to_all(b, "y", 0, 0, tiled=True), "y", 57_344),
    "collective-permute": (lambda b: lax.ppermute(b, "x", [(0, 1), (1, 0)]), "x", 65_536),
}


@pytest.mark.parametrize("kind", COLLECTIVES)
def test_each_collective_outside_and_inside_nested_loops(kind):
    fn, axis, received = COLLECTIVES[kind]

    def once_and_fifteen_times(block):
        def inner(block):
            return lax.fori_loop(0, 5, lambda _, b: fn(jnp.sin(b)), block)

        return lax.fori_loop(0, 3, lambda _, b: inner(b), fn(block))

    report = wb.audit(per_device(once_and_fifteen_times), on_gpus((1024, 256), P(("x", "y")), "x=2,y=8"))
    assert {(c.kind, c.axes, c.bytes) for c in report.collectives} == {(kind, (axis,), received)}
    assert report.bytes == 16 * received and not report.unread


@pytest.mark.parametrize("library", [False, True])
@pytest.mark.parametrize("dtype, rate", [("bfloat16", 9.9e14), ("float32", 4.95e14)])
def test_a_large_product_takes_its_flops_over_the_peak(dtype, rate, library):
    x = on_gpus((3, 8192, 4096), P(), "x=1", dtype)
    product = jax.jit(lambda x: x @ x.mT, compiler_options={"xla_gpu_enable_triton_gemm": not library})
    assert not library or "__cublas" in product.lower(x).compile().as_text()
    report, flops = wb.audit(product, x), 2 * 3 * 8192 * 8192 * 4096
    assert (report.flops, report.products, report.unread) == (flops, 1, ())
    assert report.seconds == pytest.approx(flops / rate, rel=0.01)


def test_elementwise_work_takes_its_bytes_over_the_bandwidth():
    def change_each_row(x):
        return lax.fori_loop(0, 16, lambda i, x: x.at[i].set(jnp.sin(x[i])), x)

    x = on_gpus((16, 2**24), P(), "x=1")
    once = 2 * 2**30 / 3.35e12
    assert wb.audit(jnp.sin, x).seconds == pytest.approx(once)
    in_place = wb.audit(jax.jit(change_each_row, donate_argnums=0), x)
    assert 0.99 * once < in_place.seconds < 3.01 * once, "a row at a time, and not the whole array 16 times"


@pytest.mark.parametrize(
    "fn, seconds",
    [
        (lambda b: lax.psum(b, "y"), 2 * 7 / 8 * 2**30 / 4.5e11 + 14 * 2e-6),
        (lambda b: lax.psum(b, "x"), 8 * 2**30 / 4e11 + 2 * 2e-6),  # eight pairs share the nodes' network
        (lambda b: lax.all_to_all(b, ("x", "y"), 0, 0, tiled=True), 8 * 2**29 / 4e11 + 2e-6),
    ],
)
def test_a_collective_takes_its_bytes_over_the_slowest_link(fn, seconds):
    report = wb.audit(per_device(fn), on_gpus((256, 2**24), P(("x", "y")), "x=2,y=8"))
    assert report.waiting_seconds == pytest.approx(seconds)


def test_a_collective_in_the_branch_with_less_arithmetic_still_takes_its_time():
    def sometimes(block):
        return lax.cond(block[0, 0] > 0, lambda: lax.psum(block, "y"), lambda: block + 1)

    report = wb.audit(per_device(sometimes), on_gpus((256, 2**24), P(("x", "y")), "x=2,y=8"))
    assert report.seconds > report.bytes / 4.5e11 > 0 and "which branch" in report.unread[0]


@pytest.mark.parametrize(
    "precision, passes", [("highest", 12), ("F32_F32_F32", 12), ("TF32_TF32_F32_X3", 6), ("BF16_BF16_F32_X6", 6)]
)
def test_more_exact_products_take_more_bfloat16_passes(precision, passes):
    report = wb.audit(lambda x: jnp.dot(x, x, precision=precision), on_gpus((8192, 8192), P(), "x=1"))
    assert report.seconds == pytest.approx(passes * 2 * 8192**3 / 9.9e14, rel=0.1)


def test_everyday_operations_are_read():
    def everyday(x):
        noise = jax.random.normal(jax.random.key(0), x.shape)
        return jax.nn.gelu(x, approximate=False) + noise, jnp.exp2(jnp.log2(x)), x.cumsum(1), lax.top_k(x, 4)

    assert wb.audit(everyday, on_gpus((64, 4096), P())).unread == ()


@pytest.mark.parametrize(
    "fn, note",
    [(lambda x: jnp.fft.fft(x).real, "fft"), (lambda x: jax.device_put(2 * x, jax.memory.Space.Host), "host")],
)
def test_what_cannot_be_read_or_timed_is_named(fn, note):
    assert note in wb.audit(fn, on_gpus((64, 64), P())).unread[0]


def test_a_callback_needs_a_real_gpu():
    with pytest.raises(wb.WorkbenchError, match="Callbacks such as"):
        wb.audit(lambda x: (jax.debug.print("{}", x[0]), 2 * x)[1], on_gpus((64,), P()))


@pytest.mark.parametrize("count", [1, 3, 12, 1024])
def test_any_count_fills_one_node_at_a_time(count):
    mesh = wb.make_mesh("x=-1", count, hardware="h100")
    assert [device.process_index for device in mesh.devices] == [position // 8 for position in range(count)]
    assert mesh == wb.make_mesh({"x": count}, hardware="h100") != wb.make_mesh({"x": count}, hardware="h200")


def test_plans_layouts_and_pictures_take_such_a_mesh():
    mesh = wb.make_mesh("x=4,y=4", hardware="h100")
    x = jax.ShapeDtypeStruct((16, 1024, 1024), "float32", sharding=NamedSharding(mesh, P(None, ("x", "y"))))
    reshard = wb.plan_reshard(x.shape, x.sharding.spec, P(("x", "y")), mesh)
    assert (reshard.xla().target, reshard.xla().collectives) == ("H100", ("all-to-all",))
    assert reshard.xla().bytes == wb.audit(reshard.apply, x).bytes == 2**22 * 15 / 16
    tx = wb.sharded_muon(1.0, muon_weight_dimension_numbers=wb.MatrixAxes(1, 2))
    plan, report = tx.plan(x), wb.audit(tx.update, x, jax.eval_shape(tx.init, x), x)
    assert plan.method.platform == "gpu" and plan.bytes == report.bytes
    assert plan.flops.max() <= report.flops < 1.02 * plan.flops.max()
    assert wb.layout(x).bytes_per_device == wb.layout(x, mesh).bytes_per_device == 2**22
    assert all(wb.show(thing).axes for thing in (mesh, x, reshard, plan, report))


def test_nothing_runs_on_it(tmp_path):
    mesh, run = wb.make_mesh("fsdp=2", hardware="h100"), wb.Run.create(tmp_path / "run", "tiny")
    step, state, batch = wb.train_step("tiny", mesh)
    attempts = [
        lambda: run.train(mesh=mesh),
        lambda: run.start(mesh=mesh),
        lambda: run.restore(0, mesh=mesh),
        lambda: run.train(devices=list(mesh.devices.flat)),
        lambda: step(state, batch),
        lambda: wb.restore_checkpoint(tmp_path, mesh),
        lambda: wb.plan_reshard((4, 4), P("fsdp"), P(), mesh).apply(np.ones((4, 4), "float32")),
    ]
    for attempt in attempts:
        with pytest.raises(wb.WorkbenchError, match="only to compile for"):
            attempt()
    assert run.status.state == "created"


@pytest.mark.parametrize(
    "sizes, hardware, message",
    [
        ("x=8", "v5e", "Only a100, h100, h200, b200 can be compiled for"),
        ("x=8", "TPU v4", "wb.estimate"),
        ("x=8", "h10", "Did you mean 'h100'"),
        ("x=-1", "h100", "no device count"),
        ("x=100000", "h100", "16,384 devices"),
    ],
)
def test_bad_hardware(sizes, hardware, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.make_mesh(sizes, hardware=hardware)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(compile_only, "has_compiler", lambda: False)
    with pytest.raises(wb.WorkbenchError, match=r"pip install '\.\[gpu-compiler\]'"):
        wb.make_mesh("x=8", hardware="h100")


def test_with_the_extra_and_no_gpu_jax_starts_quietly():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    program = "import jax, workbench as wb; wb.setup(2); print(wb.make_mesh('x=9', hardware='h100').size)"
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("9\n", "")


@pytest.mark.parametrize(
    "name, sizes",
    [
        pytest.param("llama-8b", "fsdp=64", marks=pytest.mark.thorough),
        pytest.param("llama-8b", "fsdp=256", marks=pytest.mark.soak),
        pytest.param("llama-70b", "data=2,fsdp=32,tensor=4", marks=pytest.mark.soak),
    ],
)
def test_llama_steps_match_their_estimates_and_send_no_weight_in_float32(name, sizes):
    report = wb.audit(*wb.train_step(name, wb.make_mesh(sizes, hardware="h100")))
    predicted, config = wb.estimate(name, sizes, "h100"), wb.load_config(name)
    assert sum(predicted.traffic.values()) == pytest.approx(report.bytes, rel=0.1) and not report.unread
    assert predicted.peak_bytes == pytest.approx(report.peak_bytes, rel=0.1)
    assert sum(c.total_bytes for c in report.collectives if "f32" in c.dtype) < 0.001 * report.bytes
    parameters = wb.estimate(name, "data=1").memory["parameters"] / 4
    useful = 6 * parameters * config.train.batch_size * config.model.context / report.devices
    assert useful < report.flops < 1.6 * useful, "remat and attention, but no microbatch of padding"


@pytest.mark.system
def test_a_machine_with_a_gpu_and_no_cuda_libraries_compiles(tmp_path):
    """WSL2's device file stands in for the GPU, in a /dev that only this process sees."""
    require()
    dev = f"mount -t tmpfs none {tmp_path} && cp -a /dev/null /dev/urandom {tmp_path} && mkdir {tmp_path}/shm"
    dev += f" && touch {tmp_path}/dxg && mount --bind {tmp_path} /dev"
    code = "import workbench as wb; print(wb.audit(*wb.train_step('tiny', wb.make_mesh('fsdp=8', hardware='h100'))))"
    environment = {name: value for name, value in os.environ.items() if name != "JAX_SKIP_CUDA_CONSTRAINTS_CHECK"}
    command = ["unshare", "--mount", "sh", "-c", f'{dev} && exec "$@"', "sh", sys.executable, "-c", code]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert "8 × H100" in result.stdout and "Traceback" not in result.stderr
