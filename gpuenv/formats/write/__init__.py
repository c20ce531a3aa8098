"""Writes a plan as a lock, in each format."""
