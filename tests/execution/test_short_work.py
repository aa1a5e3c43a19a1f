"""The default executor starts Ray only when the estimated time saved exceeds its startup time."""

import json
import math
import os
import threading
from collections import Counter

import pytest
import ray

import orchestration
from orchestration.commands.run import driver_jobs
from orchestration.commands.run.progress_estimate import ProgressEstimate
from orchestration.execution import in_process
from orchestration.execution.ray import local
from orchestration.execution.ray.executor import RayExecutor
from orchestration.execution.worker import Worker
from orchestration.planning.resources.machine import Machine, NodeGroup
from tests.support.sweeps import strip_timings

pytestmark = pytest.mark.usefixtures("quick_database")


class RayStartedError(Exception):
    pass


@pytest.fixture
def no_ray(monkeypatch):
    def raise_started(*_):
        raise RayStartedError

    monkeypatch.setattr(RayExecutor, "execute", raise_started)
    monkeypatch.setattr(Machine, "detect_local", lambda: Machine((NodeGroup(2, 0),), "float32"))
    monkeypatch.setattr(driver_jobs, "RAY_START_SECONDS", math.inf)


def test_short_sweep_does_not_start_ray(file, tmp_path, no_ray):
    assert orchestration.run(file, store=tmp_path / "store")["complete"]


@pytest.mark.parametrize(
    ("overrides", "options"),
    [([], {"executor": "ray"}), (["methods.own.use=own:Dies"], {}), (["resources.train.workers=2"], {})],
)
def test_ray_is_used_if_requested_or_for_user_code_or_ray_train(file, tmp_path, no_ray, overrides, options):
    with pytest.raises(RayStartedError):
        orchestration.run(file, overrides, store=tmp_path / "store", **options)


def test_long_sweep_starts_ray(file, tmp_path, no_ray, monkeypatch):
    monkeypatch.setattr(driver_jobs, "RAY_START_SECONDS", 0)
    monkeypatch.setattr(driver_jobs, "_RAY_OVERHEAD_SECONDS_PER_JOB", 0)
    with pytest.raises(RayStartedError):
        orchestration.run(file, store=tmp_path / "store")


def test_switch_to_ray_mid_sweep_gives_same_rows(file, tmp_path, monkeypatch):
    in_process_results = orchestration.run(file, store=tmp_path / "alone", executor="in-process")
    counts_at_switch, execute = [], RayExecutor.execute

    def count_and_execute(executor, scheduler, *args):
        counts_at_switch.append(scheduler.computed.total())
        execute(executor, scheduler, *args)

    monkeypatch.setattr(RayExecutor, "execute", count_and_execute)
    monkeypatch.setattr(in_process, "PROGRESS_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(driver_jobs.DriverJobRunner, "run_during_ray_startup", lambda *_: None)
    monkeypatch.setattr(driver_jobs, "needs_ray", lambda estimate: estimate.done.total() >= 2)
    mixed_results = orchestration.run(file, store=tmp_path / "shared")
    assert (
        2 <= counts_at_switch[0] < mixed_results["work"]["computed"] == in_process_results["work"]["computed"]
    )
    assert json.dumps(strip_timings(mixed_results["rows"])) == json.dumps(
        strip_timings(in_process_results["rows"])
    )


def test_jobs_use_user_home_during_ray_startup(file, tmp_path, monkeypatch):
    in_process_results = orchestration.run(file, store=tmp_path / "alone", executor="in-process")
    homes, starting, jobs_ran, attempt = [], threading.Event(), threading.Event(), Worker.try_compute

    def slow_init(**options):
        starting.set()
        assert jobs_ran.wait(60), "no job ran while Ray was starting"
        return init(**options)

    def record_home(worker, *arguments, **options):
        assert starting.wait(60)
        homes.append(os.environ["HOME"])
        if len(homes) == 3:
            jobs_ran.set()
            assert started.wait(60)
        return attempt(worker, *arguments, **options)

    def start_and_signal(*arguments):
        start(*arguments)
        started.set()

    init, start, started = ray.init, local._init_ray, threading.Event()
    monkeypatch.setattr(ray, "init", slow_init)
    monkeypatch.setattr(local, "_init_ray", start_and_signal)
    monkeypatch.setattr(Worker, "try_compute", record_home)
    monkeypatch.setattr(driver_jobs, "estimate_ray_savings", lambda _: math.inf)
    mixed_results = orchestration.run(file, store=tmp_path / "shared")
    assert set(homes) == {os.environ["HOME"]}
    assert 3 <= len(homes) < mixed_results["work"]["computed"] == in_process_results["work"]["computed"]
    assert json.dumps(strip_timings(mixed_results["rows"])) == json.dumps(
        strip_timings(in_process_results["rows"])
    )


@pytest.mark.parametrize(
    ("overrides", "start_seconds", "is_computed"),
    [([], 1000, True), ([], 0, False), (["methods.own.use=own:Dies"], 1000, False)],
)
def test_long_jobs_and_user_code_wait_for_ray(
    file, tmp_path, monkeypatch, overrides, start_seconds, is_computed
):
    def execute_never_ready(executor, scheduler, setup, machine, watch, meanwhile):
        meanwhile(lambda: False)
        assert bool(scheduler.computed) == is_computed
        raise RayStartedError

    monkeypatch.setattr(RayExecutor, "execute", execute_never_ready)
    monkeypatch.setattr(driver_jobs, "estimate_ray_savings", lambda _: math.inf)
    monkeypatch.setattr(driver_jobs, "RAY_START_SECONDS", start_seconds)
    monkeypatch.setattr(driver_jobs, "_SHORT_JOB_SECONDS", 0)
    with pytest.raises(RayStartedError):
        orchestration.run(file, overrides, store=tmp_path / "store")


@pytest.mark.parametrize(("job_seconds", "expected"), [(0.004, False), (0.1, True)])
def test_ray_is_not_used_for_many_tiny_jobs(job_seconds, expected):
    serial_seconds = 100_000 * job_seconds
    estimate = ProgressEstimate(
        Counter(), Counter(search=100_000), serial_seconds / 8, 0, serial_seconds, uses_ray_train=False
    )
    assert driver_jobs.needs_ray(estimate) == expected


def test_sweep_stays_in_driver_if_ray_is_slower(file, tmp_path, monkeypatch):
    def execute_ready(executor, scheduler, setup, machine, watch, meanwhile):
        meanwhile(lambda: True)

    monkeypatch.setattr(RayExecutor, "execute", execute_ready)
    monkeypatch.setattr(driver_jobs, "needs_ray", lambda _: True)
    monkeypatch.setattr(driver_jobs, "_RAY_OVERHEAD_SECONDS_PER_JOB", 1000)
    assert orchestration.run(file, store=tmp_path / "store")["complete"]
