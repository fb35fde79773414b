"""Wires the parts into a running API replica or worker."""
