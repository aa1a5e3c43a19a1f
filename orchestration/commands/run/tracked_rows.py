"""Describes finished cells and tables for MLflow's writer."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from orchestration.commands.export.selection import select_run
from orchestration.commands.export.writer import export_run
from orchestration.commands.run.feature_caches import get_split_identity
from orchestration.planning.cells import TablePlan
from orchestration.results.reader import read_manifest
from orchestration.results.rows import build_rows
from orchestration.results.schema.results import Recommendation, ResultRow
from orchestration.results.table_summary import build_scenario_summary
from orchestration.results.verdict_order import get_worst_step_row
from orchestration.search.state import CellState
from orchestration.store.data_notes import compute_version_id
from orchestration.store.records import Store
from orchestration.store.sweeps import SweepDirectory
from orchestration.tracking.entries import (
    AddFilesCallback,
    FinishedRow,
    FinishedTable,
    MetricCurve,
    SplitInput,
)
from orchestration.tracking.labels import get_data_name

_STEPS_PER_UNIT_ALPHA = 1000


def build_finished_rows(state: CellState, store: Store) -> list[FinishedRow]:
    """Returns a row for each step of the cell `state`, which must have finished along with its baselines."""
    plan, rows = state.table.plan, build_rows(state)
    chosen_trial = state.selection and state.selection.trial
    trials = [{"chosen": trial is chosen_trial, **trial.to_json()} for trial in state.trials]
    subject, version = build_scenario_summary(plan), compute_version_id(plan.models.shard_digests)
    settings, inputs, curves = (
        _collect_settings(plan),
        _build_split_inputs(state, store),
        list(_build_curves(state)),
    )
    return [
        FinishedRow(
            row, subject, version, trials, settings, inputs, curves, get_worst_step_row(rows[: step + 1])
        )
        for step, row in enumerate(rows)
    ]


def build_finished_table(
    directory: SweepDirectory, recommendation: Recommendation, rows: list[ResultRow]
) -> FinishedTable:
    """Returns the writer's entry for a table of the sweep in `directory`, given its ranked `rows`."""
    return FinishedTable(recommendation, rows, partial(_export_row, directory, rows))


def _export_row(
    directory: SweepDirectory,
    rows: list[ResultRow],
    row: ResultRow,
    output_directory: Path,
    add_files: AddFilesCallback,
) -> list[str]:
    selected_run = select_run(row, rows, read_manifest(directory))
    return export_run(
        directory, selected_run, output_directory, weights_only=True, add_files=add_files
    ).problems


def _build_split_inputs(state: CellState, store: Store) -> list[SplitInput]:
    """Returns the splits that a cell reads, as the data itself or as a feature cache."""
    planner = state.table.plan.models
    if planner.recipes:  # the features of a trained original are no data set of their own
        uses_features = False
    elif state.cell.space:
        uses_features = not state.cell.space.kind.changes_backbone
    else:
        uses_features = state.cell.method == "original" or not state.measurements
    original, test = planner.plan_original(planner.sweep.seeds[0], uses_features)
    name, backbone = get_data_name(planner.dataset.source), planner.architecture.backbone
    suffix = (
        f", as features of {backbone.name}" if backbone and (uses_features or planner.on_features) else ""
    )
    return [
        SplitInput(usage, f"{name} ({part} part{suffix})", *get_split_identity(store, key))
        for usage, part, key in (("training", "training", original.data.train), ("testing", "test", test))
    ]


def _collect_settings(table: TablePlan) -> dict[str, Any]:
    """Returns the options that all of a table's rows share, for MLflow's filters."""
    planner = table.models
    model = planner.sweep.model.model_dump(exclude={"train"})
    recipe = planner.recipes[0].to_settings() if planner.recipes else {}
    return {
        **{f"model.{key}": value for key, value in model.items()},
        **{f"model.train.{key}": value for key, value in recipe.items()},
        "seeds": planner.sweep.seeds,
    }


def _build_curves(state: CellState) -> Iterator[MetricCurve]:
    """Yields the chosen trial's metrics by epoch, and the first run's by α."""
    if state.selection and (epoch_curve := state.selection.trial.epoch_curve):
        points = {
            point.epochs: {**point.means._asdict(), "collapsed": point.collapsed} for point in epoch_curve
        }
        yield MetricCurve("epoch", points, state.params["epochs"])
    if curve := state.views.get("alpha_curve"):
        points = {
            round(_STEPS_PER_UNIT_ALPHA * alpha): {
                name: curve[name][index] for name in sorted(curve.keys() - {"alpha"})
            }
            for index, alpha in enumerate(curve["alpha"])
        }
        applied_step = round(
            _STEPS_PER_UNIT_ALPHA * state.measurements[state.runs[0]][-1]["metrics"]["alpha"]
        )
        # Just above the α that was used, accuracy on the forget set can be far higher.
        yield MetricCurve("alpha", points, max(step for step in points if step <= applied_step))
