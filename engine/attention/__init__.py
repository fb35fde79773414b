"""Attention over the paged KV cache, in torch and in Triton."""
