"""`gpuenv install`."""
