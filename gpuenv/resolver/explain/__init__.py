"""Puts a resolution into words: conflicts, hints and warnings."""
