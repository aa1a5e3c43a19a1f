"""Unpacks the archives that earlier releases wrote. tests/released/README.md lists their content."""

import tarfile
from pathlib import Path

ARCHIVE = Path(__file__).parents[1] / "released" / "format-1.tar.xz"
SECOND_ARCHIVE = ARCHIVE.with_name("f2a8ba3.tar.xz")
SWEEPS = ("vectors", "users", "images", "tuned", "checkpoint")


def unpack_released(output_directory: Path) -> Path:
    """Unpacks a copy, and returns the directory that holds `store/`, `models/` and `NAME.yaml`."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(output_directory, filter="data")
    return output_directory / "example"


def unpack_second_release(output_directory: Path) -> Path:
    """Unpacks what commit f2a8ba3 wrote, and returns the directory that holds `store/` and `models/`."""
    with tarfile.open(SECOND_ARCHIVE) as archive:
        archive.extractall(output_directory, filter="data")
    return output_directory / "second"
