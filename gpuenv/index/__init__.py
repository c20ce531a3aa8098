"""Finds what exists on the indexes: pages, metadata, torch's builds and companions' wheels."""
