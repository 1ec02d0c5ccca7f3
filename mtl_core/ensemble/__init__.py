"""Fitted models: ensemble selection, and the refit on more rows."""
