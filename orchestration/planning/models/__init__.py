"""Resolves a sweep's `model` section, and plans the jobs that produce its models."""
