"""A native forward pass for Llama-shaped models on the CPU."""
