"""Collects the package's log records during a run, saves them in the store, and can print them live."""

import logging
import threading
import time
import warnings
from collections import deque
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from rich.console import Console

from orchestration.store.backends.fence import FencedError
from orchestration.store.redaction import redact_secrets
from orchestration.store.sweeps import LogFile
from unlearn_core.errors import InputError

logger = logging.getLogger(__name__)

# In characters. A log has at most about a million, which is some 4,000 jobs in full.
_MAX_ENTRY_LENGTH, _MAX_HEAD_LENGTH, _MAX_WARNINGS_LENGTH, _MAX_TAIL_LENGTH = (
    20_000,
    100_000,
    300_000,
    600_000,
)
# Each save writes the whole log, so a long one is saved less often: once a minute at its largest.
_SAVE_INTERVAL_SECONDS, _SAVED_CHARACTERS_PER_SECOND = 3, 16_000


class _LogEntry(NamedTuple):
    number: int
    text: str


class BoundedLogBuffer:
    """Retains a log's first entries, its first warnings and errors, and its last entries."""

    def __init__(self) -> None:
        self.count = 0
        """The number of entries that were added, kept or not."""
        self._pinned_entries: list[_LogEntry] = []
        self._tail_entries: deque[_LogEntry] = deque()
        self._head_length = self._warnings_length = self._tail_length = 0

    def add(self, text: str, is_warning: bool) -> None:
        if len(text) > _MAX_ENTRY_LENGTH:
            text = f"{text[: _MAX_ENTRY_LENGTH // 2]} [...] {text[-_MAX_ENTRY_LENGTH // 2 :]}"
        entry = _LogEntry(self.count, text)
        self.count += 1
        if self._head_length < _MAX_HEAD_LENGTH:
            self._pinned_entries.append(entry)
            self._head_length += len(text)
        elif is_warning and self._warnings_length < _MAX_WARNINGS_LENGTH:
            self._pinned_entries.append(entry)
            self._warnings_length += len(text)
        else:
            self._tail_entries.append(entry)
            self._tail_length += len(text)
            while self._tail_length > _MAX_TAIL_LENGTH:
                self._tail_length -= len(self._tail_entries.popleft().text)

    def to_text(self) -> str:
        lines, expected_number = [], 0
        for entry in sorted([*self._pinned_entries, *self._tail_entries]):
            if entry.number > expected_number:
                lines.append(f"[{entry.number - expected_number:,} entries are left out]\n")
            lines.append(f"{entry.text}\n")
            expected_number = entry.number + 1
        return "".join(lines)


class _RedactingFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s.%(msecs)03dZ %(levelname)-7s %(message)s", "%Y-%m-%dT%H:%M:%S")
        self.converter = time.gmtime

    def format(self, record: logging.LogRecord) -> str:
        # A file's name may hold bytes that are not UTF-8.
        return redact_secrets(super().format(record)).encode(errors="backslashreplace").decode()


class RunLogHandler(logging.Handler):
    """A context manager that handles the `orchestration` logger's records and Python's warnings.

    Nothing is stored until `start_saving` is called. If the block raises, or `failed` is set, the log's
    location is printed.

    Args:
        console: Standard error.
        verbose: Whether to print each entry there too.
    """

    def __init__(self, console: Console, verbose: bool) -> None:
        super().__init__()
        self.setFormatter(_RedactingFormatter())
        self.failed = False
        self._console, self._verbose = console, verbose
        self._buffer, self._buffer_lock = BoundedLogBuffer(), threading.Lock()
        self._file: LogFile | None = None
        self._saved_count = self._saved_size = 0
        self._exit_event = threading.Event()
        self._exit_stack = ExitStack()

    def __enter__(self) -> "RunLogHandler":
        package_logger = logging.getLogger("orchestration")
        self._exit_stack.callback(package_logger.setLevel, package_logger.level)
        self._exit_stack.callback(setattr, package_logger, "propagate", package_logger.propagate)
        self._exit_stack.callback(package_logger.removeHandler, self)
        self._exit_stack.callback(setattr, warnings, "showwarning", warnings.showwarning)
        package_logger.setLevel(logging.DEBUG)
        package_logger.propagate = False  # keeps two lines per job out of the root logger's handlers
        package_logger.addHandler(self)
        self._show_warning, warnings.showwarning = warnings.showwarning, self._log_warning
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            logger.warning("The run was interrupted.")
        elif isinstance(error, InputError):
            logger.error("The run ended on bad input: %s", error)
        elif error is not None:
            logger.error("The run ended on an error.", exc_info=error)
        self._exit_event.set()
        self._exit_stack.close()
        self.close()
        if self._file is None:
            return
        try:
            self._save()
        except FencedError:
            pass  # the log may quote erased data
        except OSError as save_error:
            self._console.out(
                f"The log could not be saved to {self._file.location}: {save_error}", highlight=False
            )
        else:
            if error is not None or self.failed:
                self._console.out(f"The log of this run is {self._file.location}", highlight=False)

    def start_saving(self, file: LogFile) -> None:
        """Saves the log to `file` now and then periodically, so that a killed run also leaves a log."""
        self._file = file
        self._save()
        thread = threading.Thread(target=self._run_save_loop, name="log", daemon=True)
        thread.start()
        self._exit_stack.callback(thread.join)

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        with self._buffer_lock:
            self._buffer.add(text, is_warning=record.levelno >= logging.WARNING)
        if self._verbose:
            self._console.out(text, highlight=False)

    def _log_warning(
        self, message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any
    ) -> None:
        logger.warning("%s: %s", category.__name__, message)
        self._show_warning(message, category, *args, **kwargs)

    def _run_save_loop(self) -> None:
        while not self._exit_event.wait(
            max(_SAVE_INTERVAL_SECONDS, self._saved_size / _SAVED_CHARACTERS_PER_SECOND)
        ):
            with suppress(OSError):
                self._save()

    def _save(self) -> None:
        with self._buffer_lock:
            count, text = self._buffer.count, self._buffer.to_text()
        if self._file and count != self._saved_count:
            self._file.write(text)
            self._saved_count, self._saved_size = count, len(text)
