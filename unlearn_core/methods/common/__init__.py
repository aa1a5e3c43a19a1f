"""Losses, gradients, noise and base classes that several methods share."""
