"""An audit has a separate record, so enabling one repeats no unlearning."""

import pytest

from tests.support.sweeps import get_metric_mean, run_sweep_in_process, strip_timings
from unlearn_core.audits import AUDITS
from unlearn_core.methods import METHODS
from unlearn_core.metrics.registry import METRICS

SEQUENCE_OVERRIDE = "forget=[{sequence: [bee, dog]}]"


@pytest.fixture
def sweep(sweep):
    return {**sweep, "methods": {"ftr": {}}, "search": "none", "audits": []}


@pytest.fixture
def method_runs(monkeypatch):
    """A list that gains one entry for each call of the `ftr` method."""
    calls, run = [], METHODS["ftr"].run
    monkeypatch.setattr(METHODS["ftr"], "run", lambda *arguments: calls.append(1) or run(*arguments))
    return calls


@pytest.mark.parametrize("overrides", [(), (SEQUENCE_OVERRIDE,)])
def test_adding_audit_reuses_unlearning_and_gives_same_rows(sweep, tmp_path, method_runs, overrides):
    combined = run_sweep_in_process(sweep, tmp_path / "together", "audits=[recovery]", *overrides)
    separate_audit_count = 2 + len(combined.plan.tables[0].runs)
    assert len(method_runs) == 2
    assert combined.count("audit") == separate_audit_count, "only the controls' and the original's run alone"

    run_sweep_in_process(sweep, tmp_path / "later", *overrides)
    method_runs.clear()
    incremental = run_sweep_in_process(sweep, tmp_path / "later", "audits=[recovery]", *overrides)
    assert {job.stage.kind for job in incremental.computed} == {
        "audit",
        "views",
        "control",
    } and not method_runs
    assert strip_timings(incremental.rows) == strip_timings(combined.rows)
    assert "recovered_finetune_acc" in incremental.rows[-1]["metrics"]
    assert not run_sweep_in_process(sweep, tmp_path / "together", *overrides).computed, (
        "nor does switching it off"
    )


def test_weights_over_keep_mb_are_recomputed(sweep, tmp_path, method_runs):
    run_sweep_in_process(sweep, tmp_path / "lean", "keep_mb=0")
    assert len(list(tmp_path.glob("lean/tensors/unlearned/*"))) == 1, "the first run's are always kept"
    method_runs.clear()
    limited = run_sweep_in_process(sweep, tmp_path / "lean", "keep_mb=0", "audits=[recovery]")
    assert len(method_runs) == 1
    assert strip_timings(limited.rows) == strip_timings(
        run_sweep_in_process(sweep, tmp_path / "full", "audits=[recovery]").rows
    )


def test_corrupt_weights_are_recomputed(sweep, tmp_path):
    run_sweep_in_process(sweep, tmp_path / "damaged")
    for file in tmp_path.glob("damaged/tensors/unlearned/*"):
        file.write_bytes(file.read_bytes()[:-4] + b"\1\2\3\4")
    audited = run_sweep_in_process(sweep, tmp_path / "damaged", "audits=[recovery]")
    assert strip_timings(audited.rows) == strip_timings(
        run_sweep_in_process(sweep, tmp_path / "whole", "audits=[recovery]").rows
    )


def test_changed_audit_or_metric_is_recomputed_from_stored_weights(sweep, tmp_path, monkeypatch, method_runs):
    first = run_sweep_in_process(sweep, tmp_path, "audits=[recovery]")
    method_runs.clear()
    monkeypatch.setattr(AUDITS["recovery"], "version", AUDITS["recovery"].version + 1)
    assert {
        job.stage.kind for job in run_sweep_in_process(sweep, tmp_path, "audits=[recovery]").computed
    } == {"audit"}
    monkeypatch.setattr(type(METRICS["entropy"]), "version", 2)
    second = run_sweep_in_process(sweep, tmp_path, "audits=[recovery]")
    assert {job.stage.kind for job in second.computed} == {"baseline", "final"} and not method_runs
    assert get_metric_mean(second.row("ftr"), "request_s") == get_metric_mean(first.row("ftr"), "request_s")


def test_more_shadows_reuse_existing_runs(sweep, tmp_path):
    run_sweep_in_process(sweep, tmp_path, "audits={ulira: {shadows: 8}}")
    result = run_sweep_in_process(sweep, tmp_path, "audits={ulira: {shadows: 10}}")
    assert (result.count("model"), result.count("shadow"), result.count("final")) == (2, 4, 0)
