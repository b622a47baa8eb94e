"""A language model's share of each device on a mesh, from sizes alone, whatever its microbatches and remat."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from workbench.devices.hardware import Hardware
from workbench.lm.language_model import LanguageModel
from workbench.lm.model.attention.forms import swapped_heads
from workbench.lm.model.folding import TOKENS
from workbench.lm.optimizer import dimension_numbers
from workbench.lm.rows import count_stages
from workbench.optim.distribute.leaves import describe, matrix_axes
from workbench.optim.distribute.placement import place
from workbench.optim.distribute.plan import Leaf
from workbench.optim.muon.method import Method, read_settings
from workbench.sharding.axis_rules import STAGE
from workbench.sharding.layout import ArrayLayout, TreeLayout, layout
from workbench.sharding.rules import Fallback, resolve
from workbench.sharding.specs import Axes, axes_by_dimension, axes_of, axes_size


class MuonCost(NamedTuple):
    """The busiest device's buffers and FLOPs, what it receives along which axes, and the type of its products."""

    bytes: float = 0
    flops: float = 0
    traffic: tuple[tuple[Axes, float], ...] = ()
    dtype: str = "float32"


@functools.lru_cache(maxsize=1024)
def _muon_cost(
    leaves: tuple[Leaf, ...], mesh: tuple[tuple[str, int], ...], method: Method, chip: Hardware | None
) -> MuonCost:
    plan = place(leaves, mesh, method, chip)
    return MuonCost(5 * plan.buffer_bytes, float(plan.flops.max()), tuple(plan.traffic()), method.half or "float32")


class Shapes:
    """What no mesh changes: a config's state, and which of its parameters Muon takes."""

    def __init__(self, model: LanguageModel):
        self.config = config = model.config
        self.rules = config.rules
        self.has_features = model.abstract.has_features
        self.keeps_microbatches = model.abstract.depends_on_microbatches
        state = layout(model.state)
        assert isinstance(state, TreeLayout)
        self.arrays = state.leaves
        self.muon_leaves: tuple[Leaf, ...] = ()
        if config.optimizer.name == "muon" and not config.optimizer.factory:
            params = model.abstract.params
            axes = matrix_axes(params, dimension_numbers(model.abstract))
            self.muon_leaves, _ = describe(params, axes, jax.tree.leaves(model.param_shardings))


