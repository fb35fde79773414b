"""The worker: it claims jobs by share, drives an engine and publishes the output."""
