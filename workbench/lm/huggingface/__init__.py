"""Llama, Mistral, Qwen2 and Qwen3 models in Hugging Face's format. docs/models.md says what is accepted."""
