"""The load generator and the simulator."""
