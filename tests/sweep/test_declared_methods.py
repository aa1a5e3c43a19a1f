"""A method's own attributes and name earn it no guarantee."""

import json
from pathlib import Path

import pytest

from orchestration.results.reader import open_sweep, read_results
from tests.deletion.conftest import command
from tests.deletion.folders import publish_sweep
from tests.support.patterns import write_patterns_sweep

__all__ = ["command"]

METHODS_SOURCE = """
import torch
from unlearn_core.methods import Method
from unlearn_core.methods.exact import Exact
from unlearn_core.methods.fresh import Fresh

class DeclaresExact(Method):
    reads, exact = ("forget",), True
    def run(self, task):
        torch.save(task.model.state_dict(), "original.pt")
        yield task.model

class ExtendsExact(Exact):
    only_head = None
    run = DeclaresExact.run

class DeclaresCleanStart(DeclaresExact):
    exact, starts_clean = False, True

class KeepsBackbone(DeclaresCleanStart):
    reads, changes_backbone = ("retain",), False

class TrainsGivenModel(Fresh):
    def run(self, task):
        yield self.train_on_retain_set(task, task.model, "frozen")

class ReturnsGivenModel(Fresh):
    def run(self, task):
        yield task.model

class LoadsOriginal(Fresh):
    def run(self, task):
        task.model.load_state_dict(torch.load("original.pt"))
        yield task.model
"""
UNCHANGED = ["DeclaresExact", "ExtendsExact", "DeclaresCleanStart", "KeepsBackbone"]


@pytest.fixture
def run_methods(command, tmp_path):
    Path("declared.py").write_text(METHODS_SOURCE)
    sweep = write_patterns_sweep(tmp_path)
    sweep["data"]["features"] = str(tmp_path / "patterns.npz")

    def run(**class_names):
        methods = {label: {"use": f"declared:{name}"} for label, name in class_names.items()}
        return publish_sweep({**sweep, "methods": methods, "budgets": {"quick": 8}}, "store")

    return run


def export_receipt(command, method):
    return command(
        "export", "patterns", "--store=store", f"--method={method}", f"--out={method}", "--json"
    ).json


def test_method_that_changes_nothing_is_judged_by_the_audit(command, run_methods):
    labels = dict(zip(["exact", "fresh", "clean", "top"], UNCHANGED, strict=True))
    result = run_methods(**labels)
    assert result.row("retrain")["verdict"] == "exact"
    for label in labels:
        assert result.row(label)["verdict"] == "did not forget"
        receipt = export_receipt(command, label)
        assert (receipt["exact"], receipt["effect"], receipt["guarantees"]) == (False, "suppressed", [])


def test_clean_start_is_handed_an_untrained_model_and_named_as_trusted(command, run_methods):
    result = run_methods(trains="TrainsGivenModel", returns="ReturnsGivenModel")
    assert result.row("returns")["verdict"] == "collapsed"
    assert result.row("trains")["verdict"] == "exact"
    assert "taken on trust: the method declared:TrainsGivenModel" in result.row("trains")["verdict_reason"]
    assert "declared:TrainsGivenModel" in str(export_receipt(command, "trains")["guarantees"])


def test_measurement_withdraws_the_trust_in_a_method(command, run_methods):
    run_methods(saves="DeclaresExact")
    row = run_methods(loads="LoadsOriginal").row("loads")
    assert row["verdict"] == "did not forget" and row["contradictions"]
    assert not export_receipt(command, "loads")["exact"]


def test_declared_guarantee_of_an_earlier_release_is_withdrawn(command, run_methods):
    run_methods(trains="TrainsGivenModel")
    path = Path("store/sweeps/patterns/manifest.json")
    manifest = json.loads(path.read_text())
    (table,) = manifest["export"]["tables"]
    for entry in (table, *table["cells"]):
        del entry["weight_facts"]
    path.write_text(json.dumps(manifest))
    verdicts = {
        row["method"]: row["verdict"] for row in read_results(open_sweep("store", "patterns"))["rows"]
    }
    assert (verdicts["retrain"], verdicts["trains"]) == ("exact", "not audited")
    assert export_receipt(command, "retrain")["exact"] and not export_receipt(command, "trains")["exact"]
