"""`unlearn features`: the workflow that builds only a sweep's feature caches, and their description."""

from collections.abc import Sequence
from contextlib import suppress
from typing import cast

from orchestration import JSON_SCHEMA_VERSION
from orchestration.execution.scheduler import JobFailedError, Scheduler, Workflow
from orchestration.planning.models.planner import ModelJobPlanner
from orchestration.planning.plan import Plan
from orchestration.results.schema.commands import FeatureCache, FeatureCacheList
from orchestration.results.schema.results import JobCounts
from orchestration.search.workflows import SweepState
from orchestration.stages.jobs import Job
from orchestration.store.records import Store, get_record_name


def get_split_identity(store: Store, key: str) -> tuple[str, str]:
    """Returns the URI of the split record `key`, which lists its shards, and the digest of its inputs."""
    return store.blobs.get_location(get_record_name(key)), key.partition("/")[2]


def schedule_feature_caches(plan: Plan, store: Store) -> SweepState:
    """Returns a sweep with no tables, whose scheduler requests only the feature caches of `plan`."""

    def request_split(key: str) -> Workflow:
        split = plan.upstream[key]
        with suppress(JobFailedError):  # the shards too, since a stored split does not imply that they exist
            yield [*(plan.upstream[shard] for shard in split.stage.upstream), split]

    scheduler = Scheduler(store, plan.upstream)
    for key in _list_caches(plan):
        scheduler.add_workflow(request_split(key))
    return SweepState(plan, scheduler, tables=[])


def schedule_independent_jobs(plan: Plan, store: Store, jobs: Sequence[Job]) -> SweepState:
    """Returns a sweep with no tables, whose scheduler requests `jobs` even if some of them fail."""

    def request_job(job: Job) -> Workflow:
        with suppress(JobFailedError):
            yield [job]

    scheduler = Scheduler(store, plan.upstream)
    for job in jobs:
        scheduler.add_workflow(request_job(job))
    return SweepState(plan, scheduler, tables=[])


def describe_caches(plan: Plan, store: Store, scheduler: Scheduler) -> FeatureCacheList:
    """Returns what `unlearn features` prints, given the `scheduler` that built the caches of `plan`."""
    return {
        "schema": JSON_SCHEMA_VERSION,
        "sweep": plan.name,
        "complete": scheduler.finished and not scheduler.failures,
        "work": cast(JobCounts, scheduler.get_job_counts()),
        "caches": [
            _describe_cache(store, key, planner, split)
            for key, (planner, split) in _list_caches(plan).items()
        ],
    }


def _list_caches(plan: Plan) -> dict[str, tuple[ModelJobPlanner, str]]:
    """Returns the models and the split of each cache, by its key. Models may share a cache."""
    return {
        key: (planner, split)
        for planner in plan.models
        for split, key in zip(("train", "test"), planner.plan_feature_cache(), strict=True)
    }


def _describe_cache(store: Store, key: str, planner: ModelJobPlanner, split: str) -> FeatureCache:
    uri, digest = get_split_identity(store, key)
    record = store.get(key)
    cache: FeatureCache = {
        "backbone": planner.sweep.model.backbone,
        "data": planner.dataset.source,
        "split": split,
        "uri": uri,
        "digest": digest,
        "ready": record is not None,
    }
    if record:
        cache["rows"] = sum(record["lengths"])
        cache["width"] = record["shape"][0]
        cache["shards"] = len(record["shards"])
    return cache
