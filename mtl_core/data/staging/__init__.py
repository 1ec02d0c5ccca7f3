"""Staging: archives, Parquet files, object stores and in-memory tables become local files in the cache."""
