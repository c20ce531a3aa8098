"""HTTP: requests, range requests and downloads."""
