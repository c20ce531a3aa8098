"""Loaders of the tables that ship in `index_cache/`."""
