"""Reads, writes, imports and verifies model directories and their receipts."""
