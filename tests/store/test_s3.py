import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from botocore.exceptions import EndpointConnectionError

from orchestration.store.backends import s3
from orchestration.store.backends.node_cache import NodeCache
from orchestration.store.records import Store
from tests.support.processes import run_unlearn_process, write_sweep_file
from tests.support.sweeps import run_sweep_in_process, strip_timings
from unlearn_core import InputError


def test_listing_is_paginated(bucket):
    blobs = Store(bucket).blobs
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: blobs.write(f"many/{index:04}", b""), range(1001)))
    assert len(list(blobs.list_sizes("many"))) == 1001


def test_listing_resumes_at_failed_page(bucket, monkeypatch):
    blobs = Store(bucket).blobs
    for name in "abc":
        blobs.write(name, b"")
    list_objects, tokens = s3.get_client().list_objects_v2, []

    def fail_second_request(**arguments):
        tokens.append(arguments.get("ContinuationToken"))
        if len(tokens) == 2:
            raise EndpointConnectionError(endpoint_url="")
        return list_objects(**arguments, MaxKeys=1)

    monkeypatch.setattr(s3.get_client(), "list_objects_v2", fail_second_request)
    assert [entry["Key"][-1] for entry in s3.list_objects(f"{bucket}/")] == list("abc")
    assert tokens[1] == tokens[2] is not None


def test_truncated_listing_without_token_raises(bucket, monkeypatch):
    monkeypatch.setattr(s3.get_client(), "list_objects_v2", lambda **_: {"IsTruncated": True})
    with pytest.raises(OSError, match="truncated ListObjectsV2"):
        list(s3.list_objects(bucket))


def test_large_file_uses_multipart_upload(bucket):
    Store(bucket).put("kind/key", {}, {}, {"x": torch.zeros(5_000_000)})
    (stored,) = s3.list_objects(f"{bucket}/tensors/")
    assert stored["ETag"].strip('"').endswith("-3")


def test_corrupt_cached_copy_is_refetched(bucket):
    store = Store(bucket)
    store.put("kind/key", {}, {}, {"x": torch.ones(4)})
    store.blobs.fetch(store.get_record("kind/key")["tensors"]["name"]).write_bytes(b"rot")
    assert store.load_tensors("kind/key")["x"].tolist() == [1] * 4


def test_cache_downloads_once_and_evicts_lru(monkeypatch):
    monkeypatch.setenv("UNLEARN_CACHE_GB", "2.5e-6")
    downloads = []

    def fetch_cached(uri):
        return NodeCache().get(
            uri, lambda temporary_path: downloads.append(uri) or temporary_path.write_bytes(bytes(1000))
        )

    with ThreadPoolExecutor(4) as pool:
        (first,) = set(pool.map(fetch_cached, "aaaa"))
    os.utime(fetch_cached("b"), (1, 1))
    for uri in "cab":
        fetch_cached(uri)
    assert downloads == list("abcb")
    assert sum(path.stat().st_size for path in first.parent.iterdir()) == 2000
    assert Path(os.environ["UNLEARN_CACHE_DIR"], "s3").stat().st_mode & 0o077 == 0


def test_missing_bucket_and_inline_credentials_are_rejected(s3_server):
    with pytest.raises(InputError, match="the bucket does not exist"):
        Store("s3://absent/store").check()
    with pytest.raises(InputError) as error:
        Store("s3://key:hunter2@tests/store")
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        pytest.param(
            {"AWS_SECRET_ACCESS_KEY": "hunter2"},
            "the credentials are wrong",
            marks=pytest.mark.skipif(not shutil.which("minio"), reason="moto accepts any credentials"),
        ),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "Unable to locate credentials"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:9"}, "Could not connect"),
    ],
)
def test_unreachable_store_exits_2_with_cause(bucket, sweep, tmp_path, environment, cause):
    process = run_unlearn_process(
        "run",
        write_sweep_file(tmp_path / "sweep.yaml", sweep),
        "--store",
        bucket,
        env={**os.environ, **environment},
    )
    assert process.returncode == 2
    assert cause in process.stderr and "Traceback" not in process.stderr and "hunter2" not in process.stderr


@pytest.mark.cluster
def test_sweep_tolerates_twenty_second_outage(bucket, s3_server, sweep, tmp_path):
    run_sweep_in_process(sweep, bucket, stop_after=12)
    s3_server.open = False
    with pytest.raises(OSError, match="S3 failed"):
        s3.check_connection(bucket)
    threading.Timer(20, setattr, (s3_server, "open", True)).start()
    assert strip_timings(run_sweep_in_process(sweep, bucket).rows) == strip_timings(
        run_sweep_in_process(sweep, tmp_path).rows
    )
