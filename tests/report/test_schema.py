"""The declared types match the written JSON, and tables are identified by index."""

import csv
import io
import json
import subprocess
import sys
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

import pytest

import orchestration
from orchestration.commands.run.manifest import build_manifest
from orchestration.report.html import page
from orchestration.report.tables.spreadsheets import format_runs_csv
from orchestration.results.reader import open_sweep, read_details, read_results
from orchestration.results.schema.commands import FeatureCacheList, PlannedSweep
from orchestration.results.schema.details import SweepDetails
from orchestration.results.schema.manifest import Manifest, NamesRecord
from orchestration.results.schema.results import MetricSummary, SweepResults
from orchestration.store.records import Store
from orchestration.store.sweeps import SweepDirectory
from tests.deletion.tables import ROW_COUNT, build_ridge_sweep, write_list, write_table
from tests.report.conftest import SWEEP_NAME
from tests.support.released import SWEEPS, unpack_released
from tests.support.sweeps import run_sweep_in_process


def find_type_errors(value, expected_type, path=""):
    """Returns the JSON paths below `path` at which `value` does not match `expected_type`."""
    origin, arguments = get_origin(expected_type), get_args(expected_type)
    if origin in (Union, UnionType):
        return min((find_type_errors(value, member_type, path) for member_type in arguments), key=len)
    if origin is Literal:
        return [] if value in arguments else [path]
    if expected_type is Any:
        return []
    runtime_type = (
        dict
        if is_typeddict(expected_type)
        else int | float
        if expected_type is float
        else origin or expected_type
    )
    if not isinstance(value, runtime_type):
        return [path]
    if is_typeddict(expected_type):
        hints = get_type_hints(expected_type)
        invalid_keys = (value.keys() - hints.keys()) | (expected_type.__required_keys__ - value.keys())
        nested_errors = [
            find_type_errors(value[key], hints[key], f"{path}/{key}") for key in value if key in hints
        ]
        return [f"{path}/{key}" for key in sorted(invalid_keys)] + [
            error for errors in nested_errors for error in errors
        ]
    items = value.values() if origin is dict else value if origin is list else ()
    return [error for item in items for error in find_type_errors(item, arguments[-1], path)]


def test_type_check_detects_unknown_missing_and_mistyped_keys():
    assert find_type_errors({"mean": "1", "std": None, "ci95": [0, 1.0], "extra": 0}, MetricSummary) == [
        "/extra",
        "/n",
        "/mean",
    ]


@pytest.mark.parametrize(
    ("file", "schema"), [("results", SweepResults), ("details", SweepDetails), ("manifest", Manifest)]
)
def test_sweep_files_match_schema(published, file, schema):
    assert find_type_errors(open_sweep(str(published[0]), SWEEP_NAME).read(f"{file}.json"), schema) == []


def test_first_release_results_match_schema(tmp_path):
    store = str(unpack_released(tmp_path) / "store")
    for name in SWEEPS:
        assert find_type_errors(open_sweep(store, name).read("results.json"), SweepResults) == []
        assert find_type_errors(open_sweep(store, name).read("details.json"), SweepDetails) == []


def test_plans_caches_and_names_match_schema(tmp_path):
    table = write_table(tmp_path / "t.parquet", id=[f"row-{row}" for row in range(ROW_COUNT)])
    sweep = build_ridge_sweep(table, exclude=str(write_list(tmp_path / "list.csv", "id", "row-3")))
    sweep.update(forget=[{"random": 3}], methods=["exact", "mask-logits"], search="none", audits=[])
    store = tmp_path / "store"
    result = run_sweep_in_process(sweep, store)
    assert find_type_errors(orchestration.plan(sweep, store=store), PlannedSweep) == []
    assert find_type_errors(orchestration.features(sweep, store=store), FeatureCacheList) == []
    (export_table,) = build_manifest(result.plan, Store(store))["export"]["tables"]
    names = Store(store).require(export_table["names"])
    assert find_type_errors(names, NamesRecord) == []
    optional_keys = {"excluded", "copies", "card", "content_ledger", "origin"}
    assert names.keys() - {"origin"} == get_type_hints(NamesRecord).keys() - optional_keys


def test_schema_does_not_import_torch():
    modules = ", ".join(("commands", "details", "manifest", "results"))
    script = (
        f"import sys; from orchestration.results.schema import {modules}; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_tables_with_same_title_have_separate_details(published, tmp_path, monkeypatch):
    source, directory = open_sweep(str(published[0]), SWEEP_NAME), SweepDirectory(Store(tmp_path), "twins")
    directory.write("manifest.json", source.read("manifest.json"))
    for file in ("results.json", "details.json"):  # a title shows the model's label, and hides this axis
        text = json.dumps(source.read(file))
        directory.write(file, text.replace("features/msl-mse", "features/sfx-ce"))

    def read_accuracies(directory):
        text = format_runs_csv(read_results(directory)["rows"], ["forget_acc"], read_details(directory))
        return [line["forget_acc"] for line in csv.DictReader(io.StringIO(text))]

    assert read_accuracies(directory) == read_accuracies(source)
    monkeypatch.setattr(page, "_MAX_UMAP_TABLES", 0)
    assert page.render_report(directory).count('<tr class="baseline">') == 4
