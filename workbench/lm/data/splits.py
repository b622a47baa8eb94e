"""Which files of a data set's folder are its training, validation and test splits, by the Hugging Face Hub's naming."""

import os
import re
import warnings
from collections.abc import Sequence

from workbench.lm.data.text.documents import Source

_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_TEXT_SUFFIXES = (".txt", ".raw", ".tokens")  # so that train.py and test_model.py are no splits


def _split_of(source: Source, root: str) -> str | None:
    """The word that is nearest to the end of the path decides."""
    if source.kind == "text" and not set(source.path.suffixes) & set(_TEXT_SUFFIXES):
        return None
    words = reversed(re.findall("[a-z]+", os.path.relpath(source.path, root).lower()))
    return next((split for word in words for split, names in _WORDS.items() if word in names), None)


def choose_split(key: str, sources: Sequence[Source], held_out: Sequence[Source]) -> list[Source]:
    """Leaves out the other splits, if the one that `key` is for is among `sources`. A warning names them."""
    root = os.path.commonpath([source.path.parent for source in sources]) if sources else ""
    splits = {source: _split_of(source, root) for source in sources}
    choices = ("validation", "test") if key.endswith("validation_path") else ("train",)
    if not (wanted := next((split for split in choices if split in splits.values()), None)):
        return list(sources)
    in_use = {source.path.resolve() for source in held_out}
    others = [source for source in sources if splits[source] not in (wanted, None)]
    unused = [source for source in others if source.path.resolve() not in in_use]
    if unused and wanted == "train":
        names = " and ".join(sorted({str(splits[source]) for source in unused}))
        warnings.warn(
            f"{key}: the {names} files, such as {os.path.relpath(unused[0].path, root)}, are left out. "
            "To use them, name them in data.validation_path, or as an entry of their own in data.path.",
            stacklevel=2,
        )
    return [source for source in sources if source not in others]
