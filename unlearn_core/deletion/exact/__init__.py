"""Removes rows from a ridge head exactly."""
