"""Temporary directories that hold data or weights, and so must not outlive the process that made them.

A cleanup process deletes each one as soon as its parent is killed. For when both die, as in a power failure,
each is also registered in the node's cache, where the next command finds it.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Protocol

from unlearn_core.permissions import create_private_directory

_DELETING_SUFFIX = ".deleting"
_CLEANUP_SCRIPT = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"


class WriteGuard(Protocol):
    """The origin of the data that this process works on, which can revoke the right to publish copies."""

    location: str

    def check(self) -> None:
        """Raises `OSError` if nothing may be published any more."""


active_guards: list[WriteGuard] = []
"""The guards to check before a temporary file or directory is renamed into place, in any thread."""


def get_cache_root() -> Path:
    return Path(os.environ.get("UNLEARN_CACHE_DIR") or "~/.cache/unlearn-sweep").expanduser().absolute()


def create_request_directory() -> AbstractContextManager[Path]:
    """Yields a private directory for copies of the data, which is deleted even if the process is killed."""
    root = get_cache_root() / "requests"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    return create_temporary_directory(root)


def check_guards() -> None:
    for guard in tuple(active_guards):
        guard.check()


@contextmanager
def create_temporary_directory(parent: Path, prefix: str = "") -> Iterator[Path]:
    """Yields a new private directory in `parent`, and deletes it afterwards unless it has been renamed."""
    for abandoned in find_abandoned_directories():
        with suppress(OSError):
            delete_directory(abandoned)
    path = parent.absolute() / f"{prefix}{uuid.uuid4().hex[:16]}"
    command = [sys.executable, "-I", "-S", "-c", _CLEANUP_SCRIPT, str(path)]
    with ExitStack() as stack:
        with suppress(OSError):  # a command that needs no cache also works with a read-only home directory
            stack.enter_context(_register_directory(path))
        cleanup_process = stack.enter_context(
            subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        )
        stack.callback(cleanup_process.kill)  # a forked child may still hold the pipe open
        stack.callback(shutil.rmtree, path, ignore_errors=True)
        create_private_directory(path)
        yield path


def find_abandoned_directories(guard_location: str | None = None) -> list[Path]:
    """Returns this node's temporary directories whose process has ended.

    Args:
        guard_location: Also return those of live processes that are under the guard with this `location`.
    """
    # Earlier releases registered nothing, and locked a file in each request's directory.
    paths = [lock.parent for lock in get_cache_root().glob("requests/*/in-use") if not _is_locked(lock)]
    for entry in get_cache_root().glob("temporary/*"):
        with suppress(OSError, ValueError):  # it is being written, or has just been deleted
            name, guard_locations = json.loads(entry.read_bytes())
            is_live = _is_locked(entry)
            existing = [path for path in (Path(name), Path(name + _DELETING_SUFFIX)) if path.exists()]
            if not is_live or guard_location in guard_locations:
                paths += existing
            if not is_live and not existing and Path(name).parent.exists():
                entry.unlink()
    return paths


def delete_directory(path: Path) -> None:
    """Deletes a temporary directory. It is renamed first, so that a live owner cannot publish part of it."""
    with suppress(FileNotFoundError):
        if not path.name.endswith(_DELETING_SUFFIX):
            path = path.rename(f"{path}{_DELETING_SUFFIX}")
        shutil.rmtree(path)


@contextmanager
def _register_directory(path: Path) -> Iterator[None]:
    """Writes a registry entry for `path`, which is locked for as long as this process lives."""
    registry = get_cache_root() / "temporary"
    registry.mkdir(mode=0o700, parents=True, exist_ok=True)
    entry = registry / uuid.uuid4().hex
    with entry.open("xb", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(json.dumps([str(path), [guard.location for guard in active_guards]]).encode())
            yield
        finally:
            entry.unlink(missing_ok=True)


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return True
    return False
