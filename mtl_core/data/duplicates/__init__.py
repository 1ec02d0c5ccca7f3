"""Duplicate and near-duplicate detection. Start at `find_duplicates`."""
