"""What a run writes to the store and to MLflow, and its permissions."""

import shutil
import stat
import subprocess
import sys

import pytest
from mlflow import MlflowClient

import orchestration
from orchestration.commands.erase.targets import remove_target
from orchestration.results import rows
from orchestration.store.backends import s3
from orchestration.store.records import Store
from tests.store.traces import (
    build_ridge_sweep,
    generate_grouped_table,
    populate_store,
    read_all_files,
    write_table,
)
from tests.support.images import write_colour_images
from tests.support.sweeps import get_metric_mean, run_sweep_in_process
from unlearn_core import InputError


@pytest.mark.usefixtures("quick_database")
def test_same_sweep_name_on_other_data_is_rejected(tmp_path):
    store, table = tmp_path / "store", generate_grouped_table(1)
    populate_store(build_ridge_sweep("mine", source := write_table(tmp_path / "mine.parquet", table)), store)
    other = build_ridge_sweep("mine", write_table(tmp_path / "other.parquet", generate_grouped_table(2)))
    before = read_all_files(store)
    for start_sweep in (orchestration.run, orchestration.plan):
        with pytest.raises(InputError, match=r"on .*mine\.parquet.*name=NEW_NAME.*unlearn store rm mine"):
            start_sweep(other, store=store)
    assert read_all_files(store) == before

    copied_path = shutil.copy(source, tmp_path / "moved.parquet")
    orchestration.plan(build_ridge_sweep("mine", copied_path), store=store)
    comparison = {"data.features": [str(source), other["data"]["features"]]}
    orchestration.plan(build_ridge_sweep("mine", source, compare=comparison), store=store)
    orchestration.plan(build_ridge_sweep("mine", write_table(source, table, without=[0])), store=store)
    remove_target(str(store), "mine")
    orchestration.plan(other, store=store)


@pytest.mark.usefixtures("quick_database")
def test_reuploaded_file_is_same_source(tmp_path):
    def build_uploaded_sweep(package, name, seed):
        directory = tmp_path / "ray/runtime_resources/working_dir_files" / package / "files"
        directory.mkdir(parents=True)
        return build_ridge_sweep("mine", write_table(directory / name, generate_grouped_table(seed)))

    populate_store(build_uploaded_sweep("_ray_pkg_1", "mine.parquet", 1), tmp_path / "store")
    orchestration.plan(build_uploaded_sweep("_ray_pkg_2", "mine.parquet", 2), store=tmp_path / "store")
    with pytest.raises(InputError, match="sweep_name_taken"):
        orchestration.plan(build_uploaded_sweep("_ray_pkg_3", "other.parquet", 3), store=tmp_path / "store")


@pytest.mark.usefixtures("quick_database")
def test_image_directory_moved_to_s3_is_same_data(bucket, tmp_path):
    directory = write_colour_images(tmp_path / "images")
    model = {"backbone": "small-cnn", "train": {"epochs": 6, "batch_size": 16, "lr": 0.02}}
    overrides = {"model": model, "forget": [{"classes": ["red"]}], "methods": ["mask-logits"]}
    populate_store(
        sweep := build_ridge_sweep("mine", None, data={"folder": str(directory)}, **overrides),
        tmp_path / "store",
    )
    for path in directory.rglob("*.png"):
        s3.get_client().upload_file(
            Filename=str(path), **s3.to_object_arguments(f"{bucket}/{path.relative_to(directory)}")
        )

    orchestration.plan(sweep, [f"data.folder={bucket}"], store=tmp_path / "store")
    s3.get_client().delete_object(**s3.to_object_arguments(f"{bucket}/train/red/000.png"))
    with pytest.raises(InputError, match="sweep_name_taken"):
        orchestration.plan(sweep, [f"data.folder={bucket}"], store=tmp_path / "store")


def test_per_request_work_is_stored_only_for_searched_requests(sweep, tmp_path):
    result = run_sweep_in_process(
        sweep, tmp_path, "methods=[ssd]", "forget.0.each_class=all", "retrain=false"
    )
    shared = [Store(tmp_path).get_record(f"shared/{path.stem}") for path in tmp_path.glob("records/shared/*")]
    assert result.count("final") == 6
    assert sorted(record["inputs"]["name"] for record in shared) == ["everything", "forget", "forget"]
    assert get_metric_mean(result.row("ssd"), "setup_s") > 0


@pytest.mark.usefixtures("quick_database")
def test_sequence_runs_are_tagged_with_cumulative_worst_verdict(tmp_path, monkeypatch):
    verdicts = ["no recovery found", "recoverable", "no recovery found"]
    monkeypatch.setattr(
        rows, "compute_verdict", lambda cell, step, collapsed: ((verdicts[step], "as given", "stored"), None)
    )
    source = write_table(tmp_path / "mine.parquet", generate_grouped_table(1))
    results = populate_store(
        build_ridge_sweep("mine", source, forget=[{"sequence": ["ant", "bee", "cat"]}]), tmp_path / "store"
    )

    client = MlflowClient(results["tracking"]["uri"])
    experiment = client.get_experiment_by_name("mine").experiment_id
    runs = client.search_runs([experiment], "tags.method = 'exact'", order_by=["params.step"])
    assert [run.data.tags["step_verdict"] for run in runs] == verdicts
    assert [run.data.tags["verdict"] for run in runs] == ["no recovery found", "recoverable", "recoverable"]


def test_new_store_and_database_are_private_unless_parent_is_setgid(tmp_path, blank_database):
    (tmp_path / "team").mkdir()
    (tmp_path / "team").chmod(0o2775)
    for store in ("mine", "team/ours"):
        Store(tmp_path / store).create()

    def is_accessible_to_others(directory):
        return bool(directory.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH))

    assert not is_accessible_to_others(tmp_path / "mine") and not is_accessible_to_others(
        blank_database.parent
    )
    assert is_accessible_to_others(tmp_path / "team/ours")


@pytest.mark.usefixtures("quick_database")
def test_mlflow_copies_are_listed_without_importing_mlflow_or_torch(tmp_path):
    populate_store(
        build_ridge_sweep("mine", write_table(tmp_path / "mine.parquet", generate_grouped_table(1))),
        store := tmp_path / "store",
    )
    script = (
        "import sys; from orchestration.store.records import Store;"
        "from orchestration.tracking.destinations import describe_model_copies as known_copies;"
        "print(*known_copies(Store(sys.argv[1]), 'mine'), known_copies(Store(sys.argv[1]), 'other'));"
        "assert not {'mlflow', 'torch'} & sys.modules.keys()"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, store], capture_output=True, text=True, check=True
    )
    assert f"{store}/mlflow/artifacts" in process.stdout and process.stdout.endswith(" []\n")
