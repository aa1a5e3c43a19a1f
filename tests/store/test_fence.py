"""A writer that began before a removal publishes nothing after it, wherever it was paused."""

import os
import shutil
import signal
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from mlflow import MlflowClient

import orchestration
from orchestration.commands.erase import purge
from orchestration.commands.erase.rows import erase_rows
from orchestration.commands.erase.targets import remove_target
from orchestration.commands.export.query import RunQuery, find_run
from orchestration.commands.export.writer import export_run
from orchestration.execution.worker import Worker, WorkerConfig
from orchestration.results.reader import open_sweep, read_manifest, read_results
from orchestration.store import heartbeats
from orchestration.store.backends import s3, s3_data
from orchestration.store.backends.fence import ERASING, FencedError
from orchestration.store.checkpoints import BlobCheckpointStore
from orchestration.store.records import Store
from orchestration.tracking import run_files
from tests.store.test_removal import list_run_ids
from tests.store.traces import (
    build_ridge_sweep,
    extract_weight_signatures,
    find_files_containing,
    generate_grouped_table,
    populate_store,
    read_all_files,
    write_list,
    write_table,
)
from tests.support.processes import start_unlearn_process, write_sweep_file
from tests.support.sweeps import run_sweep_in_process
from unlearn_core.training.checkpointer import TrainingCheckpoint

pytestmark = pytest.mark.usefixtures("quick_database")
ROW = generate_grouped_table(1)["vector"][10].tobytes()
GROUP = "person-1-0002"


@pytest.fixture(params=["directory", "versioned_bucket"])
def location(request, tmp_path):
    return str(tmp_path / "store") if request.param == "directory" else request.getfixturevalue(request.param)


@pytest.fixture
def source(tmp_path):
    return write_table(tmp_path / "mine.parquet", generate_grouped_table(1))


@pytest.fixture
def erase_group(source, tmp_path, monkeypatch):
    """Erases `GROUP` from the store at a location, in which every driver has been silent for too long."""
    monkeypatch.setattr(heartbeats, "_HEARTBEAT_TIMEOUT_SECONDS", 0)
    return lambda location: erase_rows(
        str(location), str(source), [write_list(tmp_path / "ids.csv", "group", GROUP)]
    )


@contextmanager
def interleave(owner, name, action):
    """Calls `action` once, just before the first call of a method or function."""
    original, results = getattr(owner, name), []
    with pytest.MonkeyPatch.context() as patch:

        def wrapper(*arguments, **options):
            patch.undo()
            results.append(action())
            return original(*arguments, **options)

        patch.setattr(owner, name, wrapper)
        yield results
    assert results


def test_write_fails_even_if_erasure_follows_its_check(location, source, erase_group):
    if location.startswith("s3://") and not shutil.which("minio"):
        pytest.skip("moto answers HTTP 500 to a part of an aborted upload")
    populate_store(build_ridge_sweep("mine", source), location)
    tensors = {"x": torch.frombuffer(bytearray(ROW), dtype=torch.uint8)}
    writes = [
        lambda store: store.put("pack/key", {}, {}, tensors),
        lambda store: store.blobs.create("records/names/key.json", ROW),
        lambda store: BlobCheckpointStore(store, "model/key").save(TrainingCheckpoint(1, 1.0, {}, tensors)),
    ]
    for write_row in writes:
        store = Store(location)

        def check_then_erase(fence=store.fence):
            del fence.check
            fence.check()
            erase_group(location)

        store.fence.check = check_then_erase
        with pytest.raises(FencedError):
            write_row(store)
        assert not find_files_containing(read_all_files(location), ROW)
    writes[0](Store(location))
    assert find_files_containing(read_all_files(location), ROW)


def test_paused_sweep_exits_1_and_writes_nothing(location, source, erase_group, tmp_path):
    sweep = build_ridge_sweep("mine", source, model={"train": {"epochs": 3000}}, methods=["drop-output"])
    file, store = write_sweep_file(tmp_path / "sweep.yaml", sweep), Store(location)
    tracking = f"sqlite:///{tmp_path}/missing/mlflow.db"
    (tmp_path / "missing").touch()  # MLflow is down, so the pause cannot leave its database locked
    with start_unlearn_process(
        tmp_path, "run", file, "--store", location, "--executor=in-process", "--tracking", tracking
    ) as driver:
        driver.wait_until(lambda: list(store.blobs.list_sizes("records/split")))
        os.kill(driver.process.pid, signal.SIGSTOP)
        assert find_files_containing(read_all_files(location), ROW)
        receipt = erase_group(location)
        erased = read_all_files(location)
        os.kill(driver.process.pid, signal.SIGCONT)

        assert driver.wait() == 1
    assert [entry["status"] for entry in receipt["entries"]] == ["erased"]
    assert "after this command began" in driver.stderr.splitlines()[-1] and "Traceback" not in driver.stderr
    assert read_all_files(location) == erased and not find_files_containing(erased, ROW)


