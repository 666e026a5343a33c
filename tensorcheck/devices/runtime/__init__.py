"""What every device needs at run time: compiled kernels, the layout of their records, buffers and cores."""
