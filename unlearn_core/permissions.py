"""Creates directories for users' data, or models trained on it, with restricted permissions."""

import os
import stat
from pathlib import Path


def create_private_directory(path: Path) -> None:
    """Creates `path` with mode 0o700, unless its parent is configured for sharing.

    A parent is configured for sharing if it has the set-group-id bit or a default access control list. The
    new directory then gets the default permissions. An existing directory is not changed.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    path.mkdir(mode=0o777 if is_shared(path.parent) else 0o700, exist_ok=True)


def is_shared(directory: Path) -> bool:
    """Returns whether new entries of `directory` inherit its group or access control list."""
    if directory.stat().st_mode & stat.S_ISGID:
        return True
    return hasattr(os, "listxattr") and "system.posix_acl_default" in _list_extended_attributes(directory)


def _list_extended_attributes(directory: Path) -> list[str]:
    try:
        return os.listxattr(directory)
    except OSError:  # the file system has no extended attributes
        return []
