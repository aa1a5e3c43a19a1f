"""Runs a sweep: replays it against the store, and has an executor compute what is missing."""

import json
import logging
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path

from rich.console import Console

from orchestration import DEFAULT_STORE, __version__
from orchestration.commands.run.driver_jobs import DriverJobRunner
from orchestration.commands.run.feature_caches import (
    describe_caches,
    schedule_feature_caches,
    schedule_independent_jobs,
)
from orchestration.commands.run.manifest import build_manifest, validate_same_data, write_manifest
from orchestration.commands.run.progress import WaitingDisplay
from orchestration.commands.run.progress_estimate import ProgressEstimate
from orchestration.commands.run.publisher import ResultPublisher
from orchestration.commands.run.run_log import RunLogHandler
from orchestration.commands.run.supervisor import RunSupervisor, enforce_limits
from orchestration.config.loader import SweepInput, SweepSource, load_sweep
from orchestration.environment import NO_TELEMETRY, override_environment
from orchestration.execution.executor import Executor
from orchestration.execution.in_process import InProcessExecutor
from orchestration.execution.ray.executor import RayExecutor
from orchestration.execution.ray.ray_private import JOB_DIRECTORY_NAME
from orchestration.execution.worker import WorkerConfig
from orchestration.planning.data.resolver import DatasetResolver
from orchestration.planning.data.scan_cache import UnscannedFiles
from orchestration.planning.plan import Plan, build_plan
from orchestration.planning.resources.machine import Machine
from orchestration.planning.single_pass import build_single_pass_plan, find_single_pass_variants
from orchestration.report.quantities import format_duration, format_phase_counts
from orchestration.report.terminal.console import EscapingConsole
from orchestration.results.schema.commands import FeatureCacheList
from orchestration.results.schema.manifest import Manifest
from orchestration.results.schema.results import SweepResults
from orchestration.search.workflows import SweepState, replay_sweep
from orchestration.stages.container_scans import ScanContainersStage
from orchestration.store.data_notes import compute_version_id
from orchestration.store.heartbeats import Heartbeat
from orchestration.store.records import Store, get_record_name
from orchestration.store.sweeps import LogFile, SweepDirectory
from orchestration.store.verification import delete_stale_descendants
from orchestration.tracking.location import TrackingBackend
from orchestration.tracking.writer import MLFLOW_CLIENT_ENVIRONMENT
from unlearn_core.errors import InputError, build_unknown_name_error

logger = logging.getLogger(__name__)


def run(
    sweep: SweepInput,
    overrides: Sequence[str] = (),
    *,
    store: str | Path = DEFAULT_STORE,
    tracking: str | None = None,
    address: str | None = None,
    executor: str = "auto",
    verbose: bool = False,
) -> SweepResults:
    """Runs whatever is missing from a sweep, and returns its results as `unlearn run --json` prints them.

    Work that fails does not raise: its rows say so, and `complete` is false.

    Args:
        sweep: The path of a sweep file, or a dict with the same keys.
        overrides: Changes to the sweep, such as `search.trials=5`.
        store: The folder or `s3://` location that holds all results.
        tracking: MLflow's URI. By default it is MLFLOW_TRACKING_URI, or else SQLite in the store.
        address: A Ray cluster to join, as `HOST:6379` or `auto`.
        executor: `ray`; `in-process` to compute one job at a time in this process; or `auto`, which does
            that unless Ray would repay its start.
        verbose: Whether to show the run's log on standard error as it is written.

    Raises:
        InputError: The sweep, its data or an argument is wrong.
    """
    generation = None
    while True:
        job_executor = _create_executor(executor, address)
        with _open_driver(sweep, overrides, store, job_executor, verbose, generation) as driver:
            generation = driver.store.fence.generation
            if results := driver.run(
                TrackingBackend.resolve(tracking, driver.store, job_executor.on_cluster)
            ):
                return results


def features(
    sweep: SweepInput,
    overrides: Sequence[str] = (),
    *,
    store: str | Path = DEFAULT_STORE,
    address: str | None = None,
    executor: str = "auto",
    verbose: bool = False,
) -> FeatureCacheList:
    """Builds only a sweep's feature caches, and describes them as `unlearn features --json` does.

    Args:
        sweep: The path of a sweep file, or a dict with the same keys.
        overrides: Changes to the sweep, such as `model.backbone=resnet18`.
        store: The folder or `s3://` location that holds the caches.
        address: A Ray cluster to join, as `HOST:6379` or `auto`.
        executor: `ray`; `in-process` to compute one job at a time in this process; or `auto`, which does
            that unless Ray would repay its start.
        verbose: Whether to show the run's log on standard error as it is written.

    Raises:
        InputError: The sweep, its data or an argument is wrong.
    """
    with _open_driver(
        sweep, overrides, store, _create_executor(executor, address), verbose, applies_requests=False
    ) as driver:
        return driver.build_features()


