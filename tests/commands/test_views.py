"""MLflow, the report and terminal output, for sweeps that are already in the store."""

import json
import urllib.request
from pathlib import Path

import pytest
from mlflow import MlflowClient
from typer.testing import CliRunner

import orchestration
from orchestration.cli import app
from tests.support.processes import find_free_port, is_responding, start_unlearn_process, write_sweep_file
from tests.support.servers import run_mlflow_server
from tests.support.sweeps import find_row, get_metric_mean, run_sweep_in_process

MARKUP_NAME = "<script>alert(1)</script> [bold]'\"/../x"


@pytest.fixture
def finished(sweep, tmp_path):
    def run(*overrides, **options):
        run_sweep_in_process(sweep, tmp_path / "store", *overrides)
        document = orchestration.run(sweep, overrides, store=tmp_path / "store", **options)
        assert document["work"]["computed"] == 0
        return document

    return run


def get_mlflow_runs(document):
    client = MlflowClient(document["tracking"]["uri"])
    experiment = client.get_experiment_by_name(document["sweep"]).experiment_id
    return (
        client,
        {run.data.tags["method"]: run for run in client.search_runs([experiment])},
        len(client.search_runs([experiment])),
    )


def assert_mlflow_matches_results(document, trials):
    client, runs, run_count = get_mlflow_runs(document)
    assert run_count == len(document["rows"])
    run, row = runs["ga"], find_row(document["rows"], method="ga")
    assert {name: run.data.tags[name] for name in ("model", "scenario", "budget")} == {
        "model": "features/sfx-ce",
        "scenario": "each_class",
        "budget": "quick",
    }
    assert float(run.data.params["lr"]) == row["params"]["lr"]
    assert run.data.metrics["test_retain_acc"] == get_metric_mean(row, "test_retain_acc")
    assert len(client.get_metric_history(run.info.run_id, "score")) == 1
    table = json.loads(Path(client.download_artifacts(run.info.run_id, "trials.json")).read_text())
    assert len(table["data"]) == trials
    assert max(line[table["columns"].index("score")] or -2 for line in table["data"]) == row["score"]
    assert {run.info.status for run in runs.values()} == {"FINISHED"}


def test_each_row_maps_to_one_run_across_reruns(finished, tmp_path):
    first = finished()
    assert_mlflow_matches_results(first, trials=4)
    client, before, _ = get_mlflow_runs(first)
    client.update_run(before["ga"].info.run_id, status="RUNNING")  # as a kill before its last call leaves it
    assert_mlflow_matches_results(finished(), trials=4)
    assert get_mlflow_runs(first)[1]["ga"].info.run_id == before["ga"].info.run_id
    assert_mlflow_matches_results(finished("search.trials=6"), trials=6)
    assert get_mlflow_runs(first)[1]["original"].info.run_id == before["original"].info.run_id
    client.delete_experiment(before["ga"].info.experiment_id)
    assert_mlflow_matches_results(finished(), trials=4)

    port = find_free_port()
    with start_unlearn_process(
        tmp_path, "ui", "--store", tmp_path / "store", "--port", port, cwd=tmp_path
    ) as ui:
        ui.wait_until(lambda: is_responding(f"http://127.0.0.1:{port}/health"))
        assert (
            f"small: http://127.0.0.1:{port}/#/experiments/1/runs?workflowType=machine_learning" in ui.stdout
        )
        run_id = get_mlflow_runs(first)[1]["ga"].info.run_id
        with urllib.request.urlopen(
            f"http://127.0.0.1:{port}/get-artifact?path=trials.json&run_uuid={run_id}"
        ) as page:
            assert len(json.load(page)["data"]) == 4
        ui.scan_process_tree(sockets=True)
        assert {address for status, address, _ in ui.sockets if status == "LISTEN"} == {"127.0.0.1"}


def test_unavailable_server_is_synced_later(finished, tmp_path):
    port = find_free_port()
    unsynced = finished(tracking=f"http://me:hunter2@127.0.0.1:{port}")
    assert unsynced["complete"] and not unsynced["tracking"]["synced"]
    assert "hunter2" not in json.dumps(unsynced)
    with run_mlflow_server(tmp_path, port=port) as server:
        document = finished(tracking=server)
        assert document["tracking"]["url"].startswith(f"{server}/#/experiments/")
        assert_mlflow_matches_results(document, trials=4)


def test_markup_name_is_safe_in_paths_and_terminal(sweep, finished, tmp_path):
    sweep.update(
        name=MARKUP_NAME,
        methods={MARKUP_NAME: {"use": "pulse"}},
        forget=[{"classes": ["cat"], "name": MARKUP_NAME}],
    )
    document = finished()
    assert Path(document["report"]).resolve().parent.parent == tmp_path / "store/sweeps"
    assert MARKUP_NAME in get_mlflow_runs(document)[1]
    file = write_sweep_file(tmp_path / "sweep.yaml", sweep)
    for command in ("run", "plan"):
        result = CliRunner().invoke(
            app, [command, str(file), "--store", str(tmp_path / "store")], catch_exceptions=False
        )
        assert result.exit_code == 0 and MARKUP_NAME in result.stdout


def test_methods_lists_options_and_ranges():
    (ga,) = json.loads(CliRunner().invoke(app, ["methods", "ga", "--json"]).stdout)["methods"]
    assert ga["reads"] == ["forget"]
    assert ga["options"]["bn"]["default"] == "frozen"
    assert ga["options"]["lr"] == {
        "default": 1e-4,
        "searched": "1e-07 to 0.1 (log)",
        "meaning": "Learning rate.",
    }
    assert "mask-logits" in CliRunner().invoke(app, ["methods"]).stdout


def test_methods_describes_every_option():
    for method in json.loads(CliRunner().invoke(app, ["methods", "--json"]).stdout)["methods"]:
        assert [name for name, option in method["options"].items() if not option["meaning"]] == []
