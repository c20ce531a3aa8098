"""Detects the machine that gpuenv runs on."""
