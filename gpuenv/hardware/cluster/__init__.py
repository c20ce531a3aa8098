"""Asks other machines about themselves, through Slurm or ssh."""
