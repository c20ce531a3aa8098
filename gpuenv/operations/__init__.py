"""One function for each command. `cli` and `api` only parse, call it and present the result."""
