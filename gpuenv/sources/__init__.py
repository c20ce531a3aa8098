"""Source packages: fetches sdists, git repositories and folders, and reads their metadata."""
