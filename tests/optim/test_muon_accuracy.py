import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import workbench as wb
from workbench.optim.muon.coefficients import STANDARD, coefficients

N = 128
SPECTRA = {
    "steep": np.logspace(0, -6, N),
    "power law": 1.0 / np.arange(1, N + 1) ** 2,
    "rank one": np.eye(N)[0],
    "rank eight": np.arange(N) < 8,
    "tiny": 1e-20 * np.logspace(0, -2, N),
    "huge": 1e25 * np.logspace(0, -2, N),
}


def with_spectra(columns):
    rng = np.random.default_rng(0)
    u, v = (np.linalg.qr(rng.normal(size=(size, N)))[0] for size in (N, columns))
    return np.stack([u * values @ v.T for values in SPECTRA.values()]).astype("float32")


def plain_iteration(x, quintics, dtype, fused=False):
    """Rounds to `dtype` as JAX does, or if `fused`, no coefficient and no term of a sum, as the best kernels do.

    Each rounding is written out, since releases of ml_dtypes differ in how they promote bfloat16.
    """

    def stored(value):
        return np.asarray(value).astype(dtype).astype("float64")

    def term(coefficient, matrix):
        return coefficient * matrix if fused else stored(stored(coefficient) * matrix)

    x = x.astype("float64")
    x = stored(x / (np.linalg.norm(x) + 1e-8))
    for a, b, c in quintics:
        gram = stored(x @ x.T)
        polynomial = stored(term(b, gram) + term(c, stored(gram @ gram)))
        x = stored(term(a, x) + stored(polynomial @ x))
    return x


def update(gradient, spec=P(None, "x"), dims=wb.MatrixAxes(-2, -1), **options):  # noqa: B008
    """The orthogonalised gradient itself, on four devices."""
    x = jax.device_put(gradient, NamedSharding(wb.make_mesh("x=4"), spec))
    tx = wb.sharded_muon(-1.0, nesterov=False, muon_weight_dimension_numbers=dims, **options)
    return np.asarray(jax.jit(tx.update)(x, tx.init(x), x)[0], "float64")


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("columns", [N, 4 * N])
@pytest.mark.parametrize("preset", ["standard", "polar_express"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_hard_spectra_against_float64(columns, preset, dtype):
    matrices, quintics = with_spectra(columns), coefficients(preset, 5)
    updates = update(matrices, ns_coeffs=preset, ns_dtype=dtype) / np.sqrt(columns / N)
    for name, matrix, actual in zip(SPECTRA, matrices, updates):
        exact = plain_iteration(matrix, quintics, "float64")
        plain = error(plain_iteration(matrix, quintics, jnp.bfloat16), exact)
        assert error(actual, exact) < {"float32": 1e-3, "float16": plain / 2, "bfloat16": 2 * plain}[dtype], name


@pytest.mark.parametrize("preconditioning", ["frobenius", "spectral", "aol", "schatten"])
def test_float16_neither_overflows_nor_loses_small_gradients(preconditioning):
    noise = np.random.default_rng(0).normal(size=(N, 4 * N))
    sizes = [1e-20, 1e-12, 1e-9, 1e-6, 1, 1e6, 1e30]
    spike = np.eye(N, 4 * N) * np.logspace(0, -3, N)[:, None]  # the largest entries that an iterate can have
    matrices = np.float32([*(size * noise for size in sizes), spike])
    options = {"preconditioning": preconditioning, "ns_coeffs": "polar_express"}
    for actual, expected in zip(update(matrices, ns_dtype="float16", **options), update(matrices, **options)):
        assert error(actual, expected) < 0.03


def test_polar_express_converges_where_the_standard_quintic_does_not():
    matrix = np.diag(np.logspace(0, -2, 16)).astype("float32")[None]
    singular = {name: np.diag(update(matrix, ns_coeffs=name, ns_steps=9)[0]) for name in ("polar_express", "standard")}
    assert np.abs(singular["polar_express"] - 1).max() < 1e-3 and np.abs(singular["standard"] - 1).max() > 0.1
    assert coefficients("standard", 5) == (STANDARD,) * 5


def test_half_precision_halves_the_bytes_on_the_wire():
    x = jnp.zeros((8, 32, 64), device=NamedSharding(wb.make_mesh("x=4"), P(None, "x")))
    received = {}
    for dtype in ("float32", "bfloat16", "float16"):
        tx = wb.sharded_muon(1.0, muon_weight_dimension_numbers=wb.MatrixAxes(1, 2), ns_dtype=dtype)
        received[dtype] = wb.audit(tx.update, x, tx.init(x), x).bytes
        assert received[dtype] == tx.plan(x).bytes
    scales = 2 * 8 * 4  # one float32 for each shard, each way
    assert received == {"float32": 2 * 16384 * 3 / 4, "bfloat16": 16384 * 3 / 4, "float16": (16384 + scales) * 3 / 4}


@pytest.mark.parametrize("options", [{}, {"adaptive": True, "consistent_rms": 0.2}])
@pytest.mark.parametrize("spec", [P("x"), P(None, "x")])
def test_a_fused_leaf_gets_the_updates_of_its_separate_matrices(spec, options):
    fused = np.random.default_rng(0).normal(size=(16, 48)).astype("float32")
    parts, peer = np.split(fused, [32, 40], axis=1), optax.contrib.muon(-1.0, nesterov=False, **options)
    expected = np.concatenate(peer.update(parts, peer.init(parts), parts)[0], axis=1)
    assert error(update(fused, spec, wb.MatrixAxes(0, 1, (32, 8, 8)), **options), expected) < 1e-4


def test_the_users_orthogonaliser_gets_whole_matrices():
    def polar(matrix):
        u, _, vt = jnp.linalg.svd(matrix, full_matrices=False)
        return u @ vt

    stack = np.random.default_rng(0).normal(size=(5, 24, 8)).astype("float32")
    u, _, vt = np.linalg.svd(stack.astype("float64"), full_matrices=False)
    assert error(update(stack, orthogonalize=polar), u @ vt) < 1e-4


def abstract_tree(layers, width=256, mesh="x=8"):
    shapes = {"query": (width, width), "key": (width, width // 4), "up": (width, 4 * width), "down": (4 * width, width)}
    sharding = NamedSharding(wb.make_mesh(mesh), P(None, "x"))
    return {
        name: jax.ShapeDtypeStruct((layers, *shape), "float32", sharding=sharding) for name, shape in shapes.items()
    }


@pytest.mark.parametrize("layers, mesh", [(8, "x=8"), (12, "x=8"), (6, "x=8"), (7, "y=3,x=2"), (37, "y=2,x=4")])
def test_work_is_even(layers, mesh):
    flops = (
        wb.sharded_muon(1.0, muon_weight_dimension_numbers=wb.MatrixAxes(1, 2))
        .plan(abstract_tree(layers, mesh=mesh))
        .flops
    )
    assert flops.max() <= 1.15 * flops.mean()


@pytest.mark.thorough
def test_temporary_memory_does_not_grow_with_the_model():
    tx, temporary = wb.sharded_muon(1.0, muon_weight_dimension_numbers=wb.MatrixAxes(1, 2), bucket_bytes=1 << 20), []
    for layers in (32, 320):
        tree = abstract_tree(layers)
        temporary.append(wb.audit(tx.update, tree, jax.eval_shape(tx.init, tree), tree).temporary_bytes)
    assert max(temporary) < 8 << 20, "eight buckets, where the larger model has 100 MiB on each device"
