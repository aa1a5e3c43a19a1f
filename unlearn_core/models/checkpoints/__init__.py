"""Reads a user's checkpoint safely, and records its format."""
