"""Reads ELF and PE libraries, CUDA fatbins and wheels, without loading them."""
