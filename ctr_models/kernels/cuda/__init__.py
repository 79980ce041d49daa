"""Triton kernels. Import them lazily: Triton is not installed on every platform."""
