"""The engine's own process, and the worker's handle on it."""
