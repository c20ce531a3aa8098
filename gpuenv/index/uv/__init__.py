"""Resolves ordinary packages with `uv pip compile`, and reads what uv prints."""
