"""Text to token ids and back."""

import contextlib
import hashlib
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from workbench.errors import WorkbenchError
from workbench.lm.data.text import tokenizer_versions


class Piece(NamedTuple):
    """A document, or a part of a long one.

    Attributes:
      before: The characters that precede it, unless it starts a document.
      is_separated: Whether it needs no end token ahead of it, since it is the first or follows one.
    """

    text: str
    before: str | None = None
    is_separated: bool = False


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
    opening: list[int] = []

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")

    def spell(self, tokens: Sequence[int]) -> str:
        return self.decode(tokens)

    def encode_all(self, texts: list[str]) -> Iterator[np.ndarray]:
        return map(self.encode, texts)

    def _length(self, text: str) -> int:
        return len(text) if text.isascii() else len(text.encode())

    def encode_pieces(self, pieces: Sequence[Piece]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the pieces' tokens with nothing between them, and where each document starts."""
        starts = np.cumsum([0, *(self._length(piece.text) for piece in pieces[:-1])])
        return self.encode("".join(piece.text for piece in pieces)), starts[[piece.before is None for piece in pieces]]


class Characters(Bytes):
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

    def _length(self, text: str) -> int:
        return len(text)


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
        self.added = tokenizer_versions.added_ids(self._tokenizer)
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
        for token in range(self.size):
            with contextlib.suppress(WorkbenchError, ValueError):
                if token not in self.added and self._ids(text := self.decode([token])):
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
        """Returns the text with its special tokens, which `decode` leaves out."""
        return self._tokenizer.decode(list(tokens), skip_special_tokens=False)

    def encode_pieces(self, pieces: Sequence[Piece]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the pieces' tokens with the separator between documents, and where each document starts.

        A piece that goes on from another is encoded behind that one's last characters, since a tokenizer may treat the
        start of a text apart. A document that has its own start token gets no second one.
        """
        dtype = id_dtype(self.size)
        separator, opening = np.array(self.separator, dtype), np.array(self.opening, dtype)
        parts = [np.empty(0, dtype)]
        starts = []
        length = 0
        for piece, ids in zip(pieces, self.encode_all([(piece.before or "") + piece.text for piece in pieces])):
            tokens = ids.astype(dtype)
            if piece.before is not None:
                known = self._ids(piece.before)
                is_clean_cut = tokens[: len(known)].tolist() == known
                own = [tokens[len(known) :] if is_clean_cut else np.array(self._ids(piece.text), dtype)]
            else:
                ahead = separator[:0] if piece.is_separated else separator
                starts.append(length + len(ahead))
                is_opened = tokens[: len(opening)].tolist() == self.opening
                own = [ahead, opening[:0] if is_opened else opening, tokens] if piece.text else []
            parts += own
            length += sum(map(len, own))
        return np.concatenate(parts), np.array(starts, int)


Encoder = Bytes | HuggingFace
