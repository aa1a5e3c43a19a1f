"""The store holds immutable records, their tensors, and each sweep's own files, on disk or on S3."""
