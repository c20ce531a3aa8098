"""Finds or fetches the compilers and libraries that a build needs."""
