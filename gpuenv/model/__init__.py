"""The values that packages pass to each other: targets, requirements, plans, files and binaries."""
