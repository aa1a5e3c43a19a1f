"""Reads files: file systems, container formats, encoded images and CSV."""
