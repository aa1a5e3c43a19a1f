"""Builds the part of a sweep's manifest that maps each result row to its models."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from orchestration.commands.export.content_digests import describe_content
from orchestration.planning.cells import TablePlan
from orchestration.planning.models.planner import ModelJobPlanner
from orchestration.planning.plan import Plan
from orchestration.planning.table_jobs import TableJobFactory
from orchestration.results.schema.manifest import (
    ExportIndex,
    IndexedCell,
    IndexedStep,
    IndexedTable,
    RowOwners,
)
from orchestration.results.stored_guarantees import dump_weight_facts
from orchestration.stages.keys import to_key_inputs
from orchestration.store.records import RecordKey, Store, hash_json
from unlearn_core.data.catalog import SampleTable
from unlearn_core.data.splits import Request
from unlearn_core.pipeline.construction import get_construction, starts_clean

INDEX_FORMAT_VERSION = 1


def build_export_index(plan: Plan, store: Store) -> ExportIndex:
    """Returns the index of all tables of `plan`, and saves the id records that it references in `store`."""
    tables = []
    for models in plan.models:
        model_tables = [table for table in plan.tables if table.models is models]
        names_key = _save_names_record(models, model_tables, store)
        tables += [_build_table_entry(table, names_key) for table in model_tables]
    codes = [
        *plan.model_code,
        *plan.training_code,
        *(cell.space.code.user_code for cell in plan.cells if cell.space),
    ]
    modules = {code.digest: asdict(code)["modules"] for code in codes if code}
    return {"format": INDEX_FORMAT_VERSION, "tables": tables, "code": modules}


def format_run_key(request_index: int, seed: int) -> str:
    """Returns the index's dictionary key for the run with `request_index` and `seed`."""
    return f"{request_index} {seed}"


def _build_table_entry(table: TablePlan, names_key: RecordKey) -> IndexedTable:
    models, scenario = table.models, table.scenario
    facts = models.get_weight_facts("refit")
    return {
        "model": models.label,
        "architecture": to_key_inputs(models.architecture),
        "classes": list(models.dataset.catalog.classes),
        "columns": models.sweep.data.columns.model_dump(exclude_unset=True),
        "frozen_backbone": models.frozen_backbone_key,
        "seeds": models.sweep.seeds,
        "public_weights": models.origin.is_public and not (facts.unaccounted_tensors or facts.contradictions),
        "weight_facts": dump_weight_facts(facts),
        "on_features": models.on_features,
        "sources": _list_user_copies(models),
        "names": names_key,
        "axes": table.axes,
        "scenario": scenario.name,
        "request_names": scenario.request_names,
        "requests": [
            [
                IndexedStep(
                    kind=step.kind,
                    items=list(step.items),
                    harmful=step.harmful,
                    duplicates=list(step.duplicates),
                    test_rows=list(step.test_rows),
                )
                for step in steps
            ]
            for steps in scenario.requests
        ],
        "cells": _build_cell_entries(table),
        "originals": {
            "whole": _serialize_originals(models, top_only=False),
            "top": _serialize_originals(models, top_only=True),
        },
        "retrained": {
            format_run_key(request_index, seed): _list_retrained_weight_keys(models, seed, steps)
            for request_index, steps in enumerate(scenario.requests)
            for seed in table.retrain_seeds
        },
    }


def _build_cell_entries(table: TablePlan) -> list[IndexedCell]:
    jobs = TableJobFactory(table)
    return [
        {
            "method": cell.method,
            "budget": cell.budget,
            "part": "whole" if cell.space.kind.changes_backbone else "top",
            "code": to_key_inputs(cell.space.code),
            "options": list(cell.space.kind.model_fields),
            "workers": jobs.get_worker_count(cell),
            "exact": get_construction(cell.space.kind) == "refit",
            "control": cell.space.kind.control,
            "starts_clean": starts_clean(cell.space.kind),
            "weight_facts": dump_weight_facts(table.models.get_method_facts(cell.space)),
            "public": cell.space.public_weights_key,
        }
        for cell in table.cells
        if cell.space
    ]


def _serialize_originals(models: ModelJobPlanner, top_only: bool) -> dict[str, list[Any]]:
    return {str(seed): to_key_inputs(models.plan_original(seed, top_only)) for seed in models.sweep.seeds}


def _list_retrained_weight_keys(models: ModelJobPlanner, seed: int, steps: Sequence[Request]) -> list[str]:
    """Returns the key of the retrained model's weights after each step."""
    keys: list[str] = []
    for step_count in range(1, len(steps) + 1):
        retrained, _ = models.plan_retrained(seed, Request.union(steps[:step_count]))
        keys.append(retrained.weights)
    return keys


def _list_user_copies(models: ModelJobPlanner) -> list[str]:
    """Describes the user's own files, which an export's receipt lists among the remaining copies."""
    sources = [] if models.sweep.data.name else [f"the data itself, in {models.dataset.source}"]
    return [*sources, *models.origin.source_descriptions]


def _save_names_record(models: ModelJobPlanner, tables: list[TablePlan], store: Store) -> RecordKey:
    """Saves any ids that exports need in a record, which `store rm` removes with the rest of the data."""
    dataset, names = models.dataset, describe_content(tables)
    if exclusion := dataset.exclusion:
        names["exclusion"] = {
            "matched": exclusion.matched.model_dump(),
            "carried": exclusion.unmatched.model_dump() if dataset.carries_deletions else {},
            "unmatched": len(exclusion.unmatched),
        }
    for scenario in (table.scenario for table in tables if table.scenario.kind != "classes"):
        names.setdefault("requests", {})[scenario.name] = [step.model_dump() for step in scenario.deleted]
        names.setdefault("trained_rows", {})[scenario.name] = scenario.trained_rows
    if models.architecture.head == "ridge":
        catalog = dataset.catalog
        names["train"] = _build_row_owners(catalog.train, catalog.train.ids)
        has_own_ids = bool(catalog.width) and not catalog.test.ids_are_row_numbers
        names["test"] = _build_row_owners(
            catalog.test, catalog.test.ids if has_own_ids else catalog.get_test_ids()
        )
        names["test_is_own"] = dataset.data.test is None
    if directory := models.origin.directory:
        names["card"] = directory.metadata.model_dump(mode="json")
    if origin_fields := models.origin.metadata_fields:
        names["origin"] = origin_fields
    names["row_numbers_of"] = dataset.row_number_fingerprint
    key_inputs = {"content": models.shard_digests[0], "digest": hash_json(names)}
    if store.get(key := RecordKey.from_identity("names", key_inputs)) is None:
        store.put(key, key_inputs, dict(names))
    return key


def _build_row_owners(listing: SampleTable, ids: np.ndarray | None) -> RowOwners:
    null_values: list[str | None] = [None] * len(listing)
    return {
        "ids": null_values if ids is None else ids.tolist(),
        "groups": null_values if listing.groups is None else listing.groups.tolist(),
    }
