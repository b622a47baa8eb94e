"""A run's batch on the host, for a person to check what is scored."""

import dataclasses
import html
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from workbench.lm.token_marks import ID, STARTS, UNSCORED

SHOWN_ROWS = 4
_SCORED_STYLE = "background: #56B4E9; color: black"


@dataclasses.dataclass(frozen=True, repr=False)
class ShownBatch:
    """Arrays of `[rows, context + 1]`. It prints its first rows as text, and `wb.show` draws them all.

    Attributes:
      tokens: The ids, and -1 for padding.
      scored: Whether predicting the token counts in the loss.
      documents: The number of each token's document in its row. A token attends only to its own.
      spell: Turns ids into text.
    """

    tokens: np.ndarray
    scored: np.ndarray
    documents: np.ndarray
    spell: Callable[[Sequence[int]], str]

    @classmethod
    def of(cls, rows: np.ndarray, is_packed: bool, spell: Callable[[Sequence[int]], str]) -> "ShownBatch":
        is_token = rows >= 0
        marks = np.where(is_token & is_packed, rows & ~ID, 0)
        is_later = np.arange(rows.shape[1]) > 0
        documents = np.cumsum((marks & STARTS > 0) & is_later, axis=1)
        return cls(rows - marks, is_token & is_later & (marks & UNSCORED == 0), documents, spell)

    @property
    def summary(self) -> str:
        return f"{self.scored.mean():.0%} of the tokens are scored, and {(self.tokens < 0).mean():.0%} are padding"

    def _documents(self, mark: Callable[[str, bool], str]) -> Iterator[tuple[str, str]]:
        """Yields a heading and a text for each document of the first rows."""
        for row in range(min(len(self.tokens), SHOWN_ROWS)):
            for document in np.unique(self.documents[row]):
                own = (self.documents[row] == document) & (self.tokens[row] >= 0)
                runs = itertools.groupby(zip(self.tokens[row, own].tolist(), self.scored[row, own]), lambda at: at[1])
                texts = (mark(self.spell([token for token, _ in run]), is_scored) for is_scored, run in runs)
                yield f"Row {row}, document {document}", "".join(texts)

    def __repr__(self) -> str:
        documents = self._documents(lambda text, is_scored: f"⟦{text}⟧" if is_scored else text)
        lines = (f"{heading}:\n{text}" for heading, text in documents)
        return "\n\n".join([f"{self.summary}. Scored text stands in ⟦ ⟧.", *lines])

    def _repr_html_(self) -> str:
        def mark(text: str, is_scored: bool) -> str:
            return f'<mark style="{_SCORED_STYLE}">{html.escape(text)}</mark>' if is_scored else html.escape(text)

        blocks = (
            f'<b>{heading}</b><pre style="white-space: pre-wrap">{text}</pre>'
            for heading, text in self._documents(mark)
        )
        heading = f"<p>{self.summary}. Scored text is marked.</p>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{heading}{"".join(blocks)}</div>'
