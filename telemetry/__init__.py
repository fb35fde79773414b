"""Metrics, traces and job logs. None of them holds a prompt or a key."""
