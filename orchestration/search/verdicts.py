"""Collects a row's evidence from its table, and computes the row's verdict."""

from dataclasses import replace
from functools import partial

from orchestration.planning.cells import CellRun
from orchestration.search.state import AuditObservations, CellState
from unlearn_core.audits.findings import Finding, select_worst_finding, weigh
from unlearn_core.audits.groups import ForgetGroups
from unlearn_core.audits.recovery import Recovery
from unlearn_core.data.splits import Request
from unlearn_core.metrics.base import Measurement
from unlearn_core.pipeline.construction import is_isolated
from unlearn_core.pipeline.guarantee import RowFacts, WeightFacts, decide_guarantee
from unlearn_core.pipeline.public_start import find_contradictions
from unlearn_core.pipeline.verdict import Verdict, VerdictEvidence, VerdictFacts, decide_verdict
from unlearn_core.pipeline.verdict_names import VERDICTS_BEST_FIRST


def get_baseline_measurements(
    state: CellState, run: CellRun, step: int
) -> tuple[Measurement | None, list[Measurement]]:
    """Returns the measurements at `step` of the original of `run` and of its retrained models."""
    original, retrain = (
        baseline.measurements if (baseline := state.table.get_baseline(name)) else {}
        for name in ("original", "retrain")
    )
    retrained_measurements = [
        retrain[peer_run][step]
        for peer_run in state.table.plan.get_retrained_runs(run)
        if peer_run in retrain
    ]
    return original[run][step] if run in original else None, retrained_measurements


def get_audit_finding(state: CellState, run: CellRun, step: int) -> Finding | None:
    """Returns the cached audit finding for `run` at `step`, or None if no decisive audit attacked it."""
    original, retrain = state.table.get_baseline("original"), state.table.get_baseline("retrain")
    if not (original and original.observations):
        return None
    controls = list(state.table.controls.get((run, step), ()))
    if retrain and state.table.plan.models.is_retraining_clean:
        # Other seeds' models are left out, or adding a seed would change this run's figures. A retrained
        # model is its own control, as the original is: it defines a residual of 0.
        controls += [
            retrain.observations[peer_run][step]
            for peer_run in state.table.plan.get_retrained_runs(run)
            if peer_run in retrain.observations
        ]
    if (cache_key := (run, step, len(controls))) not in state.findings:
        state.findings[cache_key] = _compute_audit_finding(state, original, run, step, controls)
    return state.findings[cache_key]


def _compute_audit_finding(
    state: CellState, original: CellState, run: CellRun, step: int, controls: list[AuditObservations]
) -> Finding | None:
    plan = state.table.plan
    model_observations = state.observations[run][step]
    original_observations = original.observations[run][step]
    audits, shadow_attacks = plan.models.sweep.audits, []
    is_attacked = step == plan.scenario.step_count - 1 and run.request in state.shadow_metrics
    if plan.scenario.kind == "samples" and is_attacked:
        shadow_metrics = state.shadow_metrics[run.request], original.shadow_metrics[run.request]
        shadow_attacks = [
            attack for audit in audits.on_shadows.values() for attack in audit.build_attacks(*shadow_metrics)
        ]
    findings = []
    for name, audit in audits.on_models.items():
        if name in model_observations and name in original_observations:
            find = audit.find
            if isinstance(audit, Recovery) and plan.scenario.kind == "samples":
                rows = Request.union(plan.scenario.requests[run.request][: step + 1]).items
                find = partial(
                    audit.find, groups=ForgetGroups.from_table(plan.models.dataset.catalog.train, rows)
                )
            own_controls = [control[name] for control in controls if name in control]
            if finding := find(
                model_observations[name], original_observations[name], own_controls, shadow_attacks
            ):
                findings.append(finding)
    if shadow_attacks and not findings:
        return weigh(shadow_attacks, learns_features=False)
    return select_worst_finding(findings) if findings else None


def compute_verdict(state: CellState, step: int, collapsed: bool) -> tuple[Verdict | None, Finding | None]:
    """Returns the verdict and the audit finding of the worst run of `state`.

    Args:
        state: The row's cell.
        step: The row's 0-based step.
        collapsed: Whether most of its runs collapsed.
    """
    evidence = _gather_evidence(state, step)
    if state.table.diagnosis or not (evidence or collapsed):
        return None, None
    if collapsed:
        return decide_verdict(None, VerdictFacts(is_collapsed=True)), None
    weight_facts, skip_reason = get_weight_facts(state, step), state.table.jobs.control_plan.skip_reason
    unattacked_run_count = sum(not run_evidence.finding for run_evidence in evidence.values())
    facts = VerdictFacts(
        decide_guarantee(RowFacts(), weight_facts),  # Planning has removed every duplicate with its request.
        weight_facts.construction,
        missing_controls=skip_reason and f"no controls were trained, because {skip_reason}",
        unattacked_run_count=unattacked_run_count,
    )
    verdict_names = {run: decide_verdict(evidence[run], facts).name for run in evidence}
    # Beside attacked runs, one that was not attacked counts only if it fails on its accuracies.
    eligible_runs = [
        run
        for run, name in verdict_names.items()
        if evidence[run].finding or name != "not audited" or unattacked_run_count == len(evidence)
    ]

    def get_severity_key(run: CellRun) -> tuple[int, float]:
        finding = evidence[run].finding
        residual = finding.residual.value if finding and finding.residual else 0
        return VERDICTS_BEST_FIRST.index(verdict_names[run]), residual

    run = max(eligible_runs, key=get_severity_key)
    if len(evidence) > 1:
        request_name = state.table.plan.scenario.request_names[run.request]
        description = f"the worst of {len(evidence)} runs: {request_name}, seed {run.seed}"
        facts = replace(facts, run_description=description)
    return decide_verdict(evidence[run], facts), evidence[run].finding


def get_weight_facts(state: CellState, step: int) -> WeightFacts:
    """Returns what is established about a row's tensors: by planning, and by the measurements so far."""
    models, space = state.table.plan.models, state.cell.space
    if space:
        facts = models.get_method_facts(space)
    else:
        facts = models.get_weight_facts("refit" if state.cell.method == "retrain" else None)
    contradictions = list(facts.contradictions)
    if (original := state.table.get_baseline("original")) and original.measurements:
        contradictions += find_contradictions(next(iter(original.measurements.values()))[0]["metrics"])
    if space and is_isolated(space.kind):
        evidence = _gather_evidence(state, step).values()
        verdicts = (decide_verdict(run_evidence, VerdictFacts()) for run_evidence in evidence)
        failures = (verdict for verdict in verdicts if verdict.name in ("did not forget", "recoverable"))
        if found := next(failures, None):
            facts = replace(facts, construction=None)
            contradictions.append(f"the method {space.code.use} is said to start clean, but {found.reason}")
    return replace(facts, contradictions=contradictions)


def _gather_evidence(state: CellState, step: int) -> dict[CellRun, VerdictEvidence]:
    """Returns the evidence of each run whose original has been measured."""
    plan, evidence = state.table.plan, {}
    for run, steps in state.measurements.items():
        original, retrained = get_baseline_measurements(state, run, step)
        if original:
            evidence[run] = VerdictEvidence(
                steps[step],
                original,
                retrained,
                get_audit_finding(state, run, step),
                plan.scenario.kind == "samples",
                plan.scenario.is_harmful,
                plan.models.sweep.max_damage,
                plan.models.dataset.catalog.classes,
            )
    return evidence
