"""Converts the results and manifests of earlier releases. `stages/first_release.py` finds their records."""

from collections.abc import Callable
from functools import cache

from orchestration.results.schema.manifest import IndexedCell, IndexedTable, Manifest
from orchestration.results.schema.results import (
    Recommendation,
    ResultRow,
    ScenarioSummary,
    SweepResults,
    TableKeys,
)
from orchestration.results.table_id import TableId
from unlearn_core.pipeline.guarantee import WeightFacts
from unlearn_core.pipeline.verdict_names import AUDIT_RULES_VERSION

_OLDER_RULES_SUFFIX = (
    " (by the audit rules of an earlier release; run the sweep again to apply the current ones)"
)


def migrate_results(results: SweepResults, read_manifest: Callable[[], Manifest]) -> None:
    """Withdraws the outdated verdicts in `results` and adds missing fields, in place.

    `read_manifest` is called at most once, and only if the manifest is needed.
    """
    get_manifest, is_first_release = cache(read_manifest), "audit_rules" not in results
    entries: list[ResultRow | Recommendation] = [*results["rows"], *results["recommendations"]]
    for entry in entries:
        if is_first_release:
            _invalidate_legacy_verdict(entry)
        elif results["audit_rules"] < AUDIT_RULES_VERSION:
            _mark_older_rules(entry)
        if entry.get("verdict") == "exact":
            _withdraw_unchecked_guarantee(entry, get_manifest(), is_first_release)
    for recommendation in results["recommendations"]:
        if "subject" not in recommendation:
            summary = _build_legacy_scenario_summary(get_manifest(), recommendation)
            if is_first_release and (caveat := _get_legacy_caveat(get_manifest(), summary)):
                summary["doubt"] = caveat
            recommendation["subject"] = summary


def infer_weight_facts(table: IndexedTable, cell: IndexedCell | None) -> WeightFacts:
    """Returns the facts about `cell`, or with None the retrained model, if `table` has no `weight_facts`."""
    is_retrained = bool(cell and cell.get("starts_clean"))
    if cell and not (is_retrained or cell["exact"]):
        return WeightFacts()
    backbone = table["architecture"]["backbone"]
    is_exposed = bool(backbone and backbone.get("own") and not table.get("public_weights"))
    if is_retrained:
        is_exposed = bool(cell and cell.get("doubt"))
    reason = get_unchecked_reason(table, cell)
    return WeightFacts(
        construction="retrained" if is_retrained else "refit",
        exposure="checkpoint" if is_exposed else None,
        contradictions=[reason] if reason else [],
    )


def get_unchecked_reason(table: IndexedTable, cell: IndexedCell | None) -> str | None:
    """Says why a guarantee cannot be established from an index with no `weight_facts`, if it cannot.

    Args:
        table: The table's entry in the manifest.
        cell: The method's entry, or None for the retrained model.
    """
    if "weight_facts" in table:
        return None
    backbone = table["architecture"]["backbone"]
    user_network = backbone and backbone.get("own")
    if cell and cell["code"]["source_digest"]:
        unchecked = "took a method's own attributes on trust"
    elif user_network and user_network.get("code"):
        unchecked = "did not check which tensors your network's factory reads from files"
    elif user_network and (table.get("public_weights") or (cell and cell.get("public"))):
        unchecked = "did not check whether the stated public weights are the model's own"
    else:
        return None
    return f"an earlier release {unchecked}; run the sweep again"


def _build_legacy_scenario_summary(manifest: Manifest, item: TableKeys) -> ScenarioSummary:
    """Rebuilds the `subject` field of `item` from `manifest`, for results saved without it."""
    table_id = TableId.from_keys(item)
    table = next(
        indexed_table
        for indexed_table in manifest["export"]["tables"]
        if TableId.from_keys(indexed_table) == table_id
    )
    steps, request_names = table["requests"][0], table["request_names"]
    variants = manifest["resolved"]
    sources = (variant["data"].get(key) for variant in variants for key in ("name", "folder", "features"))
    return {
        "data": " or ".join(dict.fromkeys(filter(None, sources))),
        "kind": steps[0]["kind"],
        "harmful": steps[0].get("harmful", False),
        "requests": request_names,
        "steps": request_names[0].split(", then ") if len(steps) > 1 else [],
        "seeds": table["seeds"],
        "frozen": bool(table["frozen_backbone"]) or not table["architecture"]["backbone"],
        "pretrained": any(variant["model"].get("weights") for variant in variants),
    }


def _get_legacy_caveat(manifest: Manifest, scenario_summary: ScenarioSummary) -> str | None:
    """Returns why even a retrained model may hold the data, where release 0.1 did not check, or None."""
    if any(variant["model"].get("weights") not in (None, "imagenet") for variant in manifest["resolved"]):
        return "an earlier release gave these verdicts, and did not ask whether your checkpoint saw the data"
    if scenario_summary["kind"] == "samples":
        return "an earlier release gave these verdicts, and did not look for copies of the samples"
    return None


def _invalidate_legacy_verdict(item: ResultRow | Recommendation) -> None:
    """Resets an older audit's verdict in `item` to `not audited`: a suppressed class could pass it."""
    if (verdict := item.get("verdict")) in ("no recovery found", "recoverable"):
        item["verdict"] = "not audited"
        item["verdict_reason"] = f"an earlier release's weaker audit said `{verdict}`; run the sweep again"


def _mark_older_rules(item: ResultRow | Recommendation) -> None:
    """Says in the reason of `item` that older rules gave its verdict, unless it rests on no audit."""
    reason = item.get("verdict_reason")
    if (
        reason
        and item.get("verdict") not in ("exact", "collapsed")
        and not reason.endswith(_OLDER_RULES_SUFFIX)
    ):
        item["verdict_reason"] = reason + _OLDER_RULES_SUFFIX


def _withdraw_unchecked_guarantee(
    entry: ResultRow | Recommendation, manifest: Manifest, is_first_release: bool
) -> None:
    """Resets the `exact` verdict of `entry` if an earlier release gave it on a declaration."""
    for table in manifest["export"]["tables"]:
        if TableId.from_keys(table) == TableId.from_keys(entry):
            cell = next((cell for cell in table["cells"] if cell["method"] == entry["method"]), None)
            if is_first_release and not (cell and cell["code"]["source_digest"]):
                continue  # `_get_legacy_caveat` covers each of its checkpoints
            if reason := get_unchecked_reason(table, cell):
                entry["verdict"], entry["verdict_reason"] = "not audited", reason
