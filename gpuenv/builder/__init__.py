"""Compiles a source package to a verified wheel, for the target's GPUs and torch."""
