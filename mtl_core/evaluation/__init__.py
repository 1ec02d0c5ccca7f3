"""Evaluation of registered models on new data, and the promotion decision."""
