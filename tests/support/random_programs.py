"""Seeded random sharded programs, as source text, so that a diagnosis's advice can be followed in the source.

python tests/support/random_programs.py FIRST_SEED COUNT [audit]
"""

import ast
import contextlib
import io
import math
import random
import re
import sys
import tempfile
import traceback
from pathlib import Path

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import workbench as wb

SHAPES = {"x": (32, 64, 256), "up": (256, 512), "down": (512, 256), "stack": (4, 256, 256)}
MESHES = ("a=8", "a=4,b=2", "a=2,b=4", "a=2,b=2,c=2")
HEAD = """import jax, jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
pin = lax.with_sharding_constraint
def by_hand(f):
    return jax.shard_map(f, in_specs=P("a"), out_specs=P("a"))
def forward(up, down, stack, x):
    h = x
"""
FORWARD = "def step(up, down, stack, x):\n    return forward(up, down, stack, x)\n"
TRAINING = """def step(up, down, stack, x):
    loss, grads = jax.value_and_grad(lambda *w: jnp.square(forward(*w, x)).mean(), (0, 1, 2))(up, down, stack)
    return up - grads[0], down - grads[1], stack - grads[2], loss
"""
LINES = (
    "g = h @ up; h = jax.nn.gelu(g) @ down",
    "g = h @ up; g = pin(g, {spec}); h = h + jnp.tanh(g) @ down",
    "h = pin(h, {spec})",
    "g = jnp.einsum('btd,bsd->bts', h, h); h = jnp.einsum('bts,bsd->btd', jax.nn.softmax(g), h)",
    "h = lax.scan(lambda c, w: (jnp.tanh(c @ w), None), h, stack)[0]",
    "h = lax.scan(jax.checkpoint(lambda c, w: (c + jnp.sin(c @ w), None)), h, stack)[0]",
    "h = lax.fori_loop(0, 3, lambda i, c: jnp.cos(c) * i, h)",
    "h = lax.map(jnp.tanh, h.reshape(4, 8, 64, 256)).reshape(h.shape)",
    "h = lax.cond(h.sum() > 0, jnp.sin, lambda c: lax.rev(c, ({dim},)), h)",
    "h = jax.checkpoint(jax.nn.standardize)(h)",
    "h = lax.cumsum(h, {dim})",
    "h = lax.sort(h, dimension={dim})",
    "h = jnp.roll(h, 1, {dim})",
    "h = jnp.concatenate(jnp.split(h, 2, {dim})[::-1], {dim})",
    "h = lax.pad(h, 0.0, [(0, 0, 0), (1, -1, 0), (0, 0, 0)])",
    "h = h - h.max({dim}, keepdims=True)",
    "h = h * (h.argmax(-1) + h.sum(-1))[..., None]",
    "h = h + lax.top_k(h, 2)[0].sum(-1, keepdims=True)",
    "h = h + up.T[h.argmax(-1)]",
    "h = h.at[:, jnp.arange(0, 64, 2)].add(1.0)",
    "h = lax.dynamic_update_slice(h, 2 * h[:, :1], (0, h.argmin() % 64, 0))",
    "h = lax.reduce_window(h, 0.0, lax.add, (1, 3, 1), (1, 1, 1), 'SAME')",
    "h = lax.conv_general_dilated(h, stack, (1,), 'SAME', dimension_numbers=('NWC', 'WIO', 'NWC'))",
    "h = jnp.fft.fft(h, axis=max(1, {dim})).real",  # XLA aborts on a transform along a short, split dimension
    "h = h.swapaxes(0, 1).reshape(h.shape)",
    "h = jnp.sin(h.astype('bfloat16')).astype('float32') + lax.broadcasted_iota('float32', h.shape, {dim})",
    "h = h * jax.random.bernoulli(jax.random.key(0), 0.9, h.shape)",
    "h = by_hand(lambda c: c + lax.psum(c.mean(0), 'a'))(h)",
    "h = by_hand(lambda c: lax.ppermute(c, 'a', [(0, 1), (1, 0)]))(h)",
    "h = by_hand(lambda c: c * lax.all_gather(c, 'a').mean(0))(h)",
)


