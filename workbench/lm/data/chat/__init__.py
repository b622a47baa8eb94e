"""Conversations, and prompts with completions: examples that are packed whole, and scored only in part."""
