"""Settings from options, variables, gpuenv.toml, and the user's pip and uv configuration."""
