"""The CPU: Numba kernels that run on plain threads, without the GIL."""
