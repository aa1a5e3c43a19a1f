"""The content of real MLflow runs, also after reruns and for runs that the first release logged."""

import json
import socket
import subprocess
import sys

import pytest
from mlflow import MlflowClient
from mlflow.entities import ViewType
from typer.testing import CliRunner

import orchestration
from orchestration.cli import app
from orchestration.report.answer import build_answer
from orchestration.tracking import location
from orchestration.tracking.location import to_sqlite_uri
from tests.store.traces import (
    build_ridge_sweep,
    generate_grouped_table,
    populate_store,
    run_store_command,
    write_table,
)
from tests.support.processes import write_sweep_file
from tests.support.released import unpack_released
from tests.support.sweeps import find_row, get_metric_mean
from tests.tracking.logged import NOTE_TAG, ExperimentReader

pytestmark = pytest.mark.usefixtures("quick_database")


def list_starred_runs(experiment):
    return [run for run in experiment.list_runs() if run.info.run_name[0] in "★☆"]


def test_run_records_request_data_and_metrics(sweep, features, tmp_path):
    sweep.update(
        audits=["recovery"], methods=["pulse", "fresh"], forget=[{"classes": ["bee"]}, {"random": 20}]
    )
    experiment = ExperimentReader(populate_store(sweep, tmp_path / "store"))
    (version,) = run_store_command(tmp_path / "store", "ls")[1]["data"]

    for row in experiment.results["rows"]:
        run = experiment.get_single_run(method=row["method"], scenario=row["scenario"])
        tags, forgotten = (
            run.data.tags,
            {"classes": "class bee", "random": "20 random samples"}[row["scenario"]],
        )
        assert (tags["data"], tags["data_version"], tags["forget"]) == (
            str(features),
            version["id"],
            forgotten,
        )
        assert (
            f"{row['method']} · {row['verdict']} · " in run.info.run_name and forgotten in run.info.run_name
        )
        assert (tags["verdict_reason"], tags.get("rank")) == (
            row["verdict_reason"],
            row["rank"] and str(row["rank"]),
        )
        assert (run.data.params["method"], run.data.params["budget"]) == (
            row["method"],
            row["budget"] or "none",
        )
        assert run.data.metrics.get("collapsed_runs") == row.get("collapsed_runs")
        seconds = get_metric_mean(row, "train_s" if row["method"] == "original" else "request_s")
        assert run.info.end_time - run.info.start_time == round(1000 * seconds)
    datasets = {
        (dataset_input.dataset.name, dataset_input.dataset.digest)
        for run in experiment.list_runs()
        for dataset_input in run.inputs.dataset_inputs
    }
    assert sorted(name for name, _ in datasets) == [
        "features.npz (test part)",
        "features.npz (training part)",
    ]

    recommendations = experiment.results["recommendations"]
    best = [
        experiment.get_single_run(best="true", scenario=recommendation["scenario"])
        for recommendation in recommendations
    ]
    for order in (None, ["tags.`order`"]):
        assert [run.info.run_id for run in experiment.list_runs(order_by=order)[:2]] == [
            run.info.run_id for run in best
        ]
    assert ["report.html" in experiment.list_artifact_paths(run) for run in best] == [True, False]
    for run, recommendation in zip(best, recommendations, strict=True):
        assert run.info.run_name.startswith(
            f"{'★' if recommendation['passes'] else '☆'} {recommendation['method']} · "
        )
        assert run.data.tags["answer"] == build_answer(recommendation, experiment.results["rows"]).headline
        assert run.data.tags["report"] == f"runs:/{best[0].info.run_id}/report.html"
        assert (
            recommendation["export"] in run.data.tags[NOTE_TAG]
            and best[0].info.run_id in run.data.tags[NOTE_TAG]
        )


