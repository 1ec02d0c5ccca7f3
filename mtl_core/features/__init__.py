"""Feature extraction with a frozen trunk, and the feature cache."""
