"""The language model's program on one mesh."""

import dataclasses
import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from workbench.config.mesh_sizes import format_sizes
from workbench.config.sections import Config
from workbench.data.batches import Batches
from workbench.data.mixture import Mixture
from workbench.devices import runtime
from workbench.errors import WorkbenchError
from workbench.language import frozen_weights
from workbench.language import state as train_state
from workbench.language.estimate.device_share import DeviceShare, Shapes
from workbench.language.estimate.footprint import Footprint
from workbench.language.language_model import LanguageModel
from workbench.language.losses import logits_chunk
from workbench.language.optimizer_state import warn_if_replicated
from workbench.language.state import TrainState
from workbench.model import lora
from workbench.model.blueprint import TAKEN_FOR_A_TABLE
from workbench.model.huggingface.weights import load_weights
from workbench.sharding.layout import TreeLayout, layout
from workbench.sharding.mesh import with_auto_axes
from workbench.training.kind import RunFiles
from workbench.training.memory_limits import bytes_per_device, check_fits
from workbench.training.program import Metrics, Program
from workbench.training.task import Task
from workbench.units import format_bytes

PREDICTION_MARGIN = 1.2  # a run is refused only if it misses by more than the prediction could
_MODEL_KEYS = ("model.layers", "model.width", "model.mlp_width", "model.head_dim", "model.vocab_size")
_BATCH_KEYS = ("train.batch_size", "train.microbatches", "model.context")


def _no_corpus() -> Batches | Mixture:
    raise WorkbenchError("Only a run has a corpus.")


