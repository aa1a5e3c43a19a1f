"""Finds the shards, records and cached files that a removal must delete."""
