"""`plan`: replays a sweep against the store as a run does, but executes no job."""

from collections.abc import Sequence
from pathlib import Path

from orchestration import DEFAULT_STORE, JSON_SCHEMA_VERSION
from orchestration.commands.run.driver_jobs import RAY_START_SECONDS
from orchestration.commands.run.manifest import validate_same_data
from orchestration.commands.run.progress_estimate import ProgressEstimate
from orchestration.config.loader import SweepInput, load_sweep
from orchestration.planning.data.resolver import DatasetResolver
from orchestration.planning.disk_usage import estimate_node_disk_bytes
from orchestration.planning.plan import build_plan
from orchestration.planning.resources.machine import Machine
from orchestration.planning.search_spaces import count_max_trials
from orchestration.report.quantities import format_duration
from orchestration.results.notes import collect_notes
from orchestration.results.schema.commands import PlannedCell, PlannedSweep
from orchestration.results.table_summary import get_table_keys
from orchestration.search.state import CellState
from orchestration.search.workflows import replay_sweep
from orchestration.store.records import Store


def plan(
    sweep: SweepInput,
    overrides: Sequence[str] = (),
    *,
    store: str | Path = DEFAULT_STORE,
    price: float | None = None,
) -> PlannedSweep:
    """Returns what `run` would do, without computing or writing anything.

    Args:
        sweep: The path of a sweep file, or its content as a dict.
        overrides: Changes to it, such as `search.trials=5`.
        store: The folder or `s3://` location whose results would be reused.
        price: The price of one GPU for an hour, from which the cost is estimated.
    """
    source, record_store = load_sweep(sweep, overrides), Store(store, writable=False)
    record_store.check()
    sweep_plan = build_plan(
        source, record_store, Machine.detect_local(), DatasetResolver(record_store, dry_run=True)
    )
    if not sweep_plan.dataset_resolver.scan_cache.unhashed_sources:
        validate_same_data(sweep_plan, record_store)
    sweep_state = replay_sweep(sweep_plan, record_store)
    estimate, machine = ProgressEstimate.from_sweep(sweep_state), sweep_plan.machine
    messages = [
        f"No run has read {source} yet, so all its work counts as pending, and its images were not checked."
        for source in sorted(sweep_plan.dataset_resolver.scan_cache.unhashed_sources)
    ]
    if sweep_plan.shortages:
        messages.append(
            f"It cannot run on this machine, and is timed for one that just fits. {sweep_plan.shortages[0]}"
        )
    if price is not None and not estimate.gpu_seconds and estimate.remaining.total():
        messages.append(
            "No work here holds a GPU. To price a cluster, set resources.train.gpus and resources.trial.gpus."
        )
    control_plans = [table.jobs.control_plan for table in sweep_state.tables]
    control_seconds = sum(control_plan.seconds for control_plan in control_plans if control_plan.recipes)
    if control_seconds:
        messages.append(
            f"Training the audit's negative controls takes about {format_duration(control_seconds)} of one "
            "worker's time."
        )
    if skipped_seconds := sum(
        control_plan.seconds for control_plan in control_plans if control_plan.skip_reason
    ):
        messages.append(
            f"The negative controls that are left out would take about {format_duration(skipped_seconds)}."
        )
    return {
        "schema": JSON_SCHEMA_VERSION,
        "sweep": sweep_plan.name,
        "cells": [_describe_cell(state) for state in sweep_state.cells],
        "work": {"stored": estimate.done.total(), "pending": estimate.remaining.total()},
        "estimate_s": min(estimate.serial_seconds, estimate.seconds + RAY_START_SECONDS),
        "controls_s": control_seconds,
        "gpu_hours": estimate.gpu_seconds / 3600,
        "cost": None if price is None else price * estimate.gpu_seconds / 3600,
        "disk_bytes": estimate_node_disk_bytes(sweep_plan),
        "machine": {"cpus": machine.cpus, "gpus": machine.gpus, "precision": machine.precision},
        "notes": collect_notes(sweep_state) + messages,
    }


def _describe_cell(state: CellState) -> PlannedCell:
    space, search = state.cell.space, state.table.plan.search
    cell: PlannedCell = {
        **get_table_keys(state.table),
        "method": state.cell.method,
        "budget": state.cell.budget,
        "status": "pending" if state.status == "pending" else "stored",
        "trials": count_max_trials(space.sampled, search) if space and search else 0,
        "runs": len(state.runs),
        "fixed": space.fixed if space else {},
        "space": space.describe_domains() if space and search else {},
    }
    if state.status == "not_applicable":
        cell["status"], cell["reason"], cell["runs"] = "not_applicable", state.reason, 0
    return cell
