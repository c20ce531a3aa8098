"""`gpuenv check`."""
