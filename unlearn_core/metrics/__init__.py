"""Metrics of forgetting and of retained accuracy."""
