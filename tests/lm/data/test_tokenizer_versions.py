"""A file that tokenizers 1.0 has saved gives the same ids once it is rewritten in the older format."""

import json

import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from workbench.lm.data import corpus
from workbench.lm.data.text.tokenizer_versions import in_old_format, load


@pytest.mark.system
@pytest.mark.skipif(tokenizers.__version__.startswith("0."), reason="only tokenizers 1.0 writes the new format")
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M"])
def test_published_tokenizers(name):
    saved = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")).to_str()
    rewritten = in_old_format(saved)
    assert [json.loads(text)["version"] for text in (saved, rewritten)] == ["2.0", "1.0"]
    text = corpus.standard_library()[:20_000] + " é 模型 🙂"
    assert load(rewritten).encode(text).ids == load(saved).encode(text).ids
