"""Decodes, resizes, normalises and augments images."""
