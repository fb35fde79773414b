"""`make chaos`: clients work on through faults, and a checker reads what they saw."""
