"""The CPU's kernels. Importing them imports Numba, so they are loaded only to compile."""

from tensorcheck.devices.cpu.kernels import intrinsics as intrinsics  # registers this device's overloads
