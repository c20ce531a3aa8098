"""Reads and writes requirements, pylock, pyproject and conda files."""
