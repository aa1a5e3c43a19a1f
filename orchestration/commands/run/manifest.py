"""Records what a sweep's latest run was: its file, data, precision, hardware, versions and models."""

import inspect
import platform
import shlex
from importlib.metadata import version
from pathlib import Path

from orchestration import __version__
from orchestration.commands.export.index import build_export_index
from orchestration.config.paths import to_dict_with_absolute_paths
from orchestration.planning.models.planner import ModelJobPlanner
from orchestration.planning.plan import Plan
from orchestration.results.schema.manifest import ExportIndex, Manifest, RerunConfig, SerializedObject
from orchestration.store.data_notes import DataNote, compute_version_id, is_same_source, read_notes
from orchestration.store.erasure.cache_purge import find_s3_uris
from orchestration.store.erasure.id_index import has_same_ids, write_index
from orchestration.store.records import Store
from orchestration.store.sweeps import SweepDirectory
from orchestration.tracking.destinations import save_latest_destination
from unlearn_core.errors import InputError

_PACKAGES = ("torch", "timm", "ray", "optuna", "mlflow")


def _dump_resolved_config(planner: ModelJobPlanner) -> SerializedObject:
    """Returns one combination of `compare`, with its defaults and recipes filled in."""
    sweep = planner.sweep.model_dump(mode="json", exclude={"compare"})
    if planner.recipes:
        sweep["model"]["train"] = planner.recipes[0].to_settings()
    if planner.recipes and sweep["retrain"]:
        sweep["retrain"]["train"] = planner.recipes[1].to_settings()
    return sweep


def _build_rerun_config(plan: Plan, index: ExportIndex) -> RerunConfig:
    root = plan.source.root
    directories = [str(root.base_directory), str(Path.cwd())] if index["code"] else []
    return {
        "sweep": to_dict_with_absolute_paths(root, (planner.variant for planner in plan.models)),
        "code_folders": list(dict.fromkeys(directories)),
    }


def _get_method_summaries(plan: Plan) -> dict[str, str]:
    method_classes = {cell.method: cell.space.kind for cell in plan.cells if cell.space}
    return {
        label: inspect.cleandoc(method_class.__doc__ or "").partition("\n")[0]
        for label, method_class in method_classes.items()
    }


def _register_data(planner: ModelJobPlanner, store: Store) -> str:
    """Writes the data note and id index of the data of `planner`, and returns its version id."""
    catalog, source, shard_digests = planner.dataset.catalog, planner.dataset.source, planner.shard_digests
    note = DataNote(
        id=compute_version_id(shard_digests),
        source=source,
        rows=len(catalog.train) + len(catalog.test),
        contents=shard_digests,
        splits=sorted(planner.split_keys),
        downloads=sorted(set(find_s3_uris(planner.sweep.model_dump(mode="json", exclude={"compare"})))),
    )
    note.write(store)
    write_index(store, catalog, planner.sweep.data.columns, shard_digests, planner.dataset.data.fingerprint)
    return note.id


def _is_same_data(note: DataNote, planner: ModelJobPlanner, store: Store) -> bool:
    source, data = planner.dataset.source, planner.sweep.data
    if is_same_source(note.source, source) or note.id == compute_version_id(planner.shard_digests):
        return True
    # Images on S3 are identified by ETags, so only their paths show that they are a local folder's.
    has_changed_backend = note.source.startswith("s3://") != source.startswith("s3://")
    return (
        bool(data.folder)
        and has_changed_backend
        and has_same_ids(store, note.id, planner.dataset.catalog, data.columns)
    )


def validate_same_data(plan: Plan, store: Store) -> None:
    """Raises `InputError` if `plan` would replace the results of a same-named sweep on unrelated data."""
    directory = SweepDirectory(store, plan.name)
    previous_version_ids = (directory.read("manifest.json") or {}).get("data", [])
    if not previous_version_ids or directory.read("results.json") is None:
        return
    notes = [note for note in read_notes(store).values() if note.id in previous_version_ids]
    if notes and not any(_is_same_data(note, planner, store) for note in notes for planner in plan.models):
        stored_sources = sorted({note.source for note in notes})
        requested_sources = sorted({planner.dataset.source for planner in plan.models})
        remove_command = shlex.join(["unlearn", "store", "rm", plan.name, "--store", store.location])
        raise InputError(
            f"the store already has a sweep called {plan.name!r}, on {', '.join(stored_sources)}, and this "
            f"one is on {', '.join(requested_sources)}. Give it its own name, by adding name=NEW_NAME to the "
            f"command, or first remove the other's results: {remove_command}",
            code="sweep_name_taken",
        )


def write_manifest(directory: SweepDirectory, new_manifest: Manifest) -> None:
    """Saves `new_manifest` in `directory`, after deleting any results and views of different data."""
    previous_manifest = directory.read("manifest.json")
    if previous_manifest and previous_manifest["data"] != new_manifest["data"]:
        save_latest_destination(directory)
        for file in (*directory.list_files("umap"), "report.html", "details.json", "results.json"):
            directory.store.blobs.delete(directory.get_blob_name(file))
    directory.write("manifest.json", new_manifest)


def build_manifest(plan: Plan, store: Store) -> Manifest:
    """Returns the manifest of `plan`, and registers its data in `store` for `store rm` and `store erase`."""
    version_ids = {_register_data(planner, store) for planner in plan.models}
    versions = {"unlearn-sweep": __version__, "python": platform.python_version()}
    index = build_export_index(plan, store)
    sweep_manifest: Manifest = {
        "name": plan.name,
        "sweep": plan.source.root.to_plain(),
        "repeat": _build_rerun_config(plan, index),
        "methods": _get_method_summaries(plan),
        "resolved": [_dump_resolved_config(planner) for planner in plan.models],
        "data": sorted(version_ids),
        "hardware": str(plan.machine),
        "versions": {**versions, **{name: version(name) for name in _PACKAGES}},
        "export": index,
    }
    if plan.precision_settled:
        sweep_manifest["precision"] = plan.machine.precision
    return sweep_manifest
