"""Loads a checkpoint, and picks the back end that runs it."""
