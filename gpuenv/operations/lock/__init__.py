"""`gpuenv lock`."""
