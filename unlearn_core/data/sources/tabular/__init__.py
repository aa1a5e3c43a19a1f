"""Shared code for tabular formats: columns, labels, part files and vectors."""
