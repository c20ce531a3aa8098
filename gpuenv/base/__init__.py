"""Plumbing that every other package may use: errors, text, files, locks, the cache and subprocesses."""
