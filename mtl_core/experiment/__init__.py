"""A training run: its plan, its resources in one process, its logging and its lifecycle."""
