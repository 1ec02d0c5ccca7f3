"""The cache, and the files that commands write for users."""
