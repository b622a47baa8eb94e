"""Packed documents must give the gradients that they give alone, each in a row of its own."""

import functools

import jax
import numpy as np
import pytest
from chats import documents_of
from corpus_files import EOS, create, json_lines, write, write_tokenizer
from gradients import assert_close, on_mesh

import workbench as wb
from workbench.lm.token_marks import STARTS, UNSCORED

LENGTHS = [(33,), (5, 28), (16, 17), (17, 2, 14), (8, 8, 8), (2, 30), (15, 3, 15), (9,)]
DOCUMENTS = [[np.random.default_rng(n).integers(256, size=n, dtype=np.int32) for n in row] for row in LENGTHS]


def gradients_of(rows, sizes, **overrides):
    model, *_ = on_mesh(sizes, train__batch_size=len(rows), **overrides)
    _, state, _ = on_mesh(sizes, **overrides)
    padded = np.stack([np.pad(row, (0, 33 - len(row)), constant_values=-1) for row in rows])
    placed = model.rows.place(lambda numbers: np.where(numbers[..., None] >= 0, padded[numbers], -1))
    return jax.device_get(jax.jit(model.gradients)(jax.device_put(state, model.shardings), placed)[:2])


@functools.cache
def alone(window):
    return gradients_of([each for row in DOCUMENTS for each in row], "data=1", model__sliding_window=window)


@pytest.mark.parametrize(
    "sizes, attention, window",
    [
        ("fsdp=3", "plain", None),
        ("data=1", "blockwise", 6),
        ("fsdp=2,context=4", "auto", None),
        ("context=2,tensor=2", "auto", 6),
        ("stage=2", "auto", None),
    ],
)
def test_packed_documents_do_not_see_one_another(sizes, attention, window):
    rows = [np.concatenate([[each[0] | STARTS | UNSCORED, *each[1:]] for each in row]) for row in DOCUMENTS]
    settings = {"model__attention": attention, "model__sliding_window": window, "train__microbatches": 2}
    assert_close(gradients_of(rows, sizes, data__mask_documents=True, **settings), alone(window))


@pytest.mark.parametrize("kind", ["bytes", "tokenizer", "token file"])
def test_documents_start_where_the_records_do(tmp_path, kind):
    texts = [letter * (3 + at % 7) for at, letter in enumerate("abcdefghij" * 9)]
    path, data = write(tmp_path / "a.jsonl", json_lines(texts)), {}
    if kind == "tokenizer":
        data = {"tokenizer": write_tokenizer(tmp_path / "tokenizer", tokenizer_config={"eos_token": "<stop>"})}
    if kind == "token file":
        path, data = tmp_path / "a.npy", {"end_token": EOS}
        np.save(path, [token for text in texts for token in (*text.encode(), EOS)])
        with pytest.raises(wb.WorkbenchError, match="Set data.end_token"):
            create(tmp_path / "refused", path, mask_documents=True)
    masked = create(tmp_path / "masked", path, mask_documents=True, **data).batch(1)
    np.testing.assert_array_equal(masked.tokens, create(tmp_path / "plain", path, **data).batch(1).tokens)
    ends = {EOS, ord("\n")}
    documents = [tokens for tokens, _ in documents_of(masked)]
    assert all(len(set(tokens) - ends) <= 1 and not ends & set(tokens[:-1]) for tokens in documents)
    assert len(documents) == len(masked.tokens) + np.isin(masked.tokens[:, :-1], list(ends)).sum()
