"""NVIDIA GPUs: Numba CUDA kernels, launched through the driver."""
