"""Brings an environment to a plan, with uv or pip."""
