"""Text to token ids and back."""

import contextlib
import hashlib
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from workbench.errors import WorkbenchError
from workbench.lm.data.text import tokenizer_versions
from workbench.lm.token_marks import STARTS


class Tokenizer(Protocol):
    size: int

    def encode(self, text: str) -> np.ndarray: ...
    def decode(self, tokens: Sequence[int]) -> str: ...


def id_dtype(size: int) -> np.dtype:
    """Returns the narrowest type that holds `size` ids."""
    return np.min_scalar_type(max(size - 1, 0)).newbyteorder("<")


def _code_points(text: str) -> np.ndarray:
    if text.isascii():
        return np.frombuffer(text.encode(), np.uint8)
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def alphabet_of(texts: Iterable[str]) -> str:
    """Returns the characters that occur in `texts`, sorted."""
    seen = np.zeros(sys.maxunicode + 1, bool)
    for text in texts:
        points = _code_points(text)
        seen[points[~seen.take(points)]] = True
    return "".join(map(chr, np.flatnonzero(seen)))


class Bytes:
    """One token per byte of UTF-8."""

    size = 256
    identity = "bytes"

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")


class Characters:
    """One token per character of a sorted alphabet."""

    def __init__(self, alphabet: str):
        self.alphabet = alphabet
        self.size = len(alphabet)
        self.identity = f"characters {alphabet}"
        self._ids = np.full(sys.maxunicode + 1, self.size, np.min_scalar_type(self.size))  # by code point
        self._ids[_code_points(alphabet)] = np.arange(self.size)

    def encode(self, text: str) -> np.ndarray:
        tokens = self._ids.take(_code_points(text))
        if len(tokens) and tokens.max() == self.size:
            unknown = min(set(text) - set(self.alphabet))
            raise WorkbenchError(f"The run's corpus has no {unknown!r}, so there is no token for it.")
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self.alphabet[token] for token in tokens)


class HuggingFace:
    """Encodes documents. Each starts as the tokenizer's template starts a text, and `end` goes between them."""

    def __init__(self, path: Path, end: int | None = None):
        try:
            self._description = path.read_text("utf-8-sig")
            self._tokenizer = tokenizer_versions.load(self._description)
        except ImportError:
            raise WorkbenchError("A Hugging Face tokenizer needs the `hf` extra: pip install tokenizers") from None
        except Exception as error:  # the library raises no narrower kind
            raise WorkbenchError(f"The tokenizer in {path.name} cannot be used: {error}") from None
        self.vocabulary: dict[str, int] = self._tokenizer.get_vocab()
        self.size = max(self.vocabulary.values(), default=-1) + 1  # ids may have gaps
        template = self._ids("", special=True)
        filled = self._ids(next(self._ordinary_texts(), ""), special=True)
        self.opening = [
            token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(template, filled))
        ]
        self.closing = template[len(self.opening) :]
        self.separator = [] if end is None or self.opening[:1] == [end] else [end]
        self.identity = f"{hashlib.sha256(self._description.encode()).hexdigest()} {end}"

    def _ordinary_texts(self) -> Iterator[str]:
        """Yields texts that have tokens of their own, whatever script the tokenizer is for."""
        added = tokenizer_versions.added_ids(self._tokenizer)
        for token in range(self.size):
            with contextlib.suppress(WorkbenchError, ValueError):
                if token not in added and self._ids(text := self.decode([token])):
                    yield text

    def _ids(self, text: str, special: bool = False) -> list[int]:
        try:
            return self._tokenizer.encode(text, add_special_tokens=special).ids
        except Exception as error:
            raise WorkbenchError(f"The tokenizer cannot encode {text!r:.40}: {error}") from None

    def encode(self, text: str) -> np.ndarray:
        """Returns the start of a document, which a model may continue."""
        return np.asarray(self.opening + self._ids(text), np.uint32)

    def encode_all(self, texts: list[str]) -> Iterator[np.ndarray]:
        """Yields each text's ids, with nothing added. Copy each before taking the next."""
        try:
            return tokenizer_versions.encode_batch(self._tokenizer, texts)
        except Exception as error:
            raise WorkbenchError(f"The tokenizer cannot encode the corpus: {error}") from None

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens))

    def spell(self, tokens: Sequence[int]) -> str:
        """`decode`, with the special tokens."""
        return self._tokenizer.decode(list(tokens), skip_special_tokens=False)

    def encode_pieces(self, texts: Sequence[str], before: Mapping[int, str], marks: bool = False) -> np.ndarray:
        """Returns the tokens of `texts`, with the separator ahead of each that starts a document.

        The others go on from the text before, whose last characters `before` has by index. They are encoded behind
        those characters, since a tokenizer may treat the start of a text apart. `marks` marks each first token.
        """
        encodings = self.encode_all([before.get(index, "") + text for index, text in enumerate(texts)])
        start = np.array(self.separator + self.opening, np.int32 if marks else id_dtype(self.size))
        if marks:
            start[len(self.separator) :][:1] |= STARTS
        parts: list[np.ndarray] = []
        for index, ids in enumerate(encodings):
            tokens = ids.astype(start.dtype)
            if index not in before:
                if marks and not self.opening:
                    tokens[:1] |= STARTS
                parts += (start, tokens)
                continue
            known = self._ids(before[index])
            is_clean_cut = tokens[: len(known)].tolist() == known
            parts.append(tokens[len(known) :] if is_clean_cut else np.array(self._ids(texts[index]), start.dtype))
        return np.concatenate(parts)


Encoder = Bytes | Characters | HuggingFace
