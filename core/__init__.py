"""Pure decisions. Events, time and randomness arrive as arguments, and nothing here does I/O."""