def test_curves_end_at_selected_point_and_tables_mark_it(sweep, tmp_path):
    sweep.update(
        forget=[{"classes": ["bee"]}], budgets={"quick": 8}, audits=["recovery"], search={"trials": 4}
    )
    sweep["methods"] = {"pulse": {}, "ga": {"lr": {"min": 0.02, "max": 0.021}, "batch_size": 16}}
    experiment = ExperimentReader(populate_store(sweep, tmp_path / "store"))

    run, row = experiment.get_single_run(method="pulse"), find_row(experiment.results["rows"], method="pulse")
    (selected,) = [entry for entry in experiment.read_logged_table(run, "trials.json") if entry["chosen"]]
    assert (selected["lr"], selected["score"]) == (row["params"]["lr"], row["score"])
    assert run.data.tags["chosen_trial"] == f"{selected['trial']} of quick"
    alpha_table = experiment.read_logged_table(run, "by_alpha.json")
    assert len(alpha_table) == 101 and alpha_table[-1]["forget_acc"] > 0.8
    (step,) = [entry["step"] for entry in alpha_table if entry["chosen"]]
    assert (
        step
        == max(experiment.get_metric_curve(run, "by_alpha/forget_acc"))
        == pytest.approx(1000 * get_metric_mean(row, "alpha"), abs=10)
    )
    assert run.data.metrics["by_alpha/forget_acc"] == pytest.approx(
        get_metric_mean(row, "forget_acc"), abs=0.05
    )

    run, row = experiment.get_single_run(method="ga"), find_row(experiment.results["rows"], method="ga")
    epochs = experiment.read_logged_table(run, "by_epoch.json")
    assert [entry["step"] for entry in epochs if entry["chosen"]] == [row["params"]["epochs"]]
    assert epochs[-1]["collapsed"] and not run.data.metrics["by_epoch/collapsed"]
    assert run.data.metrics["by_epoch/score"] == row["score"]
    edges = ", ".join(f"{name} at its {end}" for name, end in row["at_edge"].items())
    assert run.data.tags.get("at_edge", "") == edges


def test_rerun_updates_recommendation_tags_and_artifacts(tmp_path):
    source, store = write_table(tmp_path / "mine.parquet", generate_grouped_table(1)), tmp_path / "store"

    def rerun(*methods):
        experiment = ExperimentReader(
            populate_store(build_ridge_sweep("mine", source, methods=list(methods)), store)
        )
        (best,), (recommendation,) = list_starred_runs(experiment), experiment.results["recommendations"]
        assert best.data.tags["method"] == recommendation["method"]
        assert experiment.list_runs()[0].info.run_id == best.info.run_id
        for run in experiment.list_runs():
            is_best = run.info.run_id == best.info.run_id
            assert [tag in run.data.tags for tag in ("best", "answer", "report")] == [is_best] * 3
            assert (
                ("report.html" in experiment.list_artifact_paths(run))
                == ("Is it gone?" in run.data.tags[NOTE_TAG])
                == is_best
            )
        assert "model" in experiment.list_artifact_paths(best)
        return experiment, best

    _, first = rerun("drop-output")
    experiment, second = rerun("drop-output", "exact")
    assert (first.data.tags["method"], second.data.tags["method"]) == ("drop-output", "exact")
    assert experiment.get_single_run(method="drop-output").data.tags["rank"] == "2"
    experiment, third = rerun("drop-output")
    assert (
        third.info.run_id == first.info.run_id
        and "rank" not in experiment.get_single_run(method="exact").data.tags
    )
    assert len(experiment.list_runs(ViewType.ALL)) == 3

    experiment.client.update_run(first.info.run_id, name="mine")
    experiment.client.set_tag(first.info.run_id, NOTE_TAG, "We shipped this one.")
    run = ExperimentReader(
        populate_store(build_ridge_sweep("mine", source, methods=["drop-output", "exact"]), store)
    ).get_single_run(method="drop-output")
    assert (run.info.run_name, run.data.tags[NOTE_TAG], "best" in run.data.tags) == (
        "mine",
        "We shipped this one.",
        False,
    )


def test_run_names_include_steps_and_answer_needs_no_recommendation(tmp_path):
    source = write_table(tmp_path / "mine.parquet", generate_grouped_table(1))
    sweep = build_ridge_sweep("mine", source, forget=[{"sequence": ["ant", "bee"]}], methods=["mask-logits"])
    experiment = ExperimentReader(populate_store(sweep, tmp_path / "store"))

    for step, name in enumerate(("ant", "bee"), 1):
        run_name = experiment.get_single_run(method="mask-logits", step=str(step)).info.run_name
        assert run_name.startswith(f"mask-logits · step {step} · ") and f"forget class {name}" in run_name
    original = experiment.get_single_run(method="original", step="1")
    assert not list_starred_runs(experiment) and original.data.tags["answer"].startswith("No.")
    assert experiment.list_artifact_paths(original) == {"report.html"}


