"""Several stores on one MLflow server or database, and the purge of a server."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from mlflow import MlflowClient

from orchestration.commands.erase.targets import remove_target
from tests.store.test_removal import list_run_ids
from tests.store.traces import (
    build_ridge_sweep,
    find_files_containing,
    generate_grouped_table,
    populate_store,
    read_all_files,
    write_table,
)
from tests.support import servers
from tests.support.walkthroughs import read_code_blocks
from tests.tracking.logged import ExperimentReader


@pytest.fixture
def source(tmp_path):
    return write_table(tmp_path / "mine.parquet", generate_grouped_table(1))


@pytest.mark.parametrize("is_copy", [False, True])
def test_each_store_logs_and_removes_only_its_own_runs(is_copy, source, blank_database, tmp_path):
    uri = f"sqlite:///{shutil.copy(blank_database, tmp_path / 'shared.db')}"
    first, second, sweep = tmp_path / "first", tmp_path / "second", build_ridge_sweep("mine", source)
    populate_store(sweep, first, uri)
    first_runs, first_files = list_run_ids(uri), read_all_files(first)
    if is_copy:
        shutil.copytree(first, second)

    logged = ExperimentReader(populate_store(sweep, second, uri))

    assert len(logged.list_runs()) == 2 * len(first_runs) and read_all_files(first) == first_files
    removed = remove_target(str(second.rename(tmp_path / "moved")), str(source))
    assert (removed["complete"], removed["mlflow_runs"]) == (True, len(first_runs))
    assert any("another store" in sentence for sentence in removed["not_reached"])
    assert list_run_ids(uri) == first_runs and read_all_files(first) == first_files
    assert not list((tmp_path / "moved").glob("mlflow/artifacts/*"))


def test_documented_purge_leaves_no_row_of_the_data_on_a_server(source, blank_database, tmp_path):
    database = shutil.copy(blank_database, tmp_path / "server.db")
    other_source = write_table(tmp_path / "other.parquet", generate_grouped_table(2))
    with servers.run_mlflow_server(tmp_path, "--artifacts-destination", tmp_path / "files") as url:
        populate_store(build_ridge_sweep("pets", other_source), tmp_path / "other", url)
        other_runs = list_run_ids(url)
        logged = ExperimentReader(populate_store(build_ridge_sweep("pets", source), tmp_path / "store", url))
        traces = [*(list_run_ids(url) - other_runs), "mine.parquet"]
        remove_target(str(tmp_path / "store"), str(source))
        assert {run.info.run_id for run in logged.list_runs()} == other_runs
        (gc_command,) = [block for block in read_code_blocks("store.md", "bash") if "mlflow gc" in block]
        variables = {"DATABASE_URI": f"sqlite:///{database}", "SERVER_URL": url}
        subprocess.run(
            gc_command.replace("mlflow", f"{sys.executable} -m mlflow", 1),
            shell=True,
            check=True,
            env=os.environ | variables,
        )
    assert find_files_containing({"database": database.read_bytes()}, "mine.parquet")

    with closing(sqlite3.connect(database)) as connection:
        connection.executescript(*read_code_blocks("store.md", "sql"))

    assert not find_files_containing({"database": database.read_bytes()}, *traces)
    client = MlflowClient(variables["DATABASE_URI"])
    assert all(len(client.get_run(run_id).inputs.dataset_inputs) == 2 for run_id in other_runs)
