"""Resolve a request for a target into a plan, or explain why there is none."""
