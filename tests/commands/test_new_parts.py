"""A metric or audit needs one file and one registration, and then appears in every output."""

import csv
import io
import os
import re
import shutil
from pathlib import Path

from mlflow import MlflowClient

import orchestration
import unlearn_core
from orchestration.tracking.location import to_sqlite_uri
from orchestration.tracking.mlflow_private import VIEW_TAG
from tests.support.processes import run_unlearn_process, write_sweep_file

METRIC_SOURCE = """
from unlearn_core.metrics.base import Metric
from unlearn_core.metrics.info import MetricInfo

class Toy(Metric):
    reports = (MetricInfo("toy_share", "toy share", "rate", "lower", column=55),)

    def measure(self, evaluation):
        return {"toy_share": 0.4321}
"""
AUDIT_SOURCE = """
from unlearn_core.audits.base import ModelAudit
from unlearn_core.metrics.info import MetricInfo

class Toy(ModelAudit):
    reports = (MetricInfo("toy_finds", "toy finds", "count", "lower", column=56),)

    def measure(self, model, request, train, validation):
        return {"toy_finds": 98765.0}
"""


def append_line(path, line):
    path.write_text(f"{path.read_text()}{line}\n")


def copy_packages_with_plugins(root):
    for package in (orchestration, unlearn_core):
        shutil.copytree(Path(package.__file__).parent, root / package.__name__)
    metrics, audits = root / "unlearn_core/metrics", root / "unlearn_core/audits"
    (metrics / "toy.py").write_text(METRIC_SOURCE)
    append_line(metrics / "registry.py", 'from unlearn_core.metrics.toy import Toy; METRICS["toy"] = Toy()')
    (audits / "toy.py").write_text(AUDIT_SOURCE)
    append_line(audits / "__init__.py", 'from unlearn_core.audits.toy import Toy; AUDITS["toy"] = Toy')
    return root


def test_new_metric_and_audit_appear_in_all_outputs(sweep, tmp_path):
    package_root, store = copy_packages_with_plugins(tmp_path / "tree"), tmp_path / "store"
    sweep.update(
        forget=[{"classes": ["bee"]}], methods=["pulse"], search="none", retrain=False, audits=["toy"]
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(package_root), os.environ["PYTHONPATH"]])}
    file = write_sweep_file(tmp_path / "sweep.yaml", sweep)
    result = run_unlearn_process(
        "run", file, "--store", store, "--executor=in-process", cwd=tmp_path, env=environment
    )
    assert result.returncode == 0, result.stderr

    def run_report(*options):
        """Reads the store with the installed packages, which lack the toy metric and audit."""
        process = run_unlearn_process("report", "small", "--store", store, *options)
        assert process.returncode == 0, process.stderr
        return process.stdout

    page = (store / "sweeps/small/report.html").read_text()
    assert "<button>toy share</button>" in page and "<button>toy finds</button>" in page
    assert "<b>43.2</b>" in page and "<b>98,765</b>" in page
    for stdout in (result.stdout, run_report()):
        assert re.search(r"toy share +toy finds", stdout)
        assert re.search(r"pulse.* 43\.2 +98,765 ", stdout)

    expected = [(0.4321, 98765.0)] * 2  # of the original and of the method
    lines = csv.DictReader(io.StringIO(run_report("--format", "csv")))
    assert [(float(line["toy_share"]), float(line["toy_finds"])) for line in lines] == expected
    client = MlflowClient(to_sqlite_uri(store / "mlflow/mlflow.db"))
    experiment = client.get_experiment_by_name("small")
    run_metrics = [run.data.metrics for run in client.search_runs([experiment.experiment_id])]
    assert [(metrics["toy_share"], metrics["toy_finds"]) for metrics in run_metrics] == expected
    assert '"metrics.`toy_share`", "metrics.`toy_finds`"' in experiment.tags[VIEW_TAG]
