"""The estimated time of a sweep, before and while it runs."""

from types import SimpleNamespace

import pytest

from orchestration.commands.run.progress_estimate import ProgressEstimate
from orchestration.config.schema import JobResourcesConfig
from orchestration.execution import scheduler
from orchestration.planning.resources.costs import WorkSize, estimate_job_cost
from orchestration.planning.resources.machine import Machine, NodeGroup
from orchestration.search.workflows import replay_sweep
from orchestration.store.records import Store
from tests.support.sweeps import build_sweep_plan
from tests.sweep.test_gpu_slots import build_resnet_architecture


@pytest.mark.parametrize(("batch_size", "measured_images_per_second"), [(64, 27_900), (256, 47_600)])
def test_gpu_estimate_matches_measured_resnet18_rates(batch_size, measured_images_per_second):
    workload = build_resnet_architecture(32), WorkSize(1_000_000, batch_size=batch_size)
    seconds = estimate_job_cost(
        "models", "", [workload], JobResourcesConfig(), Machine((NodeGroup(16, 1),), "bfloat16")
    ).seconds
    assert 1_000_000 / seconds == pytest.approx(measured_images_per_second, rel=0.15)


def test_remaining_time_decreases_and_grows_for_overdue_job(sweep, tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(scheduler, "time", clock)
    now, state = 0.0, replay_sweep(build_sweep_plan(sweep, tmp_path), Store(tmp_path))
    before = ProgressEstimate.from_sweep(state)
    (job,) = state.scheduler.take_jobs(max_seconds=0)
    now = job.cost.seconds / 2
    assert ProgressEstimate.from_sweep(state).serial_seconds == pytest.approx(
        before.serial_seconds - now, abs=1e-3
    )
    for now in (60, 120):
        estimate = ProgressEstimate.from_sweep(state)
        assert estimate.seconds >= 0.9 * now > 10 * before.seconds and estimate.remaining == before.remaining


def count_pending_audit_jobs(sweep, store, audits):
    return ProgressEstimate.from_sweep(
        replay_sweep(build_sweep_plan({**sweep, "audits": audits}, store), Store(store))
    ).remaining["audits"]


def test_plan_counts_shadows_controls_and_the_originals_audits(sweep, tmp_path):
    sweep["forget"] = [{"random": 20}]
    assert count_pending_audit_jobs(sweep, tmp_path, {"recovery": {}}) == 3
    assert count_pending_audit_jobs(sweep, tmp_path, {"ulira": {"shadows": 8}}) == 16