class DeviceShare:
    """A model's `shapes` on a mesh of `sizes`, as XLA compiles it for `platform`.

    Attributes:
      stages: How many the pipeline has, or 1.
      batch_axes, time_axes, token_axes: The axes that split rows, a row's time, and either, within a stage.
      heads, key_heads, mlp, experts, vocab: How much of each a device's weights have.
      attended_heads, attended_key_heads: How many heads a device attends with, over whole rows.
      gathered: For each weight, the axes that it is gathered over before use, and its elements after that, over all
        layers of all stages.
      layer_weights, active_weights, trained_weights: Those elements for one layer, how many of them a token meets,
        and how many get a gradient.
    """

    def __init__(self, shapes: Shapes, sizes: dict[str, int], platform: str, chip: Hardware | None = None):
        self.shapes = shapes
        self.config = config = shapes.config
        self.sizes = sizes
        self.platform = platform
        self.on_cpu = platform == "cpu"
        m = config.model
        self.itemsize = 4 if self.on_cpu else jnp.dtype(m.dtype).itemsize
        self._rules = shapes.rules

        state = list(self._lay_out(shapes.arrays))
        self.params = {leaf.name.removeprefix("params/"): leaf for leaf in state if leaf.name.startswith("params/")}
        self.frozen = {leaf.name.removeprefix("frozen/"): leaf for leaf in state if leaf.name.startswith("frozen/")}
        self.frozen_bytes = sum(leaf.bytes_per_device for leaf in self.frozen.values())
        self.state_bytes = sum(leaf.bytes_per_device for leaf in state)
        self.param_bytes = sum(leaf.bytes_per_device for leaf in self.params.values())

        self.stages = count_stages(config, sizes)
        self.stage_axes = (STAGE,) if self.stages > 1 else ()
        self.batch_axes, self.token_axes = (self.within_a_stage(self._axes(name)) for name in ("batch", TOKENS))
        self.has_experts = bool(m.experts and not m.factory)
        self.expert_axes = self._axes("expert", m.experts) if self.has_experts else ()
        self.experts = (m.experts or 0) // self.ways(self.expert_axes)
        self.time_axes = tuple(axis for axis in self.token_axes if axis not in self.batch_axes)
        self.head_axes = self._axes("heads", m.heads)
        self.key_axes = self._axes("kv_heads", m.key_heads)
        self.mlp_axes = self._axes("mlp", m.hidden_width)
        self.vocab_axes = self._axes("vocab", m.vocabulary)
        self.heads = m.heads // self.ways(self.head_axes)
        self.key_heads = m.key_heads // self.ways(self.key_axes)
        self.mlp = m.hidden_width // self.ways(self.mlp_axes)
        self.vocab = m.vocabulary // self.ways(self.vocab_axes)

        own_key_heads = math.lcm(m.key_heads, self.ways(self.head_axes)) // self.ways(self.head_axes)
        parts = self.ways(self.time_axes)
        sent_heads, sent_key_heads = swapped_heads(self.heads, own_key_heads, parts)
        self.attended_heads = sent_heads // parts
        self.attended_key_heads = sent_key_heads // parts

        self.gathered = {name: self._gather(leaf) for name, leaf in (self.params | self.frozen).items()}
        self.layer_weights = self.weights("layers/") / m.layers
        self.trained_weights = self.weights(tuple(self.params)) / m.layers if self.frozen else self.layer_weights
        self.expert_weights = m.top_k * 3 * m.width * self.mlp if self.has_experts else 0
        self.active_weights = self.layer_weights - self.weights("layers/expert_") / m.layers + self.expert_weights
        self.head_weights = self.weights("embedding")
        self._chip = chip

    @functools.cached_property
    def muon(self) -> MuonCost:
        return self._plan_muon(self.shapes.muon_leaves, self._chip) if self.shapes.muon_leaves else MuonCost()

    @property
    def idle_axes(self) -> Axes:
        """The mesh's axes that split neither tokens, nor layers, nor any weight."""
        weights = (self.params | self.frozen).values()
        used = {axis for leaf in weights for axes in leaf.dimensions for axis in axes}
        used.update(self.token_axes, self.stage_axes)
        return tuple(axis for axis, size in self.sizes.items() if size > 1 and axis not in used)

    def ways(self, axes: Axes) -> int:
        return axes_size(self.sizes, axes)

    def within_a_stage(self, axes: Axes) -> Axes:
        return tuple(axis for axis in axes if axis not in self.stage_axes)

    def weights(self, prefix: str | tuple[str, ...]) -> int:
        """Returns how many elements the weights whose names start so have, once gathered."""
        return sum(elements for name, (_, elements) in self.gathered.items() if name.startswith(prefix))

    def fallbacks(self) -> tuple[str, ...]:
        """Returns a sentence for each thing that the mesh was meant to split, and cannot."""
        unexpected = (
            each for leaf in (self.params | self.frozen).values() for each in leaf.fallbacks if not each.expected
        )
        reasons = {each.name: each.reason.rstrip(".") for each in unexpected}
        sentences = [f"The dimension {name} is not split: {reason}." for name, reason in reasons.items()]
        if (layers := self.config.model.layers) % self.stages:
            slots = math.ceil(layers / self.stages) * self.stages
            sentences.append(f"The {layers} layers take as long as {slots}, to divide among {self.stages} stages.")
        parts = self.ways(self.time_axes)
        if self.heads % parts:
            padded = self.attended_heads * parts
            sentences.append(
                f"heads is padded from {self.heads} to {padded}, to divide by {'×'.join(self.time_axes)}={parts}."
            )
        return tuple(sentences)

    def _resolve(self, names: tuple, shape: tuple[int, ...] | None) -> tuple[P, tuple[Fallback, ...]]:
        """It skips the rules for other names, since a ranking resolves thousands of specs."""
        wanted = axes_of(names)
        return resolve(names, [rule for rule in self._rules if rule[0] in wanted], self.sizes, shape)

    def _lay_out(self, arrays: Iterable[ArrayLayout]) -> Iterator[ArrayLayout]:
        resolved = functools.cache(self._resolve)  # a parameter's moments have its names and its shape
        for array in arrays:
            spec, fallbacks = resolved(array.logical or (), array.shape)
            dimensions = axes_by_dimension(spec, len(array.shape))
            yield dataclasses.replace(array, dimensions=dimensions, mesh=self.sizes, fallbacks=fallbacks)

    def _axes(self, name: str | tuple[str, ...], size: int | None = None) -> Axes:
        spec, _ = self._resolve((name,), None if size is None else (size,))
        return tuple(axis for axis in axes_of(spec[0]) if self.sizes[axis] > 1)

    def _gather(self, leaf: ArrayLayout) -> tuple[Axes, int]:
        apart = self.expert_axes if "expert" in (leaf.logical or ()) else ()
        together = {*self.token_axes, *self.stage_axes}.difference(apart)
        axes = tuple(axis for axis in axes_of(leaf.dimensions) if axis in together)
        elements = math.prod(leaf.shard_shape) * self.ways(axes)
        return self.within_a_stage(axes) if "/layers/" in leaf.name else axes, elements

    def _plan_muon(self, leaves: tuple[Leaf, ...], chip: Hardware | None) -> MuonCost:
        """Axes that split the same dimensions are planned as one, so that many meshes share a plan."""
        specs = [self.params[leaf.name].dimensions for leaf in leaves]
        alike: dict[tuple[bool, ...], Axes] = {}
        for axis in (axis for axis, size in self.sizes.items() if size > 1):
            uses = tuple(axis in axes for spec in specs for axes in spec)
            alike[uses] = (*alike.get(uses, ()), axis)
        joined = {str(number): axes for number, axes in enumerate(alike.values())}

        def renamed(axes: Axes) -> Axes:
            return tuple(name for name, members in joined.items() if members[0] in axes)

        share = tuple(
            dataclasses.replace(leaf, spec=tuple(map(renamed, spec))) for leaf, spec in zip(leaves, specs, strict=True)
        )
        mesh = tuple((name, self.ways(axes)) for name, axes in joined.items())
        options = self.config.optimizer
        method, _ = read_settings(
            options.ns_coeffs, options.ns_steps, ns_dtype=options.ns_dtype, ns_form=options.ns_form
        )
        cost = _muon_cost(share, mesh, method.on(self.platform), chip)
        traffic = tuple((axes_of([joined[name] for name in names]), size) for names, size in cost.traffic)
        return cost._replace(traffic=traffic)
