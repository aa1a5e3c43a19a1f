"""`store rm` deletes everything derived from one data source, and nothing else."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient
from mlflow.entities import ViewType
from safetensors.numpy import load_file

from orchestration.commands.erase.targets import remove_target
from orchestration.store.backends import s3
from orchestration.store.backends.blobs import LocalBlobStore
from orchestration.store.backends.node_cache import NodeCache
from orchestration.store.checkpoints import BlobCheckpointStore
from orchestration.store.heartbeats import Heartbeat
from orchestration.store.inventory import StoreInventory
from orchestration.store.records import Store
from orchestration.store.sweeps import SweepDirectory
from orchestration.tracking.destinations import describe_model_copies
from tests.store.traces import (
    build_ridge_sweep,
    can_export,
    extract_weight_signatures,
    find_files_containing,
    generate_grouped_table,
    populate_store,
    read_all_files,
    read_old_versions,
    run_store_command,
    write_list,
    write_table,
)
from tests.support import servers
from tests.support.processes import find_free_port
from tests.support.released import unpack_released
from tests.support.sweeps import run_sweep_in_process
from unlearn_core import InputError
from unlearn_core.training.checkpointer import TrainingCheckpoint

pytestmark = pytest.mark.usefixtures("quick_database")


def upload_file(path, uri):
    s3.get_client().upload_file(Filename=str(path), **s3.to_object_arguments(uri))
    return uri


def list_run_ids(uri):
    client = MlflowClient(uri)
    experiments = [experiment.experiment_id for experiment in client.search_experiments(ViewType.ALL)]
    return {run.info.run_id for run in client.search_runs(experiments, run_view_type=ViewType.ALL)}


def list_records(store):
    return {name for name, _ in Store(store).blobs.list_sizes("records")}


@pytest.mark.parametrize("place", ["folder", "s3", "versioned"])
def test_removes_all_bytes_of_data_and_preserves_other_data(place, bucket, versioned_bucket, tmp_path):
    store = {"folder": tmp_path / "store", "s3": bucket, "versioned": versioned_bucket}[place]
    sources = f"{bucket} sources"
    other_source = upload_file(
        write_table(tmp_path / "other.parquet", generate_grouped_table(2)), f"{sources}/other.parquet"
    )
    tracking = populate_store(build_ridge_sweep("other", other_source), store)["tracking"]["uri"]
    old_versions = read_old_versions(store) if place == "versioned" else {}
    other_files = {
        name: content for name, content in read_all_files(store).items() if name not in old_versions
    }
    other_runs = list_run_ids(tracking)
    request = upload_file(
        write_list(tmp_path / "request.csv", "group", "person-1-0003"), f"{sources}/request.csv"
    )
    table, source = generate_grouped_table(1), f"{sources}/mine.parquet"
    for removed_rows in ((), (0,)):  # two versions under one name, so the first one's runs are replaced
        upload_file(write_table(tmp_path / "mine.parquet", table, removed_rows), source)
        populate_store(build_ridge_sweep("mine", source, forget=[{"samples": request}]), store)
    before = read_all_files(store)
    weights, target_runs = (
        extract_weight_signatures(before) - extract_weight_signatures(other_files),
        list_run_ids(tracking) - other_runs,
    )
    byte_patterns = [
        table["vector"][0].tobytes(),
        table["vector"][9].tobytes(),
        "person-1-0003",
        "photo-1-00009",
    ]
    for pattern in (*byte_patterns, *weights, *target_runs):
        assert find_files_containing(before, pattern)
    artifacts = {name: content for name, content in before.items() if "/mlflow/artifacts/" in name}
    assert len(find_files_containing(artifacts, *weights)) == 2 and find_files_containing(
        artifacts, "person-1-0003"
    )

    code, dry_run_receipt = run_store_command(store, "rm", source, "--dry-run")
    assert (code, dry_run_receipt["sweeps"], dry_run_receipt["mlflow_runs"]) == (
        0,
        ["mine"],
        len(target_runs),
    )
    assert read_all_files(store) == before
    code, receipt = run_store_command(store, "rm", source)

    after = read_all_files(store)
    assert (dry_run_receipt["old_versions"] > 0) == (receipt["old_versions"] > 0) == (place == "versioned")
    assert (code, receipt) == (
        0,
        {**dry_run_receipt, "dry_run": False, "old_versions": receipt["old_versions"]},
    )
    assert find_files_containing(after, *byte_patterns, *weights, *target_runs) == []
    assert after.keys() >= other_files.keys()
    assert [name for name in after.keys() - other_files.keys() if "/locks/" not in name] == []
    assert list_run_ids(tracking) == other_runs
    assert can_export(store, "other", tmp_path / "model")


def test_shared_shard_is_preserved_and_reported(tmp_path):
    store, target_table, other_table = (
        tmp_path / "store",
        generate_grouped_table(1, test_seed=7),
        generate_grouped_table(2, test_seed=7),
    )
    for name, table in (("other", other_table), ("mine", target_table)):
        populate_store(build_ridge_sweep(name, write_table(tmp_path / f"{name}.parquet", table)), store)

    _, stdout = run_store_command(store, "rm", tmp_path / "mine.parquet", as_json=False)

    assert "1 of its shards" in stdout and f"shared with {tmp_path / 'other.parquet'}" in stdout
    assert not find_files_containing(read_all_files(store), target_table["vector"][0].tobytes(), "photo-1-")
    assert can_export(store, "other", tmp_path / "model")
    assert not run_sweep_in_process(build_ridge_sweep("other", tmp_path / "other.parquet"), store).computed


def test_ids_of_shared_shard_are_deleted_unless_referenced(tmp_path):
    store, target_table = tmp_path / "store", generate_grouped_table(1)
    other_table = {**target_table, "id": [f"other-{row}" for row in range(len(target_table["id"]))]}
    populate_store(build_ridge_sweep("mine", write_table(tmp_path / "mine.parquet", target_table)), store)
    populate_store(
        build_ridge_sweep("other", write_table(tmp_path / "other.parquet", other_table, without=[419])), store
    )
    assert find_files_containing(read_all_files(store), "photo-1-00000")

    remove_target(str(store), str(tmp_path / "mine.parquet"))

    assert not find_files_containing(read_all_files(store), "photo-1-00000")
    assert can_export(store, "other", tmp_path / "model")


def test_removes_only_target_incomplete_and_corrupt_work(bucket, tmp_path):
    store, blob_names = Store(bucket), {}
    for seed, name in enumerate(("other", "mine")):
        before = list_records(bucket)
        populate_store(
            build_ridge_sweep(name, write_table(tmp_path / f"{name}.parquet", generate_grouped_table(seed))),
            bucket,
        )
        new_keys = [
            record_name.removeprefix("records/").removesuffix(".json")
            for record_name in list_records(bucket) - before
        ]
        model, final = (
            next(key for key in new_keys if key.startswith(kind)) for kind in ("model", "unlearned")
        )
        trial = f"trial/{seed:032}"
        BlobCheckpointStore(store, trial, [model]).save(TrainingCheckpoint(1, 1.0, {}, {"w": torch.ones(2)}))
        store.blobs.write(f"checkpoints/{model}", b"one that does not say what it read")
        file = store.get_record(final)["tensors"]["name"]
        store.quarantine_record(final)
        s3.get_client().create_multipart_upload(**s3.to_object_arguments(store.blobs.get_location(file)))
        blob_names[name] = {f"checkpoints/{trial}", f"checkpoints/{model}", f"damaged/{final}.json", file}
    unrelated_upload = s3.to_object_arguments(f"{bucket} beside/tensors/large")
    s3.get_client().create_multipart_upload(**unrelated_upload)
    abandoned, in_use = (
        NodeCache().create_temporary_path().with_name("0a1b"),
        NodeCache().create_temporary_path(),
    )
    for temporary_path in (abandoned, in_use):
        temporary_path.write_bytes(b"half of a download")

    receipt = remove_target(bucket, str(tmp_path / "mine.parquet"))

    names = {
        name for prefix in ("checkpoints", "damaged", "tensors") for name, _ in store.blobs.list_sizes(prefix)
    }
    assert names >= blob_names["other"] and names.isdisjoint(blob_names["mine"])
    assert receipt["unfinished_uploads"] == 2  # a paused writer of any data could still complete its own
    assert not list(store.blobs.list_unfinished_uploads())
    assert unrelated_upload["Key"] in {
        upload["Key"] for upload in s3.get_client().list_multipart_uploads(Bucket="tests")["Uploads"]
    }
    assert (abandoned.exists(), in_use.exists()) == (False, True)


def test_models_with_corrupt_records_are_removed(tmp_path):
    store = unpack_released(tmp_path) / "store"
    shutil.rmtree(store / "mlflow")
    for record in store.glob("records/model/*"):
        record.write_text("{")

    def partition_by_backbone():
        files = {path: "backbone." in " ".join(load_file(path)) for path in store.glob("tensors/model/*")}
        return {path for path in files if files[path]}, {path for path in files if not files[path]}

    networks, heads = partition_by_backbone()
    remove_target(str(store), "/tmp/example/images")
    assert networks and partition_by_backbone()[0] == set()
    assert len(heads - partition_by_backbone()[1]) == 2  # the frozen original and its retrained model


def test_models_are_removed_without_database_and_cache_labels(bucket, tmp_path):
    sources = {}
    for seed, name in enumerate(("other", "mine")):
        other_files = read_all_files(bucket)
        sources[name] = upload_file(
            write_table(tmp_path / "table", generate_grouped_table(seed)), f"{bucket} data/{name}.parquet"
        )
        populate_store(build_ridge_sweep(name, sources[name]), bucket)
    weights = extract_weight_signatures(read_all_files(bucket)) - extract_weight_signatures(other_files)
    for directory in ("mlflow", "s3/origins"):
        shutil.rmtree(Path(os.environ["UNLEARN_CACHE_DIR"], directory))
    assert any(
        "/mlflow/artifacts/" in name for name in find_files_containing(read_all_files(bucket), *weights)
    )

    receipt = remove_target(bucket, sources["mine"])

    after = read_all_files(bucket)
    assert find_files_containing(after, *weights, "photo-1-") == []
    assert after.keys() >= {name for name in other_files if name.startswith("s3://") or "/s3/files/" in name}
    assert any("mlflow.db, which is not here" in message for message in receipt["not_reached"])


def test_interrupted_removal_is_resumable(tmp_path, monkeypatch):
    original = tmp_path / "original"
    populate_store(
        build_ridge_sweep("mine", write_table(tmp_path / "mine.parquet", generate_grouped_table(1))), original
    )
    (original / "mlflow/mlflow.db").unlink()  # MLflow's own part is one step, and is slow to repeat
    delete, remaining_deletes, interrupt_count = LocalBlobStore.delete, [], 0

    def delete_until_interrupted(self, name):
        if not remaining_deletes:
            raise KeyboardInterrupt
        remaining_deletes.pop()
        delete(self, name)

    while True:
        store = shutil.copytree(original, tmp_path / f"copy-{interrupt_count}")
        remaining_deletes[:] = range(interrupt_count)
        with monkeypatch.context() as patch:
            patch.setattr(LocalBlobStore, "delete", delete_until_interrupted)
            try:
                remove_target(str(store), str(tmp_path / "mine.parquet"))
                break
            except KeyboardInterrupt:
                interrupt_count += 1
        remove_target(str(store), str(tmp_path / "mine.parquet"))
        remaining_names = {Path(name).relative_to(store).parts[0] for name in read_all_files(store)}
        assert remaining_names <= {"format.json", "mlflow", "tracking"} and not list(
            store.glob("mlflow/artifacts/*")
        )
    assert interrupt_count > 20


def test_server_uri_is_stored_without_password_and_cleared_when_reachable(tmp_path, blank_database):
    store, directory, port = tmp_path / "store", tmp_path / "server", find_free_port()
    directory.mkdir()
    shutil.copy(blank_database, directory / "server.db")
    source, uri = (
        write_table(tmp_path / "mine.parquet", generate_grouped_table(1)),
        f"http://127.0.0.1:{port}",
    )
    with servers.run_mlflow_server(directory, "--artifacts-destination", directory / "files", port=port):
        proxy = servers.TcpProxy(port)
        populate_store(
            build_ridge_sweep("other", write_table(tmp_path / "other.parquet", generate_grouped_table(2))),
            tmp_path / "gone",
            uri,
        )
        other_files = read_all_files(directory / "files")
        populate_store(build_ridge_sweep("mine", source), store, proxy.url.replace("//", "//me:hunter2@"))
        weights = extract_weight_signatures(read_all_files(directory / "files")) - extract_weight_signatures(
            other_files
        )
        assert weights and not find_files_containing(read_all_files(store), "hunter2")
        assert [proxy.url in location for location in describe_model_copies(Store(store), "mine")] == [True]
        remove_target(str(store), "mine")  # the store keeps that sweep's tracking URI

        proxy.open = False
        code, receipt = run_store_command(store, "rm", source)
        assert (code, receipt["complete"]) == (1, False)
        assert f"MLflow at {proxy.url} could not be cleared" in receipt["not_reached"][0]
        assert find_files_containing(read_all_files(directory), *weights) and not find_files_containing(
            read_all_files(store), *weights
        )

        proxy.open = True
        code, receipt = run_store_command(store, "rm", source)
        assert (code, receipt["mlflow_runs"]) == (0, 2)
        assert any("mlflow gc" in message for message in receipt["not_reached"])
        assert read_all_files(directory / "files") == other_files
        client = MlflowClient(uri)
        active = {
            experiment.name: len(client.search_runs([experiment.experiment_id]))
            for experiment in client.search_experiments()
        }
        assert active == {"Default": 0, "mine": 0, "other": 2}


def test_external_database_keeps_only_user_runs(tmp_path, blank_database):
    store, database = tmp_path / "store", tmp_path / "own.db"
    shutil.copy(blank_database, database)
    source, uri = write_table(tmp_path / "mine.parquet", generate_grouped_table(1)), f"sqlite:///{database}"
    populate_store(build_ridge_sweep("mine", source), store, uri)
    logged_run_ids, client = list_run_ids(uri), MlflowClient(uri)
    user_run_id = client.create_run(client.get_experiment_by_name("mine").experiment_id).info.run_id
    client.log_text(user_run_id, "my own notes", "notes.txt")
    with closing(sqlite3.connect(database)) as connection, connection:  # as builds of SQLite do by default
        connection.execute("PRAGMA secure_delete = OFF")
        connection.execute("CREATE TABLE freed AS SELECT * FROM tags, metrics")
        connection.execute("DROP TABLE freed")
    with pytest.raises(InputError, match="missing_database"):
        remove_target(str(store), str(source), tracking=f"sqlite:///{tmp_path}/mistyped.db")
    shutil.rmtree(store / "tracking")
    (store / "sweeps/mine/results.json").unlink()

    assert run_store_command(store, "rm", source, "--tracking", uri)[0] == 0

    assert list_run_ids(uri) == {user_run_id}
    assert [path.name for path in store.glob("mlflow/artifacts/*/artifacts/*")] == ["notes.txt"]
    assert not find_files_containing({"database": database.read_bytes()}, *logged_run_ids, "records/split/")


def test_copied_store_does_not_modify_original(tmp_path):
    source = write_table(tmp_path / "mine.parquet", generate_grouped_table(1))
    populate_store(build_ridge_sweep("mine", source), tmp_path / "original")
    before, copied_store = (
        read_all_files(tmp_path / "original"),
        shutil.copytree(tmp_path / "original", tmp_path / "copy"),
    )
    populate_store(build_ridge_sweep("mine", source, forget=[{"classes": ["cat"]}]), copied_store)
    assert len(list(copied_store.glob("mlflow/artifacts/*/artifacts/model"))) == 2

    remove_target(str(copied_store), str(source))

    assert read_all_files(tmp_path / "original") == before
    assert not list(copied_store.glob("mlflow/artifacts/*"))


def test_released_store_removes_dataset_and_user_checkpoint(tmp_path):
    store = unpack_released(tmp_path) / "store"
    (start,) = store.glob("tensors/start/*")
    checkpoint = max(load_file(start).values(), key=lambda tensor: tensor.size).tobytes()
    before = read_all_files(store)
    assert find_files_containing(before, checkpoint)
    assert len(list(store.glob("mlflow/artifacts/*/artifacts/model"))) == 3

    _, receipt = run_store_command(store, "rm", "/tmp/example/images")

    after = read_all_files(store)
    assert receipt["sweeps"] == ["checkpoint", "images", "tuned"]
    assert find_files_containing(after, checkpoint) == []
    assert {name for name in before if "/sweeps/vectors/" in name or "/sweeps/users/" in name} <= after.keys()
    receipts = store.glob("mlflow/artifacts/*/artifacts/model/receipt.json")
    assert {json.loads(path.read_text())["source"]["sweep"] for path in receipts} == {"users", "vectors"}
    assert can_export(store, "users", tmp_path / "model")
    assert not run_sweep_in_process(store.parent / "vectors.yaml", store).count("pack")
    computed = run_sweep_in_process(store.parent / "users.yaml", store).computed
    assert {job.stage.kind for job in computed} == {"audit", "control"}, (
        "that release's audit had other rules"
    )
    for source in ("users.parquet", "vectors.npz"):
        run_store_command(store, "rm", f"/tmp/example/{source}")
    assert {Path(name).name for name in read_all_files(store)} == {"format.json", "lock", "mlflow.db"}
    assert list_run_ids(f"sqlite:///{store}/mlflow/mlflow.db") == set()


def test_checkpoint_is_preserved_while_referenced(tmp_path):
    root = unpack_released(tmp_path)
    store, other = root / "store", shutil.copytree(root / "images", root / "other")
    for split in ("train", "test"):
        (other / split / "red/000.png").unlink()
    text = (root / "checkpoint.yaml").read_text().replace("name: checkpoint", "name: other")
    (root / "other.yaml").write_text(text.replace("images", "other").replace("[recovery]", "[]"))
    populate_store(root / "other.yaml", store)

    list_path = write_list(tmp_path / "ids.csv", "id", "red/000.png")
    code, receipt = run_store_command(store, "erase", "/tmp/example/images", "--ids", list_path)
    assert (code, receipt["entries"][0]["status"]) == (1, "incomplete")
    assert "Your own checkpoint" in receipt["not_reached"][0]
    assert can_export(store, "other", tmp_path / "model", "mask-logits")
    remove_target(str(store), "/tmp/example/images")
    assert list(store.glob("tensors/start/*"))
    remove_target(str(store), str(other))
    assert not list(store.glob("tensors/start/*"))


def test_removing_sweep_preserves_records_and_running_sweep_blocks_removal(tmp_path):
    store, source = tmp_path / "store", write_table(tmp_path / "mine.parquet", generate_grouped_table(1))
    populate_store(sweep := build_ridge_sweep("mine", source), store)
    stored_records = list_records(store)
    with Heartbeat(SweepDirectory(Store(store), "another")), pytest.raises(InputError, match="sweep_running"):
        remove_target(str(store), str(source))
    (data,) = run_store_command(store, "ls")[1]["data"]
    files = [path for directory in ("records", "tensors") for path in store.glob(f"{directory}/*/*")]
    assert (data["rows"], data["bytes"]) == (420, sum(path.stat().st_size for path in files))

    remove_target(str(store), "mine")

    assert [stored_sweep.name for stored_sweep in StoreInventory(str(store)).sweeps] == ["another"]
    assert list_records(store) == stored_records and not run_sweep_in_process(sweep, store).computed
