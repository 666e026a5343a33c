"""Other libraries: their arrays, which are read in place, and the CUDA driver that they share with us."""
