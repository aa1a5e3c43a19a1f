"""Deletes data, and everything derived from it, from the store, the node's cache and MLflow."""
