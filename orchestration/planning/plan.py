"""Validates a sweep before any job runs, and builds its tables and cells."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from orchestration.config.document import ConfigNode
from orchestration.config.loader import SweepSource
from orchestration.config.schema import SweepConfig
from orchestration.config.variants import SweepVariant, expand_variants
from orchestration.planning.cells import Cell, TablePlan
from orchestration.planning.data.resolver import DatasetResolver
from orchestration.planning.models.planner import ModelJobPlanner
from orchestration.planning.models.shadows import ShadowModel, plan_shadows
from orchestration.planning.resources.costs import resolve_resource_slot
from orchestration.planning.resources.machine import Machine
from orchestration.planning.scenarios import Scenario, resolve_scenarios
from orchestration.planning.search_spaces import (
    NotApplicableError,
    SearchSpace,
    count_max_trials,
    load_method_class,
    resolve_search_space,
)
from orchestration.stages.jobs import Job
from orchestration.stages.references import MethodCode
from orchestration.stages.user_code import UserCode
from orchestration.store.records import Store
from orchestration.store.sweeps import SweepDirectory
from unlearn_core.audits.recovery import Recovery
from unlearn_core.errors import InputError, format_names
from unlearn_core.methods import Method, SearchSpaceContext
from unlearn_core.methods.drop_output import DropOutput
from unlearn_core.methods.mask_logits import MaskLogits

MAX_EVALUATIONS = 1_000_000
MAX_SHADOW_RUNS = 10_000
BASELINES = ("original", "retrain")


@dataclass
class Plan:
    sweep: SweepConfig
    """The first variant's configuration, for the keys that are equal in all variants."""
    source: SweepSource
    machine: Machine
    dataset_resolver: DatasetResolver
    tables: list[TablePlan] = field(default_factory=list)
    upstream: dict[str, Job] = field(default_factory=dict)
    """Data, feature and model jobs by key."""
    shortages: list[InputError] = field(default_factory=list)
    """Resources that the machine lacks. A run raises these errors, and a dry run only reports them."""
    precision_settled: bool = True

    @property
    def name(self) -> str:
        return self.sweep.name

    @property
    def models(self) -> list[ModelJobPlanner]:
        return list(dict.fromkeys(table.models for table in self.tables))

    @property
    def model_code(self) -> list[UserCode]:
        codes = (models.origin.code for models in self.models)
        return list({code.digest: code for code in codes if code}.values())

    @property
    def training_code(self) -> list[UserCode]:
        """The modules of the user's training functions."""
        return [
            function.user_code for models in self.models for function in models.training_functions.values()
        ]

    @property
    def cells(self) -> list[Cell]:
        return [cell for table in self.tables for cell in table.cells]

    @property
    def warnings(self) -> list[str]:
        """Reports how ambiguous input was interpreted. Every run prints these."""
        messages = list(self.dataset_resolver.warnings)
        for table in self.tables:
            messages += [*_iter_seed_warnings(table.models.variant), *table.scenario.warnings]
        return list(dict.fromkeys(messages))


def create_empty_plan(source: SweepSource, store: Store, machine: Machine, resolver: DatasetResolver) -> Plan:
    """Returns a plan with no tables or jobs, whose `machine` has the sweep's precision."""
    sweep = next(iter(expand_variants(source))).sweep
    manifest = SweepDirectory(store, sweep.name).read("manifest.json") or {}
    # Resolved once, so that a sweep that moves to other hardware still finds its results.
    precision = manifest.get("precision", machine.precision) if sweep.precision == "auto" else sweep.precision
    return Plan(sweep, source, replace(machine, precision=precision), resolver)


def build_plan(
    source: SweepSource, store: Store, machine: Machine, resolver: DatasetResolver | None = None
) -> Plan:
    sweep_variants = list(expand_variants(source))
    plan = create_empty_plan(source, store, machine, resolver or DatasetResolver(store))
    finder, evaluation_count = MethodFinder(), 0
    for variant in sweep_variants:
        for label in variant.sweep.methods:  # before the data, which may take long to open
            finder.find_method(variant.root, label)
        plan.shortages += _find_resource_shortages(variant, plan.machine)
        models = ModelJobPlanner(variant, plan.dataset_resolver, plan.machine, plan.upstream)
        _validate_objective(variant, models)
        shadows = _plan_shadow_audits(variant, models, plan.upstream)
        for scenario in resolve_scenarios(variant, models, plan.dataset_resolver):
            cells = tuple(_build_cells(variant, models, scenario, finder))
            plan.tables.append(TablePlan(models, variant.axes, scenario, shadows, cells))
            evaluation_count += _count_evaluations(plan.tables[-1])
            if evaluation_count > MAX_EVALUATIONS:
                raise variant.root.create_error(
                    [],
                    f"this sweep plans over the limit of {MAX_EVALUATIONS:,} evaluations",
                    code="size_limit",
                )
    return plan


class MethodFinder:
    def __init__(self) -> None:
        self._methods_by_reference: dict[str, tuple[MethodCode, type[Method]]] = {}

    def find_method(self, root: ConfigNode, label: str) -> tuple[MethodCode, type[Method]]:
        node, _ = root.find_deepest(["methods", label, "use"])
        reference = label if isinstance(node.value, dict) else str(node.value)
        with root.locate_errors("methods", label, "use"):
            if label in BASELINES:
                raise InputError(
                    f"the label {label!r} is taken by a row that every table has", code="reserved_label"
                )
            if reference not in self._methods_by_reference:
                self._methods_by_reference[reference] = load_method_class(reference, root.base_directory)
        return self._methods_by_reference[reference]


