"""Hyperparameter search, selection and final runs, replayed against the store."""
