"""Triton kernels and CUDA graphs. Tested under Triton's interpreter; never yet run on a GPU."""
