"""Process-level support for every layer: progress, timeouts, formatting and results."""
