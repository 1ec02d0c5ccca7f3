"""Hyperparameter search: the search space, the Optuna study, pruning and model selection."""
