"""`Batch`: rows of tokens, as a model and its loss see them."""

import dataclasses

import jax
import jax.numpy as jnp

from workbench.lm.token_marks import ID, STARTS, UNSCORED

Array = jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Arrays of `[rows, time]`. A model's `features(batch)` reads the first three.

    Attributes:
      tokens: The ids that the model reads, with 0 where a row has ended.
      positions: Each token's position in its document.
      documents: The number of each token's document. A token attends only to those with the same number.
      targets: The id that follows each token.
      scored: Whether the prediction of that target counts in the loss.
      is_packed: Whether a row may hold several documents. If not, `documents` is 0 and `positions` counts from 0.

    Example:
      >>> features = model.features(wb.Batch.of(jnp.array([[5, 8, 2]])))
    """

    tokens: Array
    positions: Array
    documents: Array
    targets: Array
    scored: Array
    is_packed: bool = dataclasses.field(default=True, metadata={"static": True})

    @classmethod
    def of(cls, tokens: Array) -> "Batch":
        """Returns rows of one document each, to be read and not scored."""
        zeros = jnp.zeros(jnp.shape(tokens), jnp.int32)
        positions = zeros + jnp.arange(zeros.shape[-1], dtype=jnp.int32)
        return cls(jnp.asarray(tokens), positions, zeros, zeros, zeros.astype(bool), is_packed=False)


def as_batch(rows: "Batch | Array", is_packed: bool = False) -> Batch:
    """Takes a batch, or the short form in which it travels: `time + 1` ids to a row, with -1 for none.

    If it `is_packed`, the ids carry the marks of `token_marks`.
    """
    if isinstance(rows, Batch):
        return rows
    marked = jnp.maximum(rows, 0)
    ids = marked & ID if is_packed else marked
    plain = dataclasses.replace(Batch.of(ids[..., :-1]), targets=ids[..., 1:], scored=rows[..., 1:] >= 0)
    if not is_packed:
        return plain
    starts = marked[..., :-1] & STARTS > 0
    return dataclasses.replace(
        plain,
        positions=plain.positions - jax.lax.cummax(jnp.where(starts, plain.positions, 0), rows.ndim - 1),
        documents=jnp.cumsum(starts, -1, jnp.int32),
        scored=plain.scored & (marked[..., 1:] & UNSCORED == 0),
        is_packed=True,
    )