def test_worker_that_starts_after_removal_keeps_its_drivers_generation(source, tmp_path):
    store, sweep = tmp_path / "store", build_ridge_sweep("mine", source)
    pack = next(job.stage for job in run_sweep_in_process(sweep, store).computed if job.stage.kind == "pack")
    populate_store(sweep, store)
    setup = WorkerConfig(str(store), generation=Store(store).fence.pin_generation())
    remove_target(str(store), str(source))

    assert Worker(setup, torch.device("cpu")).try_compute(pack).status == "bad input"
    assert not list(store.glob("tensors/*/*"))
    assert Worker(WorkerConfig(str(store)), torch.device("cpu")).try_compute(pack).status == "done"


@pytest.mark.parametrize(
    ("owner", "name"),
    [(MlflowClient, "create_run"), (MlflowClient, "log_inputs"), (run_files, "_upload_artifact")],
)
def test_erasure_during_tracking_leaves_no_run_and_no_artifact(owner, name, source, erase_group, tmp_path):
    store = tmp_path / "store"
    run_sweep_in_process(sweep := build_ridge_sweep("mine", source), store)
    weights = extract_weight_signatures(read_all_files(store))

    with interleave(owner, name, partial(erase_group, store)), pytest.raises(FencedError):
        orchestration.run(sweep, store=store)

    assert not find_files_containing(read_all_files(store), ROW, *weights)
    assert not list_run_ids(f"sqlite:///{store}/mlflow/mlflow.db")
    assert not [name for name in read_all_files(store) if "/artifacts/" in name or "/sweeps/" in name]


def test_export_is_not_published_after_erasure(source, erase_group, tmp_path):
    populate_store(build_ridge_sweep("mine", source), store := tmp_path / "store")
    sweep, out = open_sweep(str(store), "mine"), tmp_path / "models/out"
    chosen = find_run(read_results(sweep)["rows"], read_manifest(sweep), RunQuery("original"))

    def erase_while_writing(draft, metadata):
        assert (draft / "model.safetensors").exists()
        erase_group(store)
        assert not draft.exists()

    with pytest.raises(FencedError):
        export_run(sweep, chosen, out, add_files=erase_while_writing)
    assert not list(out.parent.iterdir())


def test_download_does_not_reach_node_cache_after_erasure(bucket, source, erase_group, tmp_path):
    populate_store(build_ridge_sweep("mine", source), location := tmp_path / "store")
    s3.get_client().upload_file(
        Filename=str(source), **s3.to_object_arguments(uri := f"{bucket}/mine.parquet")
    )

    with pytest.raises(FencedError), Store(location).fence.guard_local_files():
        erase_group(location)
        s3_data.download_file(uri)

    assert not find_files_containing(read_all_files(), GROUP)
    s3_data.download_file(uri)
    assert find_files_containing(read_all_files(), GROUP)


def test_no_sweep_starts_during_erasure_or_after_a_killed_one(source, erase_group, tmp_path):
    populate_store(sweep := build_ridge_sweep("mine", source), store := tmp_path / "store")

    def assert_refused():
        with pytest.raises(FencedError, match="not finished"):
            orchestration.run(sweep, store=store)

    with interleave(purge, "purge_cache", assert_refused):
        remove_target(str(store), str(source))
    Store(store).blobs.set_generation(ERASING)  # as a kill after the last deletion leaves it
    assert_refused()
    remove_target(str(store), str(source))
    populate_store(sweep, store)


@pytest.mark.parametrize("kind", ["pack", "model"])
def test_second_erasure_finds_what_an_unfenced_writer_restored(kind, source, erase_group, tmp_path):
    populate_store(build_ridge_sweep("mine", source), store := tmp_path / "store")
    backup = {path: path.read_bytes() for path in store.glob(f"*/{kind}/*")}
    traces = [ROW, *extract_weight_signatures(read_all_files(store))]
    erase_group(store)
    assert erase_group(store)["entries"][0]["status"] == "not_found"
    for path, content in backup.items():
        path.write_bytes(content)
    assert find_files_containing(read_all_files(store), *traces)

    assert erase_group(store)["entries"][0]["status"] == "unconfirmed"

    assert not find_files_containing(read_all_files(store), *traces)
