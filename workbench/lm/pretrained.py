"""A run's pretrained model: pinning and checking it when the run is created, and keeping its description."""

import contextlib
import tempfile
import warnings
from pathlib import Path
from typing import Any

from workbench.arguments import expand_home
from workbench.disk import copy_matching
from workbench.errors import WorkbenchError
from workbench.lm.config import LanguageConfig
from workbench.lm.data.chat.template import default_source
from workbench.lm.data.text import tokenizer_files
from workbench.lm.data.text.encoders import HuggingFace
from workbench.lm.huggingface import finding
from workbench.lm.huggingface.config import KEYS, read_config
from workbench.runs.task import RunView

DESCRIPTION = (*finding.DESCRIPTION, *tokenizer_files.FILES)  # all but the weights
_USUAL_BALANCE = 0.001  # the default of transformers' Mixtral and Qwen3-MoE


def with_sizes(config: LanguageConfig) -> LanguageConfig:
    """Returns the config with the sizes of `model.pretrained` filled in, if it names a model."""
    if not config.model.pretrained:
        return config
    folder = finding.find(config.model.pretrained, config.model.revision, ["config.json"], enough=["config.json"])
    return _with_balance(config.override(read_config(folder)), folder)


def _unless_given(config: LanguageConfig, defaults: dict[str, Any]) -> LanguageConfig:
    return config.override({key: value for key, value in defaults.items() if not config.is_given(key)})


def _with_balance(config: LanguageConfig, folder: Path) -> LanguageConfig:
    """Gives a model with experts the balance loss that `transformers` would train it with."""
    if not config.model.experts:
        return config
    weight = finding.read_description(folder / "config.json").get("router_aux_loss_coef", _USUAL_BALANCE)
    rows = -(-config.train.batch_size // config.train.microbatches)
    return _unless_given(config, {"model.balance": weight, "model.balance_rows": rows})


def _inspected(config: LanguageConfig, name: str, is_new: bool = False) -> LanguageConfig:
    from workbench.lm.huggingface.weights import WeightFiles, check_unambiguous
    from workbench.lm.model.abstract import AbstractModel  # these import JAX, which steering a run does without

    folder = finding.find(name, config.model.revision, DESCRIPTION)
    config = config.override(read_config(folder))
    files = WeightFiles(name, folder.name)
    if is_new:
        config = _with_balance(config, folder)
        check_unambiguous(folder)
    if config.model.tie_embeddings and files.head_differs():  # transformers then keeps both
        config = config.override({"model.tie_embeddings": False})
    files.matched_to(AbstractModel(config.model).base)
    return config.override({"model.revision": files.fingerprint() if finding.is_local(name) else folder.name})


def pin(config: LanguageConfig, run: RunView | None = None) -> LanguageConfig:
    """Fills in the pretrained model's architecture and revision, and refuses weights that do not fit them.

    A config that is given to its `run` again means the model that the run was created with, wherever the Hub has
    moved since. A folder is looked at again, if the run has its fingerprint.
    """
    name = config.model.pretrained
    if not name:
        if config.model.revision:
            raise WorkbenchError("model.revision is that of a pretrained model, but model.pretrained is not set.")
        return config
    if finding.is_local(name):
        name = str(expand_home(name).resolve())
        config = config.override({"model.pretrained": name})
    if run:
        config = _unless_given(
            config, {f"model.{key}": getattr(run.config.model, key) for key in ("balance", "balance_rows")}
        )
    if run is None or run.config.model.pretrained != name:
        return _inspected(config, name, is_new=run is None)
    known = run.config.model
    looks_again = known.revision and finding.is_local(name) and not config.model.revision
    if looks_again or config.model.revision not in (None, known.revision):
        return _inspected(config, name)
    return config.override({f"model.{key}": getattr(known, key) for key in (*KEYS, "revision")})


def check_only_moved(before: LanguageConfig, after: LanguageConfig) -> None:
    """Raises unless the new `model.pretrained` has the weights that the revision identifies."""
    revision = before.model.revision
    if not (
        revision and after.model.pretrained and _inspected(after, after.model.pretrained).model.revision == revision
    ):
        raise WorkbenchError("model.pretrained is not the model that the run began with.")


def copy_description(folder: Path, config: LanguageConfig, parent: RunView | None) -> None:
    """Keeps the model's config, tokenizer, chat templates and generation settings in the run's `folder`."""
    model = config.model
    if not model.pretrained:
        return
    if parent:
        source = parent.path / "pretrained"
    else:  # `pin` has downloaded them
        source = finding.find(model.pretrained, model.revision, DESCRIPTION, enough=["config.json"])
    if not (source / "tokenizer.json").exists():
        raise WorkbenchError(f"{source} has no tokenizer.json. Save the tokenizer there with transformers.")
    copy_matching(source, folder / "pretrained", DESCRIPTION)


def borrow_chat_template(folder: Path, tokenizer: str) -> None:
    """Gives the base model of the run in `folder` the chat template of `data.tokenizer`, such as its tuned twin's."""
    own = folder / "pretrained"
    with tempfile.TemporaryDirectory() as scratch:
        lender = Path(scratch) / "tokenizer"
        if not default_source(own):
            with contextlib.suppress(WorkbenchError):
                tokenizer_files.copy_tokenizer(tokenizer, lender)
        if not (template := default_source(lender)):
            warnings.warn("data.tokenizer is not used, since model.pretrained brings its own.", stacklevel=2)
            return
        ours, theirs = (HuggingFace(each / tokenizer_files.TOKENIZER).vocabulary for each in (own, lender))
    if ours != theirs:
        warnings.warn(
            "data.tokenizer and its chat template are not used: its tokens are not the model's.", stacklevel=2
        )
        return
    (own / "chat_template.jinja").write_text(template, "utf-8")
