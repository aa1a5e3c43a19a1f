import csv
import io
import json
import re
import shlex

import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from orchestration.cli import app
from orchestration.report.html.charts.comparisons import compute_pareto_front
from tests.report.conftest import METHOD_LABEL, SCENARIO_NAME, SWEEP_NAME
from tests.support.sweeps import get_metric_mean
from unlearn_core import InputError


@pytest.fixture
def report(published):
    def command(*options):
        result = CliRunner().invoke(
            app,
            ["report", SWEEP_NAME, "--store", str(published[0]), *map(str, options)],
            catch_exceptions=False,
        )
        assert result.exit_code == 0
        return result.stdout

    return command


def test_report_from_store_matches_run_results(published, report):
    assert json.loads(report("--json")) == json.loads(json.dumps(published[1]))
    assert METHOD_LABEL in report() and SCENARIO_NAME in report()


def test_csv_has_metrics_and_escapes_formulas(published, report, tmp_path):
    report("--out", tmp_path / "rows.CSV")
    by_row, by_run = (
        list(csv.DictReader(io.StringIO(text)))
        for text in ((tmp_path / "rows.CSV").read_text(), report("--format", "runs-csv"))
    )
    rows = published[1]["rows"]
    assert [float(line["test_retain_acc"]) for line in by_row] == [
        get_metric_mean(row, "test_retain_acc") for row in rows
    ]
    assert len(by_run) == sum(row["runs"] for row in rows) == 48
    assert sum(float(line["forget_acc"]) for line in by_run[:4]) / 4 == pytest.approx(
        get_metric_mean(rows[0], "forget_acc")
    )
    assert (by_row[2]["method"], by_run[0]["request"]) == (f"'{METHOD_LABEL}", "'-bee")
    assert float(by_row[0]["score"]) < 0, "a negative number is not a formula"


def test_where_and_best_filters(published, report):
    rows = json.loads(report("--where", "head=msl-mse", "--where", "budget=quick", "--json"))["rows"]
    assert [(row["model"], row["method"]) for row in rows] == [
        ("features/msl-mse", method) for method in ("original", "retrain", METHOD_LABEL, "ga")
    ]
    best = [row for row in json.loads(report("--best", "--json"))["rows"] if row["budget"]]
    for row in best:
        candidates = [
            candidate
            for candidate in published[1]["rows"]
            if (candidate["model"], candidate["budget"]) == (row["model"], row["budget"])
        ]
        assert row["rank"] == min(candidate["rank"] for candidate in candidates if candidate["rank"])
    assert len(best) == len({(row["model"], row["budget"]) for row in best}) >= 2
    for options, cause in (
        (["--where", "budget=quik"], "nearest is 'quick'"),
        (["--metric", "forget_ac"], "nearest is 'forget_acc'"),
    ):
        with pytest.raises(InputError, match=cause):
            report(*options)


def test_markdown_escapes_names(published, report):
    tokens = (
        MarkdownIt("commonmark").enable("table").parse(report("--format", "markdown", "--metric", "idk_auc"))
    )
    inline = [token.children for token in tokens if token.type == "inline"]
    has_bold = any(entry["passes"] for entry in published[1]["recommendations"])
    expected_types = {"text", "strong_open", "strong_close"} if has_bold else {"text"}
    assert {child.type for children in inline for child in children} == expected_types
    texts = ["".join(child.content for child in children) for children in inline]
    assert {METHOD_LABEL, f"features/sfx-ce · {SCENARIO_NAME}", "idk_auc"} <= set(texts)


def test_latex_escapes_names(published, report):
    _, *lines = report("--format", "latex", "--metric", "test_retain_acc").splitlines()
    allowed_commands = {
        "begin",
        "end",
        "toprule",
        "midrule",
        "bottomrule",
        "multicolumn",
        "emph",
        "textbf",
        "pm",
        "cdot",
    }
    assert set(re.findall(r"\\([a-z]+)", "\n".join(lines))) <= allowed_commands | {
        "textbackslash",
        "textless",
        "textgreater",
        "textbar",
    }
    assert r"50\% \& \$x\_1\$ \#\textbackslash{}input\{f\} {*}a{*}" in lines[4]
    summary = published[1]["rows"][0]["metrics"]["test_retain_acc"]
    assert (
        lines[5]
        == rf"original &  & did not forget & {100 * summary['mean']:.1f} $\pm${100 * summary['std']:.1f} \\"
    )


def test_benchmark_preset_has_gaps_to_retrained_means(published, report):
    records = list(csv.DictReader(io.StringIO(report("--preset", "benchmark", "--format", "csv"))))
    rows = published[1]["rows"]
    retrained = {row["model"]: row for row in rows if row["method"] == "retrain"}
    names = {"UA": "forget_acc", "RA": "retain_acc", "TA": "test_retain_acc", "MIA": "mia_svc_nonmember_rate"}
    for record, row in zip(records, rows, strict=True):
        gaps = [
            100 * abs(get_metric_mean(row, name) - get_metric_mean(retrained[row["model"]], name))
            for name in names.values()
        ]
        assert [float(record[f"{label}_gap"]) for label in names] == pytest.approx(gaps)
        assert float(record["UA"]) == pytest.approx(100 - 100 * get_metric_mean(row, "forget_acc"))
        assert float(record["average_gap"]) == pytest.approx(sum(gaps) / 4)
        assert 100 * get_metric_mean(row, "average_gap") >= sum(gaps) / 4 - 1e-9  # a mean of distances
    assert float(records[0]["average_gap"]) > 25  # the original


@pytest.mark.parametrize(("form", "bold"), [("latex", r"\textbf"), ("markdown", "| **")])
def test_benchmark_preset_sets_only_passing_recommendation_in_bold(published, report, form, bold):
    text = report("--preset", "benchmark", "--format", form)
    assert text.count(bold) == sum(entry["passes"] for entry in published[1]["recommendations"])
    assert "Avg. gap" in text and "Time (s)" in text and "settings" in text and METHOD_LABEL not in text


@pytest.mark.parametrize("options", [("--metric", "cost"), ("--format", "html")])
def test_benchmark_preset_rejects_other_columns_and_formats(report, options):
    with pytest.raises(InputError, match="conflicting_options"):
        report("--preset", "benchmark", *options)


def test_recommended_command_exports_recommended_model(published, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recommendation = published[1]["recommendations"][0]
    result = CliRunner().invoke(
        app, [*shlex.split(recommendation["export"])[1:], "--json"], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    source = json.loads((tmp_path / "model/receipt.json").read_text())["source"]
    assert [source[key] for key in ("model", "method", "budget")] == [
        recommendation[key] for key in ("model", "method", "budget")
    ]


def test_report_with_only_baselines(report, tmp_path):
    report("--where", "method=retrain", "--out", tmp_path / "few.html")
    assert (tmp_path / "few.html").read_text().count('<tr class="baseline">') == 4


def test_pareto_front():
    assert compute_pareto_front([(5, 80), (0, 70), (0, 60), (9, 80), (3, 65), (20, 90)]) == [
        (0, 70),
        (5, 80),
        (20, 90),
    ]
