"""The table-level fields that a table's rows, recommendation and details share."""

from orchestration.planning.cells import TablePlan
from orchestration.results.schema.results import DiagnosisFields, ScenarioSummary, TableKeys
from orchestration.search.state import TableState


def build_scenario_summary(table: TablePlan) -> ScenarioSummary:
    """Returns the requests, data source and seeds of `table`."""
    models, scenario = table.models, table.scenario
    model = models.sweep.model
    return {
        "data": models.dataset.source,
        "kind": scenario.kind,
        "harmful": scenario.is_harmful,
        "requests": scenario.request_names,
        "steps": _get_step_names(table),
        "seeds": models.sweep.seeds,
        "frozen": models.on_features,
        "pretrained": bool(model.weights or model.began_from),
    }


def _get_step_names(table: TablePlan) -> list[str]:
    scenario, catalog = table.scenario, table.models.dataset.catalog
    if not scenario.is_sequence:
        return []
    if scenario.kind == "samples":
        return [f"{len(step.items):,} samples" for step in scenario.requests[0]]
    names = catalog.classes if scenario.kind == "classes" else catalog.labels
    return [", ".join(names[item] for item in step.items) for step in scenario.requests[0]]


def get_table_keys(table: TableState) -> TableKeys:
    """Returns the model, axes and scenario that identify `table`."""
    return {"model": table.plan.models.label, "axes": table.plan.axes, "scenario": table.plan.scenario.name}


def get_diagnosis_fields(table: TableState) -> DiagnosisFields:
    """Returns the `diagnosis` or `left_out` field of `table`, or {} if its original passed the check."""
    if table.diagnosis:
        return {"diagnosis": table.diagnosis}
    if table.excluded_requests:
        return {
            "left_out": [table.plan.scenario.request_names[request] for request in table.excluded_requests]
        }
    return {}
