"""Plans the jobs that scan new tar shards or Parquet parts and extract their features in one pass."""

import math
from itertools import batched

from orchestration.config.loader import SweepSource
from orchestration.config.variants import SweepVariant, expand_variants
from orchestration.planning.data.locations import resolve_path_or_uri
from orchestration.planning.data.resolver import DatasetResolver
from orchestration.planning.data.scan_cache import UnscannedFiles
from orchestration.planning.models.architectures import resolve_library_backbone
from orchestration.planning.models.origin import ModelOrigin
from orchestration.planning.plan import Plan, create_empty_plan
from orchestration.planning.resources.costs import WorkSize, estimate_job_cost, select_extraction_resources
from orchestration.planning.resources.machine import Machine
from orchestration.stages.container_scans import ScanContainersStage
from orchestration.stages.jobs import Job, JobCost
from orchestration.store.data_notes import is_same_source, read_notes
from orchestration.store.records import Store

_ASSUMED_FILE_ROWS, _ASSUMED_DECODE_SECONDS = 1000, 3e-3
"""The size of a file is unknown before its scan. These are typical of ImageNet's shards."""
_MAX_FILES_PER_CPU = 4
"""A job's files are pipelined, so only its first download leaves the cores idle."""


def find_single_pass_variants(source: SweepSource) -> dict[str, SweepVariant]:
    """Returns, by the data's path or URI, a variant whose backbone is fixed and known without the data.

    Data from which rows are excluded has none, since the store must never hold those rows' features.
    """
    variants_by_source, excluded_sources = dict[str, SweepVariant](), set[str]()
    for variant in expand_variants(source):
        data, model = variant.sweep.data, variant.sweep.model
        if data.table or data.webdataset:
            name = resolve_path_or_uri(variant.root, ("data", data.source))
            if data.exclude or model.folder:
                excluded_sources.add(name)
            elif (
                (model.frozen or model.train is None)
                and (model.weights or model.image_size)
                and not data.poison
            ):
                variants_by_source.setdefault(name, variant)
    return {name: variant for name, variant in variants_by_source.items() if name not in excluded_sources}


def build_single_pass_plan(
    source: SweepSource, store: Store, machine: Machine, resolver: DatasetResolver, files: UnscannedFiles
) -> Plan:
    """Returns a plan with no tables, whose `upstream` has the jobs for `files`, or is empty."""
    plan, variant = (
        create_empty_plan(source, store, machine, resolver),
        find_single_pass_variants(source)[files.source],
    )
    machine, origin = plan.machine, ModelOrigin(variant, plan.machine.precision, None)
    # After a removal has deleted the scans of known data, most of its features are still stored.
    is_known = any(is_same_source(note.source, files.source) for note in read_notes(store).values())
    if is_known or origin.code:  # workers import a user's code only for a plan's tables
        return plan
    backbone = (
        origin.checkpoint.backbone
        if origin.checkpoint
        else resolve_library_backbone(variant, 0, machine.precision)
    )
    weights_stage = origin.build_initial_weights_stage(backbone.to_published_architecture())
    architecture, resources = weights_stage.architecture, select_extraction_resources(variant.sweep, machine)

    def estimate_cost(file_count: int) -> JobCost:
        row_count = file_count * _ASSUMED_FILE_ROWS
        work = WorkSize(inferred_rows=row_count, seconds=_ASSUMED_DECODE_SECONDS * row_count / resources.cpus)
        return estimate_job_cost("features", "scan", [(architecture, work)], resources, machine)

    slot = estimate_cost(1).slot
    if not (worker_count := machine.count_worker_slots(slot.cpus, slot.gpus)):
        return plan  # the sweep's own plan reports the shortage
    plan.upstream[weights_stage.key] = Job(weights_stage, JobCost("data", slot, 3, "start"))
    files_per_job = min(_MAX_FILES_PER_CPU * slot.cpus, math.ceil(len(files.scan_names) / worker_count))
    for names in batched(files.scan_names, files_per_job):
        scan_names = tuple(files.scan_names[name] for name in names)
        stage = ScanContainersStage(
            architecture,
            weights_stage.key,
            scan_names,
            names,
            files.container,
            files.filesystem.restrict_to(names),
        )
        plan.upstream[stage.key] = Job(stage, estimate_cost(len(names)))
    return plan
