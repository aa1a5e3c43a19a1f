"""Opens a sweep's data, and caches its digests and scans."""
