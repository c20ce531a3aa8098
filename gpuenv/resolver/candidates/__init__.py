"""Lists the builds and releases that could be chosen, and judges each against the target."""
