"""Finding, decoding, splitting and batching data."""
