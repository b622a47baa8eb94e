"""The Llama-style decoder, and loading other models."""
