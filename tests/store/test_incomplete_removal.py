"""A removal deletes old versions and works on a full disk, or else says that it is incomplete."""

import json
import shlex
import subprocess

import pytest

from orchestration.store.backends import s3, s3_deletion
from orchestration.store.records import Store
from tests.cluster.test_full_disk import PRIVATE_MOUNTS
from tests.store.traces import (
    build_ridge_sweep,
    find_files_containing,
    generate_grouped_table,
    populate_store,
    read_all_files,
    read_old_versions,
    run_store_command,
    write_list,
    write_table,
)
from tests.support.processes import COMMAND

pytestmark = pytest.mark.usefixtures("quick_database")
ROW = generate_grouped_table(1)["vector"][10].tobytes()


@pytest.fixture
def source(tmp_path):
    return write_table(tmp_path / "mine.parquet", generate_grouped_table(1))


@pytest.fixture
def erase_arguments(source, tmp_path):
    return ["erase", source, "--ids", write_list(tmp_path / "ids.csv", "group", "person-1-0002")]


def test_locked_version_makes_erasure_incomplete_until_it_is_released(
    versioned_bucket, source, erase_arguments
):
    populate_store(build_ridge_sweep("mine", source), versioned_bucket)
    (uri,) = [
        name
        for name in find_files_containing(read_all_files(versioned_bucket), ROW)
        if name.startswith("s3://")
    ]
    version = {
        **s3.to_object_arguments(uri),
        "VersionId": s3.get_client().head_object(**s3.to_object_arguments(uri))["VersionId"],
    }
    s3.get_client().put_object_legal_hold(**version, LegalHold={"Status": "ON"})

    code, receipt = run_store_command(versioned_bucket, *erase_arguments)

    assert (code, receipt["complete"], receipt["entries"][0]["status"]) == (1, False, "incomplete")
    assert "object lock" in receipt["not_reached"][0] and not list(s3.list_objects(uri))
    assert (
        len(find_files_containing(read_old_versions(versioned_bucket), ROW))
        == len(read_old_versions(versioned_bucket))
        == 1
    )

    s3.get_client().put_object_legal_hold(**version, LegalHold={"Status": "OFF"})
    code, receipt = run_store_command(versioned_bucket, *erase_arguments)

    assert (code, receipt["entries"][0]["status"]) == (0, "erased")
    assert not find_files_containing(read_all_files(versioned_bucket), ROW) and not read_old_versions(
        versioned_bucket
    )


def test_missing_permission_makes_erasure_incomplete(versioned_bucket, source, erase_arguments, monkeypatch):
    populate_store(build_ridge_sweep("mine", source), versioned_bucket)

    def deny(**_):
        response = {"Error": {"Code": "AccessDenied"}, "ResponseMetadata": {"HTTPStatusCode": 403}}
        raise s3.ClientError(response, "operation")

    monkeypatch.setattr(s3.get_client(), "get_bucket_versioning", deny)
    with monkeypatch.context() as patch:
        patch.setattr(s3.get_client(), "list_object_versions", deny)
        code, receipt = run_store_command(versioned_bucket, *erase_arguments)
    assert (code, receipt["entries"][0]["status"]) == (1, "incomplete")
    assert "s3:ListBucketVersions" in receipt["not_reached"][0]

    assert run_store_command(versioned_bucket, *erase_arguments)[0] == 0
    assert not find_files_containing(read_all_files(versioned_bucket), ROW)


def test_versions_of_earlier_deletes_go_in_batches_and_users_own_stay(
    versioned_bucket, s3_server, monkeypatch
):
    store = Store(versioned_bucket)
    store.create()
    for name in ("checkpoints/model/key", "data/mine.parquet"):
        for _ in range(5):
            s3.get_client().put_object(**s3.to_object_arguments(store.blobs.get_location(name)), Body=ROW)
    store.blobs.delete("checkpoints/model/key")
    monkeypatch.setattr(s3_deletion, "BATCH_SIZE", 3)
    list_versions = s3.get_client().list_object_versions
    monkeypatch.setattr(
        s3.get_client(), "list_object_versions", lambda **options: list_versions(**options, MaxKeys=2)
    )
    s3_server.requests.clear()

    code, removed = run_store_command(versioned_bucket, "rm", "removed-earlier.parquet")

    assert (code, removed["old_versions"]) == (1, 5)
    assert sum(path.endswith("?delete") for _, path in s3_server.requests) == 3  # versions, and the marker
    old_names = [
        name.partition("my store/")[2]
        for name in find_files_containing(read_old_versions(versioned_bucket), ROW)
    ]
    assert old_names == ["data/mine.parquet"] * 4


@pytest.mark.parametrize(
    "fill_disk",
    ["cat /dev/zero >disk/filler", "i=0; while touch disk/$i; do i=$((i+1)); done"],
    ids=["bytes", "inodes"],
)
def test_erasure_works_on_a_full_disk(fill_disk, source, erase_arguments, tmp_path):
    (tmp_path / "disk").mkdir()
    mount = "mount -t tmpfs -o size=32m,nr_inodes=300 none disk"
    if subprocess.run(
        ["env", *PRIVATE_MOUNTS, "sh", "-c", mount], cwd=tmp_path, capture_output=True
    ).returncode:
        pytest.skip("this system does not let a test mount a small disk of its own")
    populate_store(build_ridge_sweep("mine", source), tmp_path / "disk/store")
    (tmp_path / "disk/store").rename(tmp_path / "before")
    erase = shlex.join([*COMMAND, "store", *map(str, erase_arguments), "--store=disk/store", "--json"])
    script = f"{mount}; cp -r before disk/store; {fill_disk}; {erase}; cp -r disk/store after"

    done = subprocess.run([*PRIVATE_MOUNTS, "sh", "-c", script], cwd=tmp_path, capture_output=True, text=True)

    assert "No space left" in done.stderr and done.stdout, done.stderr
    assert json.loads(done.stdout)["complete"], done.stdout
    assert find_files_containing(read_all_files(tmp_path / "before"), ROW) and not find_files_containing(
        read_all_files(tmp_path / "after"), ROW
    )
    assert Store(tmp_path / "after").fence.pin_generation()
