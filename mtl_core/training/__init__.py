"""The training loop, with its data loading, defaults, loss weighting and checkpoints."""
