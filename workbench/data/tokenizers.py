"""Text to token ids and back."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from workbench.errors import WorkbenchError


class Tokenizer(Protocol):
    size: int

    def encode(self, text: str) -> np.ndarray: ...
    def decode(self, tokens: Sequence[int]) -> str: ...


class Bytes:
    """One token per byte of UTF-8."""

    size = 256

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")


class Characters:
    """One token per character of a sorted alphabet."""

    def __init__(self, alphabet: str):
        self.alphabet, self.size = alphabet, len(alphabet)

    def encode(self, text: str) -> np.ndarray:
        if unknown := set(text) - set(self.alphabet):
            raise WorkbenchError(f"The run's corpus has no {min(unknown)!r}, so there is no token for it.")
        known, points = (np.frombuffer(string.encode("utf-32-le"), "<u4") for string in (self.alphabet, text))
        return np.searchsorted(known, points).astype(np.min_scalar_type(self.size))

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self.alphabet[token] for token in tokens)


class Pretrained:
    """A Hugging Face `tokenizer.json`."""

    def __init__(self, path: Path):
        import tokenizers

        try:
            described = tokenizers.Tokenizer.from_file(path)
            described.padding = described.truncation = None  # a corpus is one long text
            self._tokenizer = described.compile()
        except ValueError as error:
            raise WorkbenchError(f"The pretrained model's tokenizer.json cannot be used: {error}") from None
        self.size = self._tokenizer.get_vocab_size()

    def encode(self, text: str) -> np.ndarray:
        return np.asarray(self._tokenizer.encode(text).ids, np.uint32)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens))
