"""A folder with every file of a plan, for machines that have no network."""
