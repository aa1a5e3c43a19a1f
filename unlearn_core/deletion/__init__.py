"""Applies deletion requests to model directories, and audits the results."""
