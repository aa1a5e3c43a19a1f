"""The context that every benchmark receives, and timers for functions and subprocesses."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unlearn_core.hardware import get_synchronized_time

BenchmarkResults = Iterator[dict[str, Any]]


@dataclass(frozen=True)
class BenchmarkContext:
    cifar10: Path | None
    imagenet: Path | None
    kept: Path
    """A cache directory that persists between runs."""
    scratch: Path
    seeds: int = 5
    """How many seeds a search is repeated with."""


@dataclass(frozen=True)
class TimedProcess:
    began: float
    """The start as a Unix time, for comparison with modification times."""
    seconds: float
    peak_bytes: int
    """Resident memory of the command's own process."""
    stdout: str

    @property
    def json(self) -> Any:
        return json.loads(self.stdout.splitlines()[-1])


def time_call[T](function: Callable[..., T], *arguments: Any, **keywords: Any) -> tuple[T, float]:
    start_time = get_synchronized_time()
    return function(*arguments, **keywords), get_synchronized_time() - start_time


def run_python(
    *arguments: object, tree: Path | None = None, exit_codes: tuple[int, ...] = (0,)
) -> TimedProcess:
    """Times a new interpreter from its start to its exit. With `tree`, it imports the project from there."""
    env = {**os.environ, "PYTHONPATH": str(tree)} if tree else None
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time, peak_bytes = time.time(), 0
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)], stdout=stdout, stderr=stderr, cwd=tree, env=env
        )
        while process.poll() is None:
            with suppress(OSError, IndexError):  # there is no such figure outside Linux, or after the exit
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak_bytes = 1024 * int(status.split("VmHWM:")[1].split()[0])
            time.sleep(0.02)
        seconds = time.time() - start_time
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode not in exit_codes:
            raise RuntimeError(f"{arguments} failed:\n{stdout.read()[-2000:]}{stderr.read()[-4000:]}")
        return TimedProcess(start_time, seconds, peak_bytes, stdout.read())


def run_command(*arguments: object) -> TimedProcess:
    return run_python("-m", "orchestration", *arguments)


def run_verdict_command(*arguments: object) -> TimedProcess:
    """Times a command that gives a verdict as JSON, and exits with 1 if that is not a pass."""
    return run_python("-m", "orchestration", *arguments, "--json", exit_codes=(0, 1))


def run_sweep_command(
    command: str, sweep: dict[str, Any], store: Path, tree: Path | None = None
) -> TimedProcess:
    (file := store.with_suffix(".yaml")).write_text(json.dumps(sweep))
    return run_python("-m", "orchestration", command, file, "--store", store, "--json", tree=tree)
