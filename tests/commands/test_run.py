"""The real command, with real Ray and MLflow."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient
from mlflow.entities import ViewType

import orchestration
from orchestration.store.records import Store
from tests.support.own_methods import write_user_methods
from tests.support.processes import (
    filter_running,
    read_run_log,
    run_unlearn_json,
    run_unlearn_process,
    start_unlearn_process,
    wait_until,
    write_sweep_file,
)
from tests.support.sweeps import find_row, run_sweep_in_process, strip_timings


@pytest.fixture
def file(sweep, tmp_path):
    write_user_methods(tmp_path)
    return write_sweep_file(tmp_path / "sweep.yaml", sweep)


def list_tracked_runs(document):
    client = MlflowClient(document["tracking"]["uri"])
    experiment = client.get_experiment_by_name(document["tracking"]["experiment"])
    return client.search_runs([experiment.experiment_id], run_view_type=ViewType.ALL)


def test_full_sweep_uses_only_loopback(file, tmp_path):
    store, home = tmp_path / "my store é", tmp_path / "home"
    home.mkdir()
    overrides = ("methods.dies.use=own:Dies", "resources.train.workers=2", "retrain=false", "--executor=ray")
    with start_unlearn_process(
        tmp_path,
        "run",
        file,
        *overrides,
        "--store",
        store,
        "--json",
        env={**os.environ, "HOME": str(home)},
        cwd=tmp_path,
    ) as run:
        assert run.wait(sockets=True) == 0, run.stderr
        assert not filter_running(run.family)
    document = json.loads(run.stdout)
    assert document["complete"] and document["tracking"]["synced"]
    assert document["work"]["computed"] > document["work"]["reused"] == document["work"]["failed"] == 0
    assert document["busy"]["cpu_s"] > document["busy"]["gpu_s"] == 0
    assert "left" in run.stderr and "\x1b" not in run.stderr and "Traceback" not in run.stderr
    assert (tmp_path / "died").exists(), "a worker died once, and its job was run again"
    (log,) = [path.read_text() for path in store.glob("sweeps/small/logs/*")]
    assert "lost its worker in attempt 1 of 4" in log and "raylet.out ends:" in log
    assert "The log of this run" not in run.stderr
    assert "pulse" in Path(document["report"]).read_text()
    assert not list(home.rglob("*ray*")) and not (tmp_path / "mlruns").exists()

    names = {name for status, _, name in run.sockets if status == "LISTEN"}
    assert "raylet" in names and any("RayTrainWorker" in name or "RayTrain" in name for name in names)
    assert [
        connection
        for connection in run.sockets
        if not ipaddress.ip_address(connection[1].removeprefix("::ffff:")).is_loopback
    ] == []

    # Two Ray Train workers split each batch, and so give the model of one within rounding.
    single_worker = run_sweep_in_process(file, tmp_path / "alone", "retrain=false")
    (single_worker_key,), (two_worker_record,) = (
        [job.key for job in single_worker.computed if job.stage.kind == "model"],
        (store / "records/model").iterdir(),
    )
    assert Store(store).get_record(f"model/{two_worker_record.stem}")["inputs"]["workers"] == 2
    torch.testing.assert_close(
        Store(store).load_tensors(f"model/{two_worker_record.stem}"),
        Store(tmp_path / "alone").load_tensors(single_worker_key),
        atol=1e-4,
        rtol=0,
    )

    rerun = run_unlearn_process(
        "run",
        file,
        *overrides,
        "--store",
        store,
        cwd=tmp_path,
        env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"},
    )
    assert rerun.returncode == 0
    assert (
        "0 computed" in rerun.stdout
        and document["report"] in rerun.stdout
        and "unlearn ui --store" in rerun.stdout
    )
    assert "ray.tune" not in rerun.stderr
    assert len(list_tracked_runs(document)) == len(document["rows"])


def test_resume_after_sigint_and_sigkill_matches_in_process(file, tmp_path):
    overrides = ("methods.gate.use=own:Gate", "methods.ftr={}", "search.trials=10")
    command = ("run", file, *overrides, "--store", tmp_path / "store", "--executor=ray")
    (tmp_path / "closed").touch()
    with start_unlearn_process(tmp_path, *command, cwd=tmp_path) as run:
        run.wait_until((tmp_path / "waiting").exists)
        os.killpg(run.process.pid, signal.SIGINT)
        assert run.wait() == 130
        assert len(run.family) > 3 and not filter_running(run.family)
        assert "Traceback" not in run.stderr
        assert "The run was interrupted" in read_run_log(run.stderr)
    (tmp_path / "closed").unlink()
    with start_unlearn_process(tmp_path, *command, cwd=tmp_path) as run:
        run.wait_until((tmp_path / "store/mlflow/artifacts").exists)  # in the middle of writing to MLflow
        run.process.kill()
        wait_until(lambda: not filter_running(run.family), 60)
    document = run_unlearn_json(*command, cwd=tmp_path)
    assert document["work"]["reused"] > 0
    uninterrupted = orchestration.run(file, overrides, store=tmp_path / "unbroken", executor="in-process")
    assert strip_timings(document["rows"]) == strip_timings(json.loads(json.dumps(uninterrupted["rows"])))
    runs = list_tracked_runs(document)
    assert sorted(run.data.tags["method"] for run in runs) == sorted(
        row["method"] for row in document["rows"]
    )
    assert {run.info.status for run in runs} == {"FINISHED"}


def test_method_error_fails_only_its_cells(file, tmp_path):
    process = run_unlearn_process("run", file, "methods.bad.use=own:Raises", "--json", cwd=tmp_path)
    document = json.loads(process.stdout)
    assert (process.returncode, document["complete"]) == (1, False)
    assert [row["status"] for row in document["rows"]] == ["ok"] * 4 + ["failed"]
    assert find_row(document["rows"], method="bad")["reason"] == "KeyError: 'on purpose'"
    assert 'own.py", line' in process.stderr
    assert 'own.py", line' in read_run_log(process.stderr)


def test_invalid_input_exits_2_before_importing_ray(file, tmp_path):
    process = run_unlearn_process(
        "run",
        file,
        "methods=[plse]",
        "--json",
        cwd=tmp_path,
        env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"},
    )
    assert (process.returncode, process.stdout) == (2, "")
    assert "the nearest is 'pulse'" in process.stderr and "Traceback" not in process.stderr
    assert " ray\n" not in process.stderr and " torch\n" in process.stderr
    assert not (tmp_path / "unlearn-store").exists()


def test_help_imports_no_heavy_dependency():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "orchestration", "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0 and "typer" in imported
    assert not imported & {"torch", "numpy", "ray", "mlflow", "optuna", "pydantic", "boto3"}
