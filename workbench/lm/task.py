"""The language model as a `Task`. Steering a run imports this, so whatever needs JAX is imported when it is used."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.lm import inputs, pretrained
from workbench.lm.config import LanguageConfig
from workbench.lm.data.batches import Batches
from workbench.lm.record import LanguageInputs, inputs_of
from workbench.lm.shown_batch import ShownBatch
from workbench.runs.task import Fork, RunView, Snapshot, Task

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from workbench.lm.state import TrainState


def _as_numbers(tokens: Sequence[int]) -> str:
    return "".join(f" {token}" for token in tokens)


def _check_router_trains(config: LanguageConfig) -> None:
    model = config.model
    if model.experts and model.top_k == 1 and model.normalize_top_k and not (model.factory or model.pretrained):
        raise WorkbenchError(
            "With model.top_k=1, the chosen expert's weight would be normalised to 1, so only the balance loss would "
            "train the router. Set model.normalize_top_k=false."
        )


def _check_same_parameters(parent: LanguageConfig, child: LanguageConfig) -> None:
    before, after = parent.model, child.model
    if before.pretrained != after.pretrained and not (before.revision and after.pretrained):
        raise WorkbenchError("A fork keeps the saved state, so it cannot change model.pretrained. Create a new run.")
    if after.factory and after != before:
        from workbench.lm.model.abstract import AbstractModel

        if AbstractModel(after).params != AbstractModel(before).params:
            raise WorkbenchError(
                "A fork keeps the saved state, but with these settings model.factory makes parameters of other "
                "shapes, as learned positions do with model.context. Create a new run."
            )


def _check_microbatches(before: LanguageConfig, after: LanguageConfig) -> None:
    old, new = before.train.microbatches, after.train.microbatches
    if old == new or not after.model.factory:
        return
    from workbench.lm.model.abstract import AbstractModel

    if AbstractModel(after.model).has_streams_or_buffers:
        raise WorkbenchError(
            f"The run has trained with train.microbatches={old}. Its model has random streams or state, such as "
            f"dropout, so its losses would be different with {new}. Keep {old}, or fork the run to change it."
        )


class LanguageTask(Task):
    """Trains the built-in decoder or a `model.factory` on a corpus.

    Attributes:
      model: The pure functions on this mesh.
    """

    Config = LanguageConfig
    size_keys = (
        "model.factory",
        "model.layers",
        "model.width",
        "model.mlp_width",
        "model.head_dim",
        "model.vocab_size",
    )

    def __init__(self, config: LanguageConfig, mesh: "Mesh", run: RunView | None = None):
        from workbench.lm.language_model import LanguageModel
        from workbench.lm.optimizer import warn_if_replicated

        self._run = run
        self._begun = run.position.optimizer_start if run else 0
        self._config = config = config if run else pretrained.with_sizes(config)
        self.model = model = LanguageModel(config, mesh, bool(run and inputs_of(run).is_packed), self._begun)
        super().__init__(
            init=lambda key: model.first_state(),
            step=lambda state, rows, key: model.step(state, rows),  # the state holds its key, which a fork inherits
            batch=lambda step: model.rows.place(functools.partial(self._rows, step)),
            shardings=lambda shapes: model.shardings,
            evaluate=model.summed_cross_entropy,
        )
        if config.optimizer.factory:
            warn_if_replicated(model.state.opt_state, model.state.params)

    @classmethod
    def complete(cls, config: LanguageConfig, run: RunView | None) -> LanguageConfig:
        config = pretrained.pin(config, run)
        if run is None:
            return config
        vocabulary = config.model.vocab_size or run.config.model.vocab_size or inputs_of(run).vocabulary
        return config.override({"model.vocab_size": vocabulary})

    @classmethod
    def prepare(cls, config: LanguageConfig, folder: Path, fork: Fork | None) -> LanguageInputs:
        parent = fork.snapshot.run if fork else None
        if parent:
            _check_same_parameters(parent.config, config)
        else:
            _check_router_trains(config)
        has_own_base = False
        if config.model.lora or parent and parent.config.model.lora:
            from workbench.lm import exports, frozen_weights

            has_own_base = frozen_weights.pin(folder, config, parent)
            if fork and cls.starts_afresh(fork.snapshot.run.config, config):
                exports.write_base(fork.snapshot, folder / frozen_weights.FOLDER)
        pretrained.copy_description(folder, config, parent)
        return inputs.resolve(folder, config, fork, has_own_base)

    @classmethod
    def accept(cls, run: RunView, config: LanguageConfig) -> LanguageInputs:
        if run.has_trained:
            _check_microbatches(run.config, config)
        if run.config.model.pretrained != config.model.pretrained:
            pretrained.check_only_moved(run.config, config)
        return inputs.accept(run, config)

    @classmethod
    def starts_afresh(cls, parent: LanguageConfig, child: LanguageConfig) -> bool:
        """A fork that turns LoRA on freezes its parent's weights, and trains new ones."""
        return bool(child.model.lora and not parent.model.lora)

    @classmethod
    def batch_from(cls, snapshot: Snapshot, step: int, held_out: bool) -> ShownBatch:
        run = snapshot.run
        batches, size = inputs.open_batches(run), run.config.train.batch_size
        if held_out:
            chosen = [row for name in batches.sources for row in batches.held_out_rows(name)]
            if not (own := chosen[(step - 1) * size : step * size]):
                raise WorkbenchError(f"The {len(chosen):,} held-out rows make {-(-len(chosen) // size):,} batch(es).")
            rows = batches.validation(own, np.arange(size))
        else:
            rows = batches.train(step, np.arange(size))
        try:
            spell = inputs.open_tokenizer(run).spell
        except WorkbenchError:  # token files without a tokenizer are shown as their ids
            spell = _as_numbers
        return ShownBatch.of(rows, inputs_of(run).is_packed, spell)

    @classmethod
    def sample_from(cls, snapshot: Snapshot, prompt: Any, tokens: int, temperature: float, seed: int) -> Any:
        from workbench.lm import sampling

        return sampling.continue_prompt(snapshot, prompt, tokens, temperature, seed)

    @classmethod
    def export_from(cls, snapshot: Snapshot, folder: Path, adapter: bool) -> None:
        from workbench.lm import exports

        exports.export(snapshot, folder, adapter)

    @classmethod
    def plan(cls, config: LanguageConfig, sizes: str) -> Any:
        from workbench.lm.language_model import LanguageModel
        from workbench.sharding.mesh import as_mesh

        return LanguageModel(config, as_mesh(sizes)).plan()

    @property
    def _batches(self) -> Batches:
        if self._run is None:
            raise WorkbenchError("Only a run has a corpus.")
        if "batches" not in self._run.kept:
            self._run.kept["batches"] = inputs.open_batches(self._run)
        return self._run.kept["batches"]

    def _rows(self, step: int, numbers: np.ndarray) -> np.ndarray:
        """Returns rows of a step's batch. Without a run, as in `wb.verify`, their tokens are random."""
        if self._run:
            return self._batches.train(step, numbers)
        count, model = self._config.train.batch_size, self._config.model
        tokens = np.random.default_rng(step).integers(model.vocab_size or 256, size=(count, model.context + 1))
        return np.where(((numbers >= 0) & (numbers < count))[..., None], tokens[numbers % count], -1).astype(np.int32)

    def batch_shapes(self) -> Any:
        return self.model.rows.packed

    def batch_count(self) -> int:
        return self._config.train.batch_size * self._config.model.context

    def compiler_options(self) -> dict[str, Any]:
        return self.model.compiler_options()

    def layout(self) -> Any:
        from workbench.sharding.layout import layout

        return layout(self.model.state)

    def check(self) -> None:
        """Refuses a model that cannot fit, and a corpus that has changed."""
        from workbench.lm.limits import check_model

        check_model(self.model, self.size_keys)
        assert self._batches

    def load_first_state(self) -> "TrainState":
        from workbench.lm import frozen_weights
        from workbench.lm.huggingface.weights import load_weights

        model, shapes = self._config.model, self.model.state
        if model.lora:
            state = self.model.init(frozen_weights.load(self._config, self._run, shapes.frozen))
            return dataclasses.replace(state, step=state.step + self._begun)
        return self.model.init(load_weights(model, shapes.params) if model.pretrained else None)

    def _validation_loss(self, score: Callable[[Any], Any], name: str) -> float:
        train = self._config.train
        chosen = self._batches.held_out_rows(name, train.eval_tokens)
        total = 0.0
        count = 0
        for start in range(0, len(chosen), train.batch_size):
            read = functools.partial(self._batches.validation, chosen[start : start + train.batch_size])
            loss, tokens = score(self.model.rows.place(read))
            total += float(loss)
            count += int(tokens)
        return total / count

    def validate(self, score: Callable[[Any], Any], state: "TrainState") -> dict[str, Any]:
        """Returns the mean cross-entropy per scored held-out token. A mixture's is its sources', by their weights."""
        batches = self._batches
        losses = {name: self._validation_loss(score, name) for name in batches.sources}
        if not self._config.data.mixture:
            return {"val_loss": losses[""]}
        assert self._run
        epochs = batches.epochs(int(state.step) + self._run.position.skipped_batches)
        return {
            "val_loss": np.average(list(losses.values()), weights=batches.weights),
            **{f"val_loss_{name}": loss for name, loss in losses.items()},
            **{f"epochs_{name}": count for name, count in epochs.items()},
        }

    def to_checkpoint(self, state: "TrainState") -> dict[str, Any]:
        from workbench.lm import frozen_weights
        from workbench.lm.state import to_stored

        stored = to_stored(state, whole=bool(self._config.optimizer.factory))
        return stored | frozen_weights.as_stored(state.frozen, self.model.replicated)

    def from_checkpoint(self, stored: dict[str, Any]) -> "TrainState":
        from workbench.lm import frozen_weights
        from workbench.lm.state import from_stored

        shapes = self.model.state
        state = from_stored(stored, shapes, bool(self._config.optimizer.factory), self._begun)
        if not shapes.frozen:
            return state
        frozen = frozen_weights.load(self._config, self._run, shapes.frozen, stored[frozen_weights.CHECKSUMS])
        return dataclasses.replace(state, frozen=frozen)