def _create_executor(name: str, address: str | None) -> Executor:
    if name in ("auto", "ray"):
        return RayExecutor(address, only_for_long_work=name == "auto")
    if name != "in-process":
        raise build_unknown_name_error("executor", name, ["auto", "ray", "in-process"])
    if address:
        raise InputError(
            "the in-process executor joins no cluster; leave out --address, or use the executor ray",
            code="conflicting_options",
        )
    return InProcessExecutor()


@contextmanager
def _open_driver(
    sweep: SweepInput,
    overrides: Sequence[str],
    store: str | Path,
    executor: Executor,
    verbose: bool,
    generation: str | None = None,
    applies_requests: bool = True,
) -> Iterator["_SweepDriver"]:
    """Plans `sweep`, and yields a driver for it. Only shard scans have been written by then."""
    source = load_sweep(sweep, overrides)
    record_store = Store(store, writable=False, generation=generation)
    record_store.check()
    record_store.fence.check()
    if executor.on_cluster and f"/{JOB_DIRECTORY_NAME}/" in record_store.location:
        raise InputError(
            "Ray deletes a job's own folder when it ends; give --store as s3://... or a shared folder",
            code="store_not_shared",
        )
    console = EscapingConsole(stderr=True)
    with (
        RunLogHandler(console, verbose) as log,
        record_store.fence.guard_local_files(),
        override_environment({**MLFLOW_CLIENT_ENVIRONMENT, **NO_TELEMETRY}),
        redirect_stdout(sys.stderr),
        executor.connect(source) as machine,
    ):
        logger.info(
            "unlearn-sweep %s on %s, with the store %s.",
            __version__,
            platform.platform(),
            record_store.location,
        )
        logger.info("The sweep: %s", json.dumps(source.root.to_plain(), default=str))
        resolver = DatasetResolver(
            record_store, None, executor.parallel_map, applies_requests=applies_requests
        )
        resolver.scan_cache.deferred_sources = set(find_single_pass_variants(source))
        plan = None
        while plan is None:
            try:
                plan = build_plan(source, record_store, machine, resolver)
            except UnscannedFiles as files:
                build_scan_plan = partial(build_single_pass_plan, files=files)
                scan_plan = build_scan_plan(source, record_store, machine, resolver)
                _SweepDriver(scan_plan, record_store, executor, console, log, build_scan_plan).scan_files()
        if plan.shortages:
            raise plan.shortages[0]
        with plan.dataset_resolver.report_all_unreadable():
            yield _SweepDriver(plan, record_store, executor, console, log)


