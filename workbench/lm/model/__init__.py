"""The Llama-style decoder, and the interface that it shares with users' models."""
