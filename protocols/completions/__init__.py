"""Completions: the model continues a prompt."""
