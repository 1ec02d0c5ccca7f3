"""Active learning: the unlabelled pool, the selection from it, and the batch that a user fills in."""
