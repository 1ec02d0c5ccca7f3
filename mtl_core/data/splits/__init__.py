"""Train, validation and test splits that never separate related images. Start at `assign_splits`."""
