"""The stage before a search that selects the backbone and the image size, so that a model has one trunk."""
