"""What every device needs at run time: compiled kernels, buffers and threads."""
