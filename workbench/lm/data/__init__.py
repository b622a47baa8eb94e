"""Corpora, tokenizers, and batches as a pure function of seed and step."""
