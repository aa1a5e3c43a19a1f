"""Decoding in worker processes gives what decoding in one thread does."""

import fcntl
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests.data.test_image_tables import PIXELS, read_source
from tests.support.image_tables import (
    ImageRecord,
    encode_array,
    write_image_directory,
    write_parquet_parts,
    write_tar_shards,
)
from unlearn_core.data.io.process_pool import ProcessCall, close_process_pool
from unlearn_core.errors import InputError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")


@pytest.fixture(autouse=True)
def two_processes(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("unlearn_core.data.io.process_pool.count_usable_cpus", lambda: 2)
    yield
    close_process_pool()


def get_process_id(content, name):
    return os.getpid()


def exit_in_worker(parent_id):
    return "parent" if os.getpid() == parent_id else os._exit(1)


@pytest.mark.parametrize(
    "write",
    [
        write_image_directory,
        write_tar_shards,
        partial(write_tar_shards, suffix=".tar.gz"),
        write_parquet_parts,
    ],
)
def test_workers_decode_as_one_thread_does(write, tmp_path, monkeypatch):
    generator = np.random.default_rng(0)
    rows = [
        ImageRecord(
            f"k{row:02}",
            encode_array(generator.integers(0, 256, (4 + row % 9, 4, 3), np.uint8)),
            row % 2,
            "train",
        )
        for row in range(50)
    ]
    rows[7] = rows[7]._replace(content=b"not an image")
    samples = read_source(write(tmp_path, rows)).train
    all_images = samples.reader.select_rows(generator.permutation(samples.rows))
    expected_errors = all_images.find_unreadable()
    images = all_images.select_rows(np.setdiff1d(np.arange(50), list(expected_errors)))
    expected, expected_digest = images.read(PIXELS)
    assert {result.value for result in images.map_files(get_process_id)} == {os.getpid()}

    monkeypatch.setattr("unlearn_core.data.io.encoded_images._MIN_PROCESS_POOL_BYTES", 0)
    monkeypatch.setattr(
        "unlearn_core.data.io.encoded_images._MAX_CHUNK_ROWS", 1 + 2 * (write is not write_tar_shards)
    )
    assert os.getpid() not in {result.value for result in images.map_files(get_process_id)}
    actual, digest = images.read(PIXELS)
    assert np.array_equal(actual, expected) and digest == expected_digest
    assert all_images.find_unreadable() == expected_errors and len(expected_errors) == 1
    with pytest.raises(InputError, match="k07"):
        all_images.read(PIXELS)


def test_call_is_repeated_in_parent_after_failure():
    assert ProcessCall(partial(exit_in_worker, os.getpid())).wait_for_result() == "parent"
    assert ProcessCall(os.getpid).wait_for_result() != os.getpid()
    with pytest.raises(FileNotFoundError):
        ProcessCall(Path("no such file").read_bytes).wait_for_result()


def test_workers_follow_working_directory(tmp_path, monkeypatch):
    ProcessCall(os.getcwd).wait_for_result()
    monkeypatch.chdir(tmp_path)
    assert ProcessCall(os.getcwd).wait_for_result() == str(tmp_path)


def test_workers_hold_no_lock_of_parent(tmp_path):
    with (tmp_path / "lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        process_ids = {ProcessCall(os.getpid).wait_for_result() for _ in range(2)}
    assert len(process_ids - {os.getpid()}) == 2
    with (tmp_path / "lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
