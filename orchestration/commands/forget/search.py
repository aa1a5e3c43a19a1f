"""Searches for one request's model: by retraining, and with approximate methods where only they can pass."""

import math
import time
from collections.abc import Iterable
from contextlib import ExitStack

import torch
from pydantic import ValidationError
from rich.console import Console

from orchestration.commands.forget import budget_schedule
from orchestration.commands.forget.approximate_search import run_approximate_search
from orchestration.commands.forget.budget_schedule import MethodSelection
from orchestration.commands.forget.retraining import Retraining
from orchestration.config.loader import SweepSource
from orchestration.config.variants import expand_variants
from orchestration.execution.executor import interrupt_on_sigterm
from orchestration.planning.cells import TablePlan
from orchestration.planning.data.resolver import DatasetResolver, PreloadedInputs
from orchestration.planning.duplicates import DuplicateFinder
from orchestration.planning.models.planner import ModelJobPlanner
from orchestration.planning.plan import build_plan
from orchestration.planning.resources.machine import Machine
from orchestration.planning.scenarios import Scenario, resolve_scenarios
from orchestration.stages.jobs import Job
from orchestration.stages.workspace import Workspace
from orchestration.store.records import RecordKey, Store
from unlearn_core.data.splits import Request
from unlearn_core.deletion.audited_deletion import DeletionSearchResult, SelectedModel
from unlearn_core.deletion.context import DeletionContext
from unlearn_core.deletion.retained_data import RetainedData
from unlearn_core.errors import InputError
from unlearn_core.hardware import select_device
from unlearn_core.model_directory.receipt import MethodAttempt
from unlearn_core.options import describe_first_error
from unlearn_core.temporary_directories import create_request_directory

_MAX_CONTROL_COUNT = 2


class RequestSearch:
    """Searches for one request's model. Its store is deleted when the `with` block ends."""

    def __init__(self, console: Console) -> None:
        self._console, self._start_time, self._exit_stack = console, time.monotonic(), ExitStack()

    def __enter__(self) -> "RequestSearch":
        self._exit_stack.enter_context(interrupt_on_sigterm())
        self._exit_stack.callback(torch.set_num_threads, torch.get_num_threads())
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def __call__(self, context: DeletionContext, data: RetainedData) -> DeletionSearchResult:
        store = Store(self._exit_stack.enter_context(create_request_directory()) / "store")
        minutes = context.options.minutes
        deadline = self._start_time + 60 * minutes if minutes else math.inf
        search = _Search(context, data, store, deadline, self._console)
        selected_model, stop_reason = search.find_model(), None
        if search.is_time_limited:
            stop_reason = (
                f"The {minutes:g} minutes of --minutes ended the search, and more may give a better model."
            )
        return DeletionSearchResult(search.attempts, selected_model, stop_reason)


