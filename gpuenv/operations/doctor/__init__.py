"""`gpuenv doctor`."""
