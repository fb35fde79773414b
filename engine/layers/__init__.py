"""The hand-written back ends of the forward pass."""