def _validate_objective(variant: SweepVariant, models: ModelJobPlanner) -> None:
    sweep, keys = variant.sweep, ["search", "objective"]
    objective = sweep.search.objective if sweep.search else None
    if objective == "retrain_gap" and not (sweep.retrain and models.recipes):
        raise variant.root.create_error(
            keys, "retrain_gap needs retrained models", code="needs_retrained_model"
        )
    audit = sweep.audits.on_models.get("recovery")
    if objective == "residual" and not (isinstance(audit, Recovery) and audit.controls != "never"):
        raise variant.root.create_error(
            keys, "residual needs the recovery audit, with its controls", code="needs_audit"
        )


def _iter_seed_warnings(variant: SweepVariant) -> Iterator[str]:
    """`seeds` lists seeds and `retrain.seeds` counts them, so a bare number is easily misread."""
    sweep, seeds_node = variant.sweep, variant.root.get_child("seeds")
    if seeds_node and isinstance(seeds_node.value, int) and seeds_node.value > 1:
        yield (
            f"`seeds: {seeds_node.value}` was read as one seed, the number {seeds_node.value}. "
            "For several seeds, list them, as in `seeds: [0, 1, 2]`."
        )
    if sweep.retrain and (sweep.retrain.seeds or 0) > len(sweep.seeds):
        yield (
            f"`retrain.seeds` asks for {sweep.retrain.seeds} of the sweep's seeds, "
            f"and `seeds` lists only {len(sweep.seeds)}, so only those are retrained."
        )


def _find_resource_shortages(variant: SweepVariant, machine: Machine) -> Iterator[InputError]:
    for name in ("train", "trial", "features"):
        slot = resolve_resource_slot(
            getattr(variant.sweep.resources, name) or variant.sweep.resources.trial, machine
        )
        if machine.count_worker_slots(slot.cpus, slot.gpus) < (slot.workers or 1):
            requirement = f"{slot.workers or 1} × ({slot.cpus} CPUs, {slot.gpus:g} GPUs)"
            yield variant.root.create_error(
                ["resources", name],
                f"this needs {requirement}, and all there can be is {machine}",
                code="insufficient_resources",
            )


def _plan_shadow_audits(
    variant: SweepVariant, models: ModelJobPlanner, jobs: dict[str, Job]
) -> dict[str, list[ShadowModel]]:
    audits = variant.sweep.audits.on_shadows
    for name, audit in audits.items():
        if not models.recipes:
            raise variant.root.create_error(
                ["audits"], f"{name} trains shadow models, so it needs a training recipe", code="needs_recipe"
            )
        if audit.shadows * len(variant.sweep.methods) > MAX_SHADOW_RUNS:
            raise variant.root.create_error(
                ["audits"], f"shadows × methods is over the limit of {MAX_SHADOW_RUNS:,}", code="size_limit"
            )
    return {name: plan_shadows(models, audit, jobs) for name, audit in audits.items()}


def _build_cells(
    variant: SweepVariant, models: ModelJobPlanner, scenario: Scenario, finder: MethodFinder
) -> Iterator[Cell]:
    sweep = variant.sweep
    yield Cell("original")
    if sweep.retrain:
        yield Cell("retrain", not_applicable=None if models.recipes else "the model has no training recipe")
    forget_fraction = scenario.forget_rows / len(models.dataset.splits[0].rows)
    for label in sweep.methods:
        for budget, epochs in sorted(sweep.budgets.items(), key=lambda item: item[1]):
            root = variant.resolve_cell(scenario.name, label, budget)
            space_context = SearchSpaceContext(
                models.architecture.head, scenario.kind, models.on_features, epochs, forget_fraction
            )
            try:
                space = resolve_search_space(
                    root,
                    label,
                    finder.find_method(root, label),
                    space_context,
                    bool(sweep.search),
                    scenario.step_count,
                )
                if space.kind.rebuilds and models.missing_classes:
                    missing_classes = format_names(models.missing_classes)
                    raise NotApplicableError(
                        f"it learns every class again, and the data lacks {missing_classes}"
                    )
                backbone = models.architecture.backbone
                if backbone and backbone.gives_scores and not space.kind.changes_backbone:
                    raise NotApplicableError("it needs a network that ends in one nn.Linear")
                space = _preserve_other_outputs(space, models)
                if space.kind.starts_clean:
                    space = replace(space, public_weights_key=models.public_weights_key)
            except NotApplicableError as reason:
                yield Cell(label, budget, epochs, not_applicable=str(reason))
            else:
                yield Cell(label, budget, epochs, space)


def _preserve_other_outputs(space: SearchSpace, models: ModelJobPlanner) -> SearchSpace:
    """Restricts `space` so that it shifts no other score of a model that is, or may be, multi-label."""
    drops_output = issubclass(space.kind, DropOutput)
    if drops_output and "centre" not in {*space.fixed, *space.sampled} and not models.origin.is_single_label:
        space = replace(space, fixed={**space.fixed, "centre": False})
    preserves_outputs = (drops_output and space.fixed.get("centre") is False) or issubclass(
        space.kind, MaskLogits
    )
    if models.origin.task == "multi-label" and not preserves_outputs:
        raise NotApplicableError("it would change the other outputs of a multi-label model")
    return space


def _count_evaluations(table: TablePlan) -> int:
    """Counts the trials and measurements of `table`. It returns early if the runs exceed the limit."""
    run_count = len(table.models.sweep.seeds) * len(table.scenario.requests)
    if run_count > MAX_EVALUATIONS:
        return run_count
    spaces = [cell.space for cell in table.cells if cell.space]
    total_trials = (
        sum(count_max_trials(space.sampled, table.search) for space in spaces) if table.search else 0
    )
    return run_count * (1 + len(spaces)) + total_trials * len(table.select_tuning_runs())
