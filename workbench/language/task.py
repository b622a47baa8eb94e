"""The language model as a kind of task. JAX loads only with the methods that compute."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench import urls
from workbench.config.model import ModelConfig
from workbench.config.sections import Config
from workbench.data import corpus, files
from workbench.data.batches import Batches
from workbench.data.mixture import Mixture
from workbench.errors import WorkbenchError
from workbench.language import forked_data, pinned_data, pretrained
from workbench.language.shown_batch import ShownBatch
from workbench.training.kind import DATA_KEYS, Changes, RunFiles, Snapshot, TaskKind

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from workbench.training.program import Program, Watch


def _as_numbers(tokens: Sequence[int]) -> str:
    return "".join(f"{token} " for token in tokens)


def _only_paths_differ(first: Config, second: Config) -> bool:
    before, after = (
        [s.model_dump(exclude={"path", "validation_path"}) for s in c.data.mixture] for c in (first, second)
    )
    return before == after


def _check_router_trains(model: ModelConfig) -> None:
    if model.experts and model.top_k == 1 and model.normalize_top_k and not (model.factory or model.pretrained):
        raise WorkbenchError(
            "With model.top_k=1, the chosen expert's weight would be normalised to 1, so only the balance loss would "
            "train the router. Set model.normalize_top_k=false."
        )


class LanguageTask(TaskKind):
    """Beyond a user's task, it pins a corpus, a tokenizer and a pretrained model when its run is created."""

    columns = ("val_loss", "learning_rate", "grad_norm", "param_norm")
    copied_inputs = ("corpus.txt", "pretrained/**/*", "tokenizer/**/*", "base/*")
    checked_keys = DATA_KEYS
    _opened: Callable[[], Batches | Mixture] | None = None

    def pin_paths(self, config: Config) -> Config:
        return config.override(pinned_data.absolute_paths(config))

    def resolve(self, config: Config, run: RunFiles | None = None) -> Config:
        config = pretrained.pin(config, run)
        if run is None:
            return config
        if config.data.sha256 == run.config.data.sha256 and not urls.lacks_secret(config.data.url or ""):
            corpus.keep_download(config.data, run.path)  # a fetched run lacks it
        vocabulary = config.model.vocab_size or run.config.model.vocab_size
        return self.without_secrets(config).override({"model.vocab_size": vocabulary})

    def without_secrets(self, config: Config) -> Config:
        return config.override({"data.url": config.data.url and urls.without_secrets(config.data.url)})

    def check_change(self, before: Config, after: Config) -> None:
        old, new = before.train.microbatches, after.train.microbatches
        if old == new or not after.model.factory:
            return
        from workbench.model.blueprint import Blueprint

        if Blueprint(after.model).has_streams_or_buffers:
            raise WorkbenchError(
                f"The run has trained with train.microbatches={old}. Its model has random streams or state, such as "
                f"dropout, so its losses would be different with {new}. Keep {old}, or fork the run to change it."
            )

    def with_sizes(self, config: Config) -> Config:
        return pretrained.with_sizes(config)

    def pin_inputs(self, folder: Path, config: Config, parent: RunFiles | None) -> tuple[Config, dict[str, Any]]:
        if parent is None:
            _check_router_trains(config.model)
        record = {}
        if config.model.lora or parent and parent.config.model.lora:
            from workbench.language import frozen_weights

            record = frozen_weights.pin(folder, config, parent)
        pretrained.copy_description(folder, config, parent)
        record |= pinned_data.pin_corpus(folder, config, parent)
        return config.override({"model.vocab_size": config.model.vocab_size or record["vocabulary"]}), record

    def without_moved_inputs(self, run: RunFiles, config: Config, changes: Changes) -> Changes:
        moved = set()
        if config.model.revision and "model.revision" not in changes:  # which identifies the weights
            moved.add("model.pretrained")
        if "data.tokenizer" in changes and pinned_data.is_same_tokenizer(run, config):
            moved.add("data.tokenizer")
        if (
            "data.mixture" in changes
            and _only_paths_differ(run.config, config)
            and pinned_data.is_same_corpus(run, config)
        ):
            moved.add("data.mixture")
        return {key: change for key, change in changes.items() if key not in moved}

    def has_same_data(self, run: RunFiles, config: Config, changes: Mapping[str, tuple[Any, Any]]) -> bool:
        has_a_path = bool(config.data.path) or "data.path" not in changes
        return has_a_path and pinned_data.is_same_corpus(run, config)

    def decides_data(self, key: str) -> bool:
        return key.startswith("data.") or key in ("model.pretrained", "model.revision", "model.context")

    def missing_inputs(self, config: Config) -> Iterator[tuple[str, str]]:
        yield from super().missing_inputs(config)
        for source in config.data.mixture:
            yield from (
                ("data.mixture", path) for path in source.path + source.validation_path if not self._exists(path)
            )

    def _exists(self, path: str) -> bool:
        return bool(files.matches(Path(path)))

    def check_fork(self, parent: RunFiles, child: RunFiles) -> None:
        if not child.config.model.pretrained and child.record.get("alphabet") != parent.record.get("alphabet"):
            raise WorkbenchError(
                "The new corpus has other characters than the run's, so the saved tokens do not fit it."
            )
        if child.config.model.factory and child.config.model != parent.config.model:
            from workbench.model.blueprint import Blueprint

            if Blueprint(child.config.model).params != Blueprint(parent.config.model).params:
                raise WorkbenchError(
                    "A fork keeps the saved state, but with these settings model.factory makes parameters of other "
                    "shapes, as learned positions do with model.context. Create a new run."
                )

    def continue_data(
        self, parent: RunFiles, child: Config, record: dict[str, Any], step: int, skipped: int
    ) -> tuple[Config, dict[str, Any]]:
        return forked_data.continue_data(parent, child, record, step, skipped)

    def restarts_optimizer(self, parent: Config, child: Config) -> bool:
        return bool(child.model.lora and not parent.model.lora)

    def forked_state(self, parent: RunFiles, snapshot: Snapshot, child: RunFiles, step: int) -> dict[str, Any] | None:
        """A fork that turns LoRA on freezes its parent's weights, and starts with a new optimizer state."""
        if not self.restarts_optimizer(parent.config, child.config):
            return None
        from workbench.language import exports, frozen_weights
        from workbench.language.language_program import LanguageProgram

        exports.write_base(parent, snapshot, child.path / frozen_weights.FOLDER)
        program = LanguageProgram(child.config, snapshot.last_mesh(), run=child)
        state = program.init()
        return program.to_stored(dataclasses.replace(state, step=state.step + step))

    def batch(self, run: RunFiles, snapshot: Snapshot, step: int) -> ShownBatch:
        rows = pinned_data.open_batches(run).train(step, np.arange(run.config.train.batch_size))
        try:
            tokenizer = pinned_data.open_tokenizer(run)
            spell = getattr(tokenizer, "spell", tokenizer.decode)
        except WorkbenchError:  # token files without a tokenizer are shown as their ids
            spell = _as_numbers
        return ShownBatch.of(rows, bool(run.record.get("is_packed")), spell)

    def build(
        self, config: Config, mesh: "Mesh", run: RunFiles | None = None, watch: "Watch | None" = None
    ) -> "Program":
        from workbench.language.language_program import LanguageProgram

        if run and self._opened is None:  # once, however many meshes the run moves to
            self._opened = functools.cache(functools.partial(pinned_data.open_batches, run))
        return LanguageProgram(config, mesh, self._opened if run else None, run)

    def sample(self, run: RunFiles, snapshot: Snapshot, prompt: Any, tokens: int, temperature: float, seed: int) -> Any:
        from workbench.language import sampling

        return sampling.continue_prompt(run, snapshot, prompt, tokens, temperature, seed)

    def export(self, run: RunFiles, snapshot: Snapshot, folder: Path, adapter: bool) -> None:
        from workbench.language import exports

        exports.export(run, snapshot, folder, adapter)

    def plan(self, config: Config, sizes: str) -> Any:
        from workbench.language.language_model import LanguageModel
        from workbench.optim.per_matrix.owned_state import find_plan
        from workbench.sharding.mesh import as_mesh

        model = LanguageModel(config, as_mesh(sizes))
        if config.optimizer.factory or config.optimizer.name != "muon":
            return find_plan(model.state.opt_state)
        plan = model.optimizer.plan(model.state.params)
        return dataclasses.replace(plan, adam=tuple(model.blueprint.adam_reasons.items()))
