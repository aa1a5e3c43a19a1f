"""Stops a process that opened a store before an erasure from writing to it afterwards.

The blob `generation` is empty while an erasure runs, and holds a new random token after it. Every write has
three steps: stage it (a temporary file or multipart upload), check the generation, and commit it atomically.
An erasure changes the generation, cancels all staged writes, and only then reads the store. So a write was
either committed in time to be read, or staged in time to be cancelled, or it fails the check.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from unlearn_core.temporary_directories import active_guards

GENERATION_BLOB = "generation"
ERASING = ""
"""The generation while an erasure runs."""
_INITIAL_GENERATION = "initial"


class FencedError(OSError):
    """An erasure has revoked this process's right to write."""


class Fence:
    """Compares a store's generation with the one that this process began in.

    Args:
        location: The store's path or URI.
        read_blob: Returns the content of one of the store's blobs, or None if it is missing.
    """

    def __init__(self, location: str, read_blob: Callable[[str], bytes | None]) -> None:
        self.location, self._read_blob = location, read_blob
        self.generation: str | None = None
        """The generation that this process began in. `pin_generation` or `check` sets it if None."""
        self.is_eraser = False

    def read_generation(self) -> str:
        content = self._read_blob(GENERATION_BLOB)
        return _INITIAL_GENERATION if content is None else content.decode(errors="replace")

    def pin_generation(self) -> str:
        """Returns `generation`, after setting it to the store's current one if it is None."""
        if self.generation is None:
            self.generation = self.read_generation()
        return self.generation

    def check(self) -> None:
        """Raises `FencedError` if an erasure has begun since `generation` was set, or was running then."""
        current = self.read_generation()
        if self.generation is None:
            self.generation = current
        if current == ERASING and not self.is_eraser:
            raise FencedError(
                f"`unlearn store erase` or `rm` has begun in {self.location} and not finished; wait for it, "
                "or run it again if it was interrupted"
            )
        if current != self.generation:
            raise FencedError(
                f"`unlearn store erase` or `rm` ran in {self.location} after this command began, so its "
                "work was discarded; run it again"
            )

    @contextmanager
    def guard_local_files(self) -> Iterator[None]:
        """Extends the fence to the node's cache and to model directories.

        An erasure deletes files that this process is using, so `FencedError` replaces any other error.
        """
        self.pin_generation()
        active_guards.append(self)
        try:
            yield
        except FencedError:
            raise
        except Exception:
            self.raise_if_fenced()
            raise
        finally:
            active_guards.remove(self)

    def raise_if_fenced(self) -> None:
        """Does what `check` does, but ignores a failure to read the generation."""
        try:
            self.check()
        except FencedError:
            raise
        except OSError:
            pass
