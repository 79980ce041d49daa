"""Numba kernels for fp32 CPU tensors. They do no bounds checking, and are compiled on first use and then cached."""