@pytest.mark.parametrize("copy", ["first", "second with the same run ids"])
def test_first_release_runs_are_migrated_in_place(tmp_path, copy):
    root = unpack_released(tmp_path)
    client = MlflowClient(to_sqlite_uri(root / "store/mlflow/mlflow.db"))
    before = client.search_runs([client.get_experiment_by_name("users").experiment_id])

    experiment = ExperimentReader(populate_store(root / "users.yaml", root / "store"))

    runs = experiment.list_runs()
    assert {run.info.run_id for run in runs} == {run.info.run_id for run in before}
    assert len(experiment.list_runs(ViewType.ALL)) == len(experiment.results["rows"])
    assert all(
        run.data.tags["data"].endswith("users.parquet") and "method" in run.data.params for run in runs
    )
    (best,) = list_starred_runs(experiment)
    assert (experiment.download_artifact(best, "model") / "MLmodel").exists()
    assert (
        CliRunner().invoke(app, ["verify", str(experiment.download_artifact(best, "model"))]).exit_code == 0
    )


def test_incomplete_run_is_updated_in_place(tmp_path, monkeypatch):
    sweep = build_ridge_sweep("mine", write_table(tmp_path / "mine.parquet", generate_grouped_table(1)))
    log_batch = MlflowClient.log_batch

    def log_partial_batch(client, run_id, metrics=(), params=(), tags=()):
        partial_metrics = [metric for metric in metrics if metric.key != "collapsed_runs"]
        log_batch(client, run_id, partial_metrics, [param for param in params if param.key != "method"], tags)

    with monkeypatch.context() as patch:
        patch.setattr(MlflowClient, "log_batch", log_partial_batch)
        experiment = ExperimentReader(populate_store(sweep, tmp_path / "store"))
    before = experiment.get_single_run(method="exact")
    experiment.client.set_tag(before.info.run_id, "unlearn.content", "as an earlier release took it")

    after = ExperimentReader(populate_store(sweep, tmp_path / "store")).get_single_run(method="exact")

    assert (
        after.info.run_id == before.info.run_id
        and "method" in after.data.params.keys() - before.data.params.keys()
    )
    assert len(experiment.client.get_metric_history(after.info.run_id, "test_retain_acc")) == 1


@pytest.mark.parametrize("timeout", [None, "1"])
def test_unresponsive_server_uses_configured_timeout(timeout, tmp_path, monkeypatch):
    monkeypatch.setattr(location, "_HEALTH_CHECK_TIMEOUT_SECONDS", 0.25)
    monkeypatch.delenv("MLFLOW_HTTP_REQUEST_TIMEOUT", raising=False)
    if timeout:
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", timeout)
    sweep = build_ridge_sweep("mine", write_table(tmp_path / "mine.parquet", generate_grouped_table(1)))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        state = populate_store(sweep, tmp_path / "store", f"http://127.0.0.1:{listener.getsockname()[1]}")[
            "tracking"
        ]
    assert not state["synced"] and f"timeout={float(timeout or 0.25)}" in state["reason"]


def test_mlflow_is_not_imported_when_in_sync(tmp_path):
    sweep, store = (
        build_ridge_sweep("mine", write_table(tmp_path / "mine.parquet", generate_grouped_table(1))),
        tmp_path / "store",
    )
    experiment = ExperimentReader(orchestration.run(sweep, store=store, executor="in-process"))

    command_line = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "orchestration",
        "run",
        write_sweep_file(tmp_path / "s.yaml", sweep),
    ]
    process = subprocess.run([*command_line, "--store", store, "--json"], capture_output=True, text=True)

    assert json.loads(process.stdout)["tracking"]["synced"]
    assert "torch" in process.stderr.split() and not {"mlflow", "sqlalchemy"} & set(process.stderr.split())
    experiment.client.delete_run(experiment.get_single_run(method="exact").info.run_id)
    assert (
        ExperimentReader(orchestration.run(sweep, store=store))
        .get_single_run(method="exact")
        .data.tags["best"]
    )