class _SweepDriver:
    """One run of one sweep, from its plan to its results."""

    def __init__(
        self,
        plan: Plan,
        store: Store,
        executor: Executor,
        console: Console,
        log: RunLogHandler,
        rebuild_plan: Callable[[SweepSource, Store, Machine, DatasetResolver], Plan] = build_plan,
    ) -> None:
        self.store, self._rebuild_plan = store, rebuild_plan
        self._plan, self._executor = plan, executor
        self._console, self._log = console, log
        self._directory = SweepDirectory(store, plan.name)
        self._heartbeat = Heartbeat(self._directory)

    def run(self, tracking: TrackingBackend) -> SweepResults | None:
        """Returns the results, or None if the sweep must be planned and replayed again."""
        validate_same_data(self._plan, self.store)
        with self._start_workflows(replay_sweep) as sweep:
            write_manifest(self._directory, self._build_manifest())
            logger.info("MLflow is at %s.", tracking.display_uri)
            publisher = ResultPublisher(sweep, self.store, tracking)
            self._execute_jobs(sweep, publisher.publish_updates)
            if delete_stale_descendants(self.store):
                logger.warning("A damaged model was replaced, so a new run repeats the work that came of it.")
                publisher.abort()
                return None
            if sweep.needs_new_plan and self._heartbeat.stop_reason is None:
                logger.info("The memorised samples are chosen, so a new run plans the rest.")
                publisher.abort()
                return None
            results = publisher.finish(self._heartbeat.stop_reason)
            if results["complete"]:
                logger.info("The sweep is complete.")
                self._heartbeat.outcome = "complete", None
            else:
                logger.warning("The sweep is incomplete: %s", results["stopped"])
                self._heartbeat.outcome = "stopped", results["stopped"]
                self._log.failed = True
        return results

    def build_features(self) -> FeatureCacheList:
        with self._start_workflows(schedule_feature_caches) as sweep:
            sweep_manifest = self._build_manifest()
            if self._directory.read("results.json") is None:  # else the manifest must still match the results
                self._directory.write("manifest.json", sweep_manifest)
            self._execute_jobs(sweep, lambda: None)
            reason = self._heartbeat.stop_reason or "only its features were asked for"
            self._heartbeat.outcome = "stopped", reason
        caches = describe_caches(self._plan, self.store, sweep.scheduler)
        self._log.failed = not caches["complete"]
        return caches

    def scan_files(self) -> None:
        """Runs the jobs of `build_single_pass_plan`. The next plan scans whatever they failed to."""
        if not self._plan.upstream:
            return
        self.store.create()
        with self._heartbeat:
            enforce_limits(self._plan, self._heartbeat)
            if self._heartbeat.stop_reason is None:
                self._replan_for_workers()
            jobs = [job for job in self._plan.upstream.values() if isinstance(job.stage, ScanContainersStage)]
            try:
                self._execute_jobs(schedule_independent_jobs(self._plan, self.store, jobs), lambda: None)
            finally:
                for job in jobs:  # a record would outlast a removal of its scans
                    self.store.blobs.delete(get_record_name(job.key))
            self._heartbeat.outcome = "stopped", self._heartbeat.stop_reason or "its data has been scanned"
        if reason := self._heartbeat.stop_reason:
            raise InterruptedError(
                f"the run stopped while scanning its data, and will resume there: {reason}"
            )

    @contextmanager
    def _start_workflows(self, create_state: Callable[[Plan, Store], SweepState]) -> Iterator[SweepState]:
        """Calls `create_state`, which is the last validation of the input, before anything is written."""
        sweep = create_state(self._plan, self.store)
        self.store.create()
        self._plan.dataset_resolver.save_caches()
        with self._heartbeat:
            self._log_plan(sweep)
            self._log.start_saving(
                LogFile(
                    self._directory,
                    {compute_version_id(planner.shard_digests) for planner in self._plan.models},
                )
            )
            if not sweep.scheduler.finished:
                enforce_limits(self._plan, self._heartbeat)
            if self._has_work(sweep) and self._replan_for_workers():
                sweep = create_state(self._plan, self.store)
                self._log_plan(sweep)
            if sweep.scheduler.result_cache:  # the replay could not write what it read individually
                sweep.scheduler.result_cache.save()
            yield sweep
            if sweep.scheduler.finished and not sweep.scheduler.failures:
                self._plan.dataset_resolver.scan_cache.delete_scanned_features()
            logger.info(
                "Jobs: %(computed)d computed, %(reused)d reused, %(failed)d failed.",
                sweep.scheduler.get_job_counts(),
            )
            self._heartbeat.fields["progress"] = ProgressEstimate.from_sweep(sweep).count_by_phase()

    def _build_manifest(self) -> Manifest:
        sweep_manifest = build_manifest(self._plan, self.store)
        logger.info(
            "Versions: %s.",
            ", ".join(f"{name} {version}" for name, version in sweep_manifest["versions"].items()),
        )
        return sweep_manifest

    def _log_plan(self, sweep: SweepState) -> None:
        plan, estimate = sweep.plan, ProgressEstimate.from_sweep(sweep)
        logger.info("%s has %s, in %s.", type(self._executor).__name__, plan.machine, plan.machine.precision)
        logger.info(
            "Planned %d cells: %s; about %s left.",
            len(plan.cells),
            format_phase_counts(estimate.count_by_phase()),
            format_duration(estimate.seconds),
        )
        for warning in plan.warnings:
            logger.warning("%s", warning)

    def _has_work(self, sweep: SweepState) -> bool:
        return not sweep.scheduler.finished and self._heartbeat.stop_reason is None

    def _replan_for_workers(self) -> bool:
        """Checks the workers, and returns whether their hardware made a new plan necessary."""
        plan, display = self._plan, WaitingDisplay(self._console, self._plan.name)

        def on_wait(reason: str) -> bool:
            display.update(reason)
            self._heartbeat.fields["waiting"] = reason
            return self._heartbeat.stop_reason is None

        machine = self._executor.check_workers(plan, self.store, on_wait)
        if machine is None:
            plan.precision_settled = "precision" in (self._directory.read("manifest.json") or {})
        elif machine != plan.machine:
            self._plan = self._rebuild_plan(plan.source, self.store, machine, plan.dataset_resolver)
        return self._plan is not plan

    def _execute_jobs(self, sweep: SweepState, on_tick: Callable[[], None]) -> None:
        if not self._has_work(sweep):
            return
        plan = self._plan
        for warning in plan.warnings:
            self._console.out(f"Note: {warning}", highlight=False)
        supervisor = RunSupervisor(sweep, self._heartbeat, on_tick, self._console)
        worker_config = WorkerConfig(
            self.store.location, self._heartbeat.stop_blob, plan.model_code, self.store.fence.pin_generation()
        )
        with supervisor.progress:
            on_startup = None
            if self._executor.leaves_short_work:
                driver_runner = DriverJobRunner(sweep, worker_config, supervisor)
                driver_runner.run_until_ray_is_needed()
                on_startup = driver_runner.run_during_ray_startup
            if self._has_work(sweep):
                self._executor.execute(
                    sweep.scheduler, worker_config, plan.machine, supervisor.report_progress, on_startup
                )
        self.store.fence.raise_if_fenced()
        failures_by_reason = {failure.reason: failure for failure in sweep.scheduler.failures.values()}
        for failure in failures_by_reason.values():
            self._console.out(failure.traceback or failure.reason, highlight=False)
