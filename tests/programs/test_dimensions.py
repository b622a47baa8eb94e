"""Which dimensions get one name. The expected names are worked out by hand."""

import jax
import jax.numpy as jnp
import pytest

from workbench.programs.dimensions import name_dimensions


def named(fn, *shapes):
    module = jax.jit(fn, keep_unused=True).lower(*(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes))
    return name_dimensions(module.compiler_ir(), "xyz"[: len(shapes)])


def letters(program):
    """Returns the program as an einsum, with capitals for the names that a loop runs over."""
    known = {None: "1"}

    def letter(name):
        own = known.setdefault(name, "abcdefghij"[len(known) - 1])
        return own.upper() if name and name.is_scanned else own

    return "->".join(
        ",".join("".join(map(letter, x.names)) for x in side) for side in (program.arguments, program.results)
    )


@jax.custom_vjp
def own_product(x, y):
    return x @ y


own_product.defvjp(lambda x, y: (x @ y, (x, y)), lambda saved, g: (g @ saved[1].T, saved[0].T @ g))
MATRICES = (4, 4), (4, 4)
CASES = {
    "product": (jnp.matmul, MATRICES, "ab,bc->ac"),
    "own derivative": (jax.grad(lambda x, y: jax.checkpoint(own_product)(x, y).var(), 1), MATRICES, "ab,bc->bc"),
    "scan": (lambda x, y: jax.lax.scan(lambda h, w: (h * w, h.sum(1)), x, y), [(4, 4), (4, 4, 4)], "ab,Cab->ab,Da"),
    "while": (lambda x, y: jax.lax.while_loop(lambda h: h.sum() < 9, lambda h: h + y.T, x), MATRICES, "ab,ba->ab"),
    "branches": (lambda x, y: jax.lax.cond(x.sum() > 0, lambda: x, lambda: y.T), MATRICES, "ab,ba->ab"),
    "one function twice": (lambda x, y: (jax.nn.silu(x), jax.nn.silu(y)), MATRICES, "ab,cd->ab,cd"),
    "convolution": (
        lambda x, y: jax.lax.conv(x, y, (2, 2), "SAME").sum((2, 3)),
        [(4, 4, 8, 8), (4, 4, 1, 1)],
        "abcd,eb11->ae",
    ),
    "heads": (lambda x, y: (x @ y).reshape(4, 2, 2), MATRICES, "ab,bc->acd"),
    "microbatches": (lambda x: jax.lax.map(lambda rows: rows * 2, x.reshape(2, 4, 4)), [(8, 4)], "ab->Cab"),
    "a slice": (lambda x, y: x[:, 1:] + jax.scipy.special.erf(y), [(4, 5), (4, 4)], "ab,ac->ac"),
}


@pytest.mark.parametrize("case", CASES)
def test_names(case):
    fn, shapes, expected = CASES[case]
    program = named(fn, *shapes)
    assert (letters(program), program.unruled) == (expected, [])


def test_an_operation_without_a_rule_ends_a_name_and_is_reported():
    program = named(lambda x: jax.ffi.ffi_call("mine", jax.ShapeDtypeStruct((4, 4), "float32"))(x) * 2, (4, 4))
    assert letters(program) == "ab->cd" and [each.kind for each in program.unruled] == ["stablehlo.custom_call"]
    assert str(program.arguments[0].names[1]) == "x.shape[1]"
