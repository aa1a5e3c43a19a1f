"""Blob stores for directories and S3, their write fence, and the node's cache."""
