"""A temporary directory does not outlive its process, however that ends."""

import os
import signal
import sys
from pathlib import Path

import pytest

from tests.support.processes import MonitoredProcess, wait_until
from unlearn_core.temporary_directories import create_temporary_directory, find_abandoned_directories

_OWNER_SCRIPT = """
import time
from unlearn_core.temporary_directories import create_request_directory as scratch_folder

with scratch_folder() as path:
    (path / "rows").write_text("private")
    print(path, flush=True)
    time.sleep(600)
"""


@pytest.fixture
def owner(tmp_path):
    with MonitoredProcess([sys.executable, "-c", _OWNER_SCRIPT], tmp_path) as process:
        process.wait_until(lambda: process.stdout.endswith("\n"))
        yield process


def test_directory_is_deleted_when_its_process_group_is_killed(owner):
    path = Path(owner.stdout.strip())
    assert (path / "rows").exists()

    os.killpg(owner.process.pid, signal.SIGKILL)

    wait_until(lambda: not path.exists(), timeout_seconds=60)


def test_next_command_deletes_directory_if_cleanup_process_was_killed_too(owner, tmp_path):
    path = Path(owner.stdout.strip())
    with create_temporary_directory(tmp_path):
        assert path.exists()
    for process in (*owner.process.children(), owner.process):
        process.kill()
    owner.process.wait()
    assert find_abandoned_directories() == [path]

    with create_temporary_directory(tmp_path):
        assert not list(path.parent.iterdir())


def test_unwritable_cache_does_not_prevent_temporary_directory(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("UNLEARN_CACHE_DIR", str(tmp_path / "file/cache"))
    with create_temporary_directory(tmp_path) as path:
        assert path.is_dir()
    assert not path.exists()