class Program:
    def __init__(self, seed, folder):
        self.random = choose = random.Random(seed)
        self.mesh = wb.make_mesh(choose.choice(MESHES), hardware=choose.choice([None, "h100"]), explicit=False)
        self.specs = {name: self._spec(shape) for name, shape in SHAPES.items()}
        chosen = choose.choices(LINES[:6], k=1) + choose.choices(LINES, k=choose.randint(1, 4))
        choose.shuffle(chosen)
        lines = (line.format(spec=self._spec(SHAPES["x"]), dim=choose.randrange(3)) for line in chosen)
        body = "".join(f"    {part}\n" for line in lines for part in line.split("; "))
        self.is_training = choose.random() < 0.5
        self.lines = (HEAD + body + "    return h\n" + (TRAINING if self.is_training else FORWARD)).splitlines()
        self.donated, self.result_specs = (), {}
        self.paths = (Path(folder) / f"program_{seed}_{edition}.py" for edition in range(9))

    def _spec(self, shape):
        entries = [()] * len(shape)
        for axis, size in self.mesh.shape.items():
            dim = self.random.choice([0, *range(len(shape)), None])
            if dim is not None and shape[dim] % (size * math.prod(map(self.mesh.shape.get, entries[dim]))) == 0:
                entries[dim] += (axis,)
        return P(*(axes or None for axes in entries))

    def lowered(self):
        path, scope = next(self.paths), {}
        path.write_text("\n".join(self.lines))
        exec(compile(path.read_text(), path, "exec"), scope)
        names = ("up", "down", "stack", "x")
        shardings = [NamedSharding(self.mesh, self.specs[name]) for name in names]
        results = [self.result_specs.get(f"result[{at}]", self.specs[name]) for at, name in enumerate(names[:3])]
        results = (*results, P()) if self.is_training else self.result_specs.get("result")
        step = jax.jit(scope["step"], out_shardings=results, donate_argnames=self.donated)
        with jax.set_mesh(self.mesh):
            return step.lower(*(jax.ShapeDtypeStruct(SHAPES[n], "f4", sharding=s) for n, s in zip(names, shardings)))

    def _wrap_products(self, number, spec):
        class Wrapper(ast.NodeTransformer):
            def visit(self, node):
                node = self.generic_visit(node)
                text = ast.unparse(node) if isinstance(node, ast.expr) else ""
                is_product = isinstance(getattr(node, "op", None), ast.MatMult)
                is_call = isinstance(node, ast.Call) and text.startswith(("jnp.einsum", "lax.conv"))
                is_lookup = isinstance(node, ast.Subscript) and text.startswith("up.T[")
                return ast.parse(f"pin({text}, {spec})").body[0].value if is_product or is_call or is_lookup else node

        self.lines[number - 1] = "    " + ast.unparse(Wrapper().visit(ast.parse(self.lines[number - 1].strip())))

    def follow(self, finding):
        """Makes the edits that a finding advises, and returns whether that was all of its advice."""
        fix, spec = finding.fix, r"P\((?:[^()]|\([^()]*\))*\)"
        if "shard_map" in fix or "Convert" in fix or " or P(" in fix or "and so on" in fix:
            return False
        for names, text in re.findall(rf"(?:[Gg]ive |; )([\w\[\], ]+) the spec ({spec})", fix):
            for name in names.split(", "):
                (self.result_specs if name.startswith("result") else self.specs)[name] = eval(text)
        for where, text in re.findall(rf"((?:\S+:\d+,? ?)*):? ?Use ({spec}) here", fix):
            for number in map(int, re.findall(r":(\d+)", where or finding.where)):
                self.lines[number - 1] = re.sub(spec, text, self.lines[number - 1])
        for number, text in re.findall(rf"at \S+:(\d+), \w+\[[^\]]*\] to ({spec})", fix):
            self._wrap_products(int(number), text)
        if "Reshape the batch" in fix:
            for number in map(int, re.findall(r":(\d+)", finding.where)):
                self.lines[number - 1] = self.lines[number - 1].replace(
                    "(4, 8, 64, 256)", "(8, 4, 64, 256).swapaxes(0, 1)"
                )
        self.donated += tuple(re.findall(r"(up|down|stack),", fix)) * fix.startswith("Donate")
        return True


def check_specs(program, report):
    """An argument has its own spec. Any other divides its array, and uses no axis more than once."""
    sizes = program.mesh.shape

    def ways(axes):
        return math.prod(sizes.get(axis) or int(axis.partition(":")[2]) for axis in axes)

    for array in (array for array in report.memory_use.at_peak if array.spec is not None):
        whole = tuple(size * ways(axes) for size, axes in zip(array.shape, array.spec, strict=True))
        assert math.prod(whole) <= 8 * math.prod(SHAPES["x"]), array
        if array.source == "argument":
            given = tuple(
                axes if isinstance(axes, tuple) else (axes,) * bool(axes) for axes in program.specs[array.name]
            )
            assert (whole, array.spec) == (SHAPES[array.name], given), array
    for collective in report.collectives:
        for moved in (moved for moved in collective.arrays if moved.before is not None):
            for spec in (moved.before, moved.after):
                assert all(size % ways(axes) == 0 for size, axes in zip(moved.shape, spec, strict=True)), collective
                for name, size in sizes.items():
                    assert ways([axis for axes in spec for axis in axes if axis[0] == name]) <= size, collective
            if moved.name in SHAPES:
                assert math.prod(moved.shape) <= 2 * math.prod(SHAPES[moved.name]), collective


def check(seed, folder, diagnoses=True):
    """Audits a program, follows its diagnosis, and returns how many findings were followed."""
    program = Program(seed, folder)
    before = wb.audit(lowered := program.lowered())
    assert not math.isnan(before.bytes) and before.peak_bytes
    check_specs(program, before)
    if not diagnoses:
        return 0
    with contextlib.redirect_stdout(io.StringIO()):
        tried = [finding for finding in wb.diagnose(lowered) if finding.traffic_saved is not None]
    if not tried or not all(map(program.follow, tried)):
        return 0
    after = wb.audit(program.lowered())
    for total, name in (("bytes", "traffic_saved"), ("peak_bytes", "memory_saved")):
        claimed, saved = sum(getattr(each, name) for each in tried), getattr(before, total) - getattr(after, total)
        assert claimed - saved <= 0.2 * max(abs(claimed), 0.1 * getattr(before, total)), (name, claimed, saved, tried)
    return len(tried)


if __name__ == "__main__":
    wb.setup(devices=8, virtual=True)
    first, count = map(int, sys.argv[1:3])
    followed = failed = 0
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory() as folder:
            try:
                followed += check(seed, folder, "audit" not in sys.argv)
            except Exception:
                failed += 1
                print(f"Seed {seed}: {traceback.format_exc(-2)}", flush=True)
        if seed % 50 == 0:
            jax.clear_caches()
    print(f"{count} programs, of which {failed} failed. {followed} findings were followed in the source.")
