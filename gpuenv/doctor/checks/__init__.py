"""The checks. Each takes a `CheckContext`, and yields problems and warnings."""