class _Search:
    """Tries, in order of cost, only the methods that can pass. `deadline` is a `time.monotonic()`."""

    def __init__(
        self, context: DeletionContext, data: RetainedData, store: Store, deadline: float, console: Console
    ) -> None:
        self._context, self._data, self._store, self._deadline = context, data, store, deadline
        self._console, self._machine = console, Machine.detect_local()
        self._inputs = PreloadedInputs(data.source, context.model_directory, bool(context.options.train))
        self._resolver, self._workspace = (
            DatasetResolver(store, self._inputs),
            Workspace(store, select_device()),
        )
        self.attempts: list[MethodAttempt] = []
        self.is_time_limited = False

    def find_model(self) -> SelectedModel | None:
        options = self._context.options
        if options.method not in (None, "fresh"):
            return self._search_approximate(budget_schedule.select_named_method(options))
        table, jobs = self._plan_retraining()
        may_approximate = not (options.method or options.train or self._data.needs_retraining)
        # Any trained feature would still hold the class.
        can_drop_output = may_approximate and self._context.classes and not table.models.learns_features
        if can_drop_output and (selected_model := self._search_approximate(budget_schedule.DROP_OUTPUT)):
            return selected_model
        if self._is_out_of_time():
            return None
        retraining = self._retrain(table, jobs, may_approximate)
        if (selected_model := retraining.select_model()) or not may_approximate or retraining.has_doubts:
            return selected_model
        if self._is_out_of_time():
            return None
        controls = retraining.clean_candidates[:_MAX_CONTROL_COUNT]
        self._resolver.control_weights = [candidate.model.state_dict() for candidate in controls]
        return self._search_approximate(budget_schedule.select_fallback_methods(options))

    def _is_out_of_time(self) -> bool:
        """Whether the deadline has passed. It never has before an attempt has finished."""
        is_out_of_time = bool(self.attempts) and time.monotonic() > self._deadline
        self.is_time_limited |= is_out_of_time
        return is_out_of_time

    def _build_source(self, selection: MethodSelection) -> SweepSource:
        try:
            return SweepSource.from_config(
                budget_schedule.build_request_sweep(
                    self._context, self._data, int(self._machine.cpus), selection
                )
            )
        except ValidationError as error:
            raise InputError(describe_first_error(error)[1], code="invalid_value") from error

    def _plan_retraining(self) -> tuple[TablePlan, dict[str, Job]]:
        """Returns the request's table, with no cells, and the jobs that its models add by key."""
        (variant,) = expand_variants(
            self._build_source(budget_schedule.select_named_method(self._context.options))
        )
        jobs: dict[str, Job] = {}
        models = ModelJobPlanner(variant, self._resolver, self._machine, jobs)
        if len(self._data.forget):
            (scenario,) = resolve_scenarios(variant, models, self._resolver)
        else:  # every listed row was erased before the request
            finder = DuplicateFinder(models, self._resolver)
            scenario = Scenario("--ids", False, finder, [(Request("samples", ()),)])
        return TablePlan(models, variant.axes, scenario, {}, ()), jobs

    def _retrain(self, table: TablePlan, jobs: dict[str, Job], may_approximate: bool) -> Retraining:
        models, harm = table.models, table.scenario.harm
        model_ref, test_key = models.plan_original(models.sweep.seeds[0], top_only=False)
        keys = [model_ref.weights, model_ref.data.train, test_key, models.public_weights_key]
        keys += [check.start.weights] if (check := models.public_start_check) else []
        keys += [harm.frozen[1]] if harm and harm.frozen else []
        self._store.create()
        self._run_jobs(jobs, filter(None, keys))
        if not self._context.options.train:  # a function runs with the threads that its own script would have
            torch.set_num_threads(models.sweep.resources.train.cpus)
        retraining = Retraining(self._context, self._data, table, self._workspace, self._print_line)
        retraining.validate_original()
        for attempt in retraining.iter_attempts(self._deadline, may_approximate):
            self.attempts.append(attempt)
            self._print_line(attempt)
        self.is_time_limited |= retraining.is_time_limited
        return retraining

    def _run_jobs(self, jobs: dict[str, Job], keys: Iterable[RecordKey]) -> None:
        """Stores the records at `keys`, each after those that it reads."""
        for key in keys:
            if self._store.get(key) is None:
                stage = jobs[key].stage
                self._run_jobs(jobs, stage.upstream)
                self._store.put(key, stage.inputs, *stage.run(self._workspace))

    def _search_approximate(self, selection: MethodSelection) -> SelectedModel | None:
        plan = build_plan(self._build_source(selection), self._store, self._machine, self._resolver)
        self._store.create()

        def should_stop(has_attempts: bool) -> bool:
            return (has_attempts or bool(self.attempts)) and time.monotonic() > self._deadline

        attempts, selected_model, is_finished = run_approximate_search(
            plan, self._workspace, self._console, should_stop
        )
        self.attempts += attempts
        self.is_time_limited |= not is_finished
        return selected_model

    def _print_line(self, line: object) -> None:
        self._console.out(str(line), highlight=False)
