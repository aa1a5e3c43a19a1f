"""The checksum of a file, as stores and model folders record it."""

import hashlib
from pathlib import Path


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