class LanguageProgram(Program):
    """Beyond a user's task, it loads pretrained weights, validates over many batches, and predicts its memory.

    `corpus()` returns the run's batches. Only training and validation call it. The `run` says whether they are packed,
    and where a LoRA fork's frozen weights are.
    """

    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        corpus: Callable[[], Batches | Mixture] | None = None,
        run: RunFiles | None = None,
    ):
        mesh = with_auto_axes(mesh)
        self.model = model = LanguageModel(config, mesh, bool(run and run.record.get("is_packed")))
        self._base = frozen_weights.own_folder(run)
        self._corpus = corpus or _no_corpus
        task = Task(
            init=lambda key: model.first_state(),
            step=lambda state, rows, key: model.step(state, rows),  # the state holds its key, which a fork inherits
            batch=lambda step: model.rows.place(functools.partial(self._corpus().train, step)),
            shardings=lambda shapes: model.shardings,
        )
        super().__init__(config, mesh, task)
        self.batch = model.rows.packed
        if config.optimizer.factory:
            warn_if_replicated(self.state.opt_state, self.state.params)

    def init(self) -> TrainState:
        check_fits(self.mesh, self.state_needs())
        model = self.config.model
        if model.lora:
            return self.model.init(frozen_weights.load(self.config, self._base, self.state.frozen))
        return self.model.init(load_weights(model, self.state.params) if model.pretrained else None)

    @property
    def tokens_per_step(self) -> int:
        return self.config.train.batch_size * self.config.model.context

    @functools.cached_property
    def _footprint(self) -> Footprint:
        share = DeviceShare(Shapes(self.model), dict(self.mesh.shape), runtime.target_of(self.mesh).platform)
        return Footprint(share, self.config.train.microbatches, self.config.model.remat)

    def default_options(self, platform: str) -> dict[str, Any]:
        return self._footprint.compiler_options

    def place_batch(self, step: int) -> jax.Array:
        return self.task.batch(step)

    def layout(self) -> TreeLayout:
        described = layout(self.state)
        assert isinstance(described, TreeLayout)
        return described

    def _named(self, *keys: str) -> str:
        """Returns `model.width=64, model.layers=2`, without the keys that are unset."""
        values = {key: operator.attrgetter(key)(self.config) for key in keys}
        return ", ".join(f"{key}={value}" for key, value in values.items() if value is not None)

    def state_needs(self) -> dict[str, int]:
        keys = self._named("model.factory", *_MODEL_KEYS)
        return {f"the model and its optimizer's state ({keys})": bytes_per_device(self.state)}

    def step_needs(self) -> dict[str, int]:
        """An evaluation takes batches of the same shape, and holds less."""
        model = self.config.model
        keys = self._named(*_BATCH_KEYS)
        needs = {f"a batch ({keys})": bytes_per_device(self.batch)}
        if not model.factory:  # the backward pass needs the logits and each layer's input, of two bytes or more
            tokens = self.batch.shape[1] * model.context
            is_chunked = logits_chunk(self.config, bool(self.model.rows.schedule))
            per_token = 2 * max(0 if is_chunked else model.vocabulary, model.layers * model.width)
            keys = self._named(*_BATCH_KEYS, *_MODEL_KEYS)
            needs[f"the activations of a microbatch ({keys})"] = tokens * per_token // self.mesh.size
        return needs

    def prepare(self) -> None:
        """Reads the corpus, and refuses a model that cannot fit."""
        super().prepare()
        self._corpus()
        sizes = dict(self.mesh.shape)
        step = self._footprint
        # The formula of the activations is the built-in model's. Any other is checked once it has been compiled.
        needed = step.share.state_bytes + step.memory()["gradients"] if self.config.model.factory else step.peak_bytes()
        limit = runtime.memory_per_device(list(self.mesh.devices.flat))
        if needed > PREDICTION_MARGIN * limit:
            raise WorkbenchError(
                f"This config is predicted to need {format_bytes(needed)} on each device of {format_sizes(sizes)}, "
                f"which has {format_bytes(limit)} ({self._named(*_BATCH_KEYS, *_MODEL_KEYS)}). "
                "Use more devices, model.remat or train.microbatches, or for long rows the mesh axis context. "
                "wb.rank_meshes shows what would fit."
            )
        tables = [name for name, reason in self.model.blueprint.adam_reasons.items() if reason == TAKEN_FOR_A_TABLE]
        if len(tables) > 2:  # more than an embedding and a head
            warnings.warn(f"Each of {', '.join(tables)} goes to Adam: {TAKEN_FOR_A_TABLE}.", stacklevel=2)

    def lower_evaluation(self) -> jax.stages.Lowered:
        return jax.jit(self.model.summed_cross_entropy, out_shardings=self.replicated).lower(self.state, self.batch)

    def _validation_loss(self, compiled: Callable[..., Any], state: TrainState, batches: Batches) -> float:
        train = self.config.train
        windows = batches.validation_windows(train.eval_tokens)
        total = 0.0
        count = 0
        for start in range(0, len(windows), train.batch_size):
            rows = self.model.rows.place(functools.partial(batches.validation, windows[start:]))
            loss, tokens = compiled(state, rows)
            total += float(loss)
            count += int(tokens)
        return total / count

    def evaluate(self, compiled: Callable[..., Any], state: TrainState) -> Metrics:
        """Returns the mean cross-entropy per scored held-out token. A mixture's is its sources', by their weights."""
        batches = self._corpus()
        if isinstance(batches, Batches):
            return {"val_loss": self._validation_loss(compiled, state, batches)}
        losses = {name: self._validation_loss(compiled, state, source) for name, source in batches.sources.items()}
        return {
            "val_loss": np.average(list(losses.values()), weights=batches.weights),
            **{f"val_loss_{name}": loss for name, loss in losses.items()},
            **{f"epochs_{name}": epochs for name, epochs in batches.epochs(int(state.step)).items()},
        }

    def _checksums(self, frozen: Any) -> Any:
        leaves = jax.tree.leaves(frozen)
        if isinstance(leaves[0], jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct((len(leaves),), np.uint32, sharding=self.replicated)
        return jax.device_put(lora.checksums(frozen), self.replicated)

    def to_stored(self, state: TrainState) -> dict[str, Any]:
        stored = train_state.to_stored(state, whole=bool(self.config.optimizer.factory))
        return stored | {frozen_weights.CHECKSUMS: self._checksums(state.frozen)} if state.frozen else stored

    def from_stored(self, stored: dict[str, Any]) -> TrainState:
        optimizer = self.config.optimizer
        state = train_state.from_stored(stored, self.state, bool(optimizer.factory), optimizer.start_step)
        if not self.state.frozen:
            return state
        frozen = frozen_weights.load(self.config, self._base, self.state.frozen, stored[frozen_weights.CHECKSUMS])
        return dataclasses.replace(state, frozen=frozen)
