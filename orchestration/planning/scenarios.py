"""Resolves a sweep file's `forget` section to requests, and validates them against the data."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath

import numpy as np
import torch

from orchestration.config.document import KeyPath
from orchestration.config.schema import ForgetConfig, PreloadedForgetConfig, RequestConfig
from orchestration.config.variants import SweepVariant
from orchestration.planning.data.resolver import DatasetResolver
from orchestration.planning.duplicates import DuplicateFinder
from orchestration.planning.harm_data import open_harm_data, sample_harm_data
from orchestration.planning.models.planner import ModelJobPlanner
from orchestration.stages.data import HarmData
from orchestration.stages.jobs import Job
from unlearn_core import seeds
from unlearn_core.data.class_names import ClassNameIndex
from unlearn_core.data.ids.deletion_lists import DeletionList
from unlearn_core.data.ids.sample_lists import SampleList
from unlearn_core.data.splits import Request, RequestKind
from unlearn_core.errors import InputError, build_unknown_name_error, format_names

RequestSteps = tuple[Request, ...]
"""One request, or those of a sequence in order."""


@dataclass
class Scenario:
    """One entry of the `forget` section: the requests that share a table and a tuned setting."""

    name: str
    is_sequence: bool
    duplicate_finder: DuplicateFinder
    requests: list[RequestSteps] = field(default_factory=list)
    request_names: list[str] = field(default_factory=list)
    forget_rows: float = 0
    """The mean number of training rows that one step forgets."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    deleted: list[DeletionList] = field(default_factory=list)
    """For each step of a request for sub-classes or samples, the names in it. Groups are not expanded."""
    trained_rows: list[dict[str, int]] = field(default_factory=list)
    """For each step of a request for samples, how many rows the model trains on for each id or group."""
    duplicate_ids: dict[int, list[list[str]]] = field(default_factory=dict)
    """For each request's index and each step, the ids of the duplicates that are removed with it."""
    pending_job: Job | None = None
    """A pending job that selects its rows. Until it finishes, random rows are used, for estimates only."""
    harm: HarmData | None = None
    """For harmful rows, any data that shows their effect."""

    @property
    def kind(self) -> RequestKind:
        return self.requests[0][0].kind

    @property
    def is_harmful(self) -> bool:
        return self.requests[0][0].harmful

    @property
    def step_count(self) -> int:
        """The number of steps in each request, which is 1 outside a sequence."""
        return len(self.requests[0])


def resolve_scenarios(
    variant: SweepVariant, models: ModelJobPlanner, resolver: DatasetResolver
) -> list[Scenario]:
    """Returns a scenario for each entry of the `forget` section. Errors are located at their line.

    Args:
        variant: One combination of the sweep file's values.
        models: Its models, with the dataset in which classes and samples are looked up.
        resolver: Reads the sample lists.
    """
    entries, root = variant.sweep.forget, variant.root
    form_counts = Counter(entry.form for entry in entries if not entry.name)
    scenarios, finder = dict[str, Scenario](), DuplicateFinder(models, resolver)
    with root.locate_errors("data"):
        finder.validate_test_part()
    for index, entry in enumerate(entries):
        with root.locate_errors("forget", index):
            scenario = _ScenarioBuilder(variant, models, resolver, finder, entry).build(("forget", index))
            if not entry.name and form_counts[entry.form] > 1:
                scenario.name = f"{entry.form}: {'; '.join(scenario.request_names)}"
            if scenarios.setdefault(scenario.name, scenario) is not scenario:
                raise InputError(
                    f"two scenarios are called {scenario.name!r}; give each its own name",
                    code="repeated_scenario",
                )
    for index, rule in enumerate(variant.sweep.rules):
        rule_scenarios = rule.when.get("scenario", [])
        for name in rule_scenarios if isinstance(rule_scenarios, list) else [rule_scenarios]:
            if name not in scenarios and not variant.has_overrides("forget"):
                raise root.locate_error(
                    ["rules", index, "when", "scenario"],
                    build_unknown_name_error("scenario", name, scenarios),
                )
    return list(scenarios.values())


class _ScenarioBuilder:
    """Builds the scenario of one entry of the `forget` section."""

    def __init__(
        self,
        variant: SweepVariant,
        models: ModelJobPlanner,
        resolver: DatasetResolver,
        finder: DuplicateFinder,
        entry: ForgetConfig,
    ) -> None:
        self._models, self._finder, dataset = models, finder, models.dataset
        self._variant, self._root, self._dataset, self._resolver = variant, variant.root, dataset, resolver
        self._train, self._validation = dataset.splits
        self._removed_as_duplicates = set[int]()
        self._entry, self._scenario = entry, Scenario(entry.name or entry.form, bool(entry.sequence), finder)

    def build(self, keys: KeyPath) -> Scenario:
        entry, scenario = self._entry, self._scenario
        if entry.each_class:
            labels = self._train.rows.y.unique().tolist()
            if entry.each_class != ["all"]:
                labels = self._resolve_class_indices(
                    self._dataset.class_names, entry.each_class, (*keys, "each_class")
                )
            for label in labels:
                scenario.requests.append((self._add_duplicates(Request("classes", (label,)), [], False),))
            scenario.request_names = [self._dataset.catalog.classes[label] for label in labels]
        else:
            steps, names = list[Request](), []
            for index, step in enumerate(entry.sequence or [entry]):
                step_keys = (*keys, "sequence", index) if entry.sequence else keys
                with self._root.locate_errors(*step_keys):
                    request, name = self._build_request(step, step_keys, steps)
                steps.append(request)
                names.append(name)
            scenario.requests, scenario.request_names = [tuple(steps)], [", then ".join(names)]
        row_counts = [self._count_forget_rows(steps) for steps in scenario.requests]
        scenario.forget_rows = sum(row_counts) / len(row_counts) / scenario.step_count
        if entry.check:
            labels = self._train.divide(Request.union(scenario.requests[0])).forget.y.unique().tolist()
            scenario.harm = open_harm_data(self._models, self._resolver, (*keys, "check"), labels)
        elif entry.poisoned and (poisoned := self._dataset.planted):
            labels = self._dataset.catalog.get_targets(poisoned.check)
            scenario.harm = sample_harm_data(self._models, self._resolver, poisoned.check, labels)
        return scenario

    def _add_duplicates(self, request: Request, previous_steps: list[Request], is_listed: bool) -> Request:
        """Returns one step's request with its duplicates, and records those in the scenario."""
        scenario = self._scenario
        if scenario.pending_job:
            return request
        listed_names = scenario.deleted[-1] if is_listed else None
        request, duplicate_ids, duplicated_names = self._finder.add_duplicates(
            request, previous_steps, listed_names
        )
        scenario.duplicate_ids.setdefault(len(scenario.requests), []).append(duplicate_ids)
        if duplicate_ids:
            scenario.warnings.append(
                f"{len(duplicate_ids):,} duplicates of rows to forget are removed with them: "
                f"{format_names(duplicate_ids)}."
            )
        for _, name in duplicated_names if is_listed else ():
            if (
                scenario.trained_rows[-1].get(name) == 0
            ):  # A held-out row with a training copy was trained on.
                scenario.trained_rows[-1][name] = 1
        return request

    def _resolve_class_indices(
        self, names: ClassNameIndex, requested_names: list[str | int], keys: KeyPath
    ) -> list[int]:
        """Looks up `requested_names` in `names`, and rejects any that is repeated or has no training rows."""
        labels: dict[int, None] = {}
        present_subclasses, present_classes = self._present_labels
        present_labels = present_classes if names is self._dataset.class_names else present_subclasses
        for index, name in enumerate(requested_names):
            with self._root.locate_errors(*keys, index):
                label = names.find_index(name)
                if label in labels:
                    raise InputError(f"{names.names[label]!r} is listed twice", code="repeated_value")
                if label not in present_labels:
                    raise InputError(
                        f"{names.names[label]!r} has no training samples, so the forget set is empty",
                        code="empty_forget_set",
                    )
            labels[label] = None
        return list(labels)

    @cached_property
    def _present_labels(self) -> tuple[set[int], set[int]]:
        """The sub-classes and the classes that have training rows."""
        return set(self._train.subclass.unique().tolist()), set(self._train.rows.y.unique().tolist())

    def _build_request(
        self, step: RequestConfig, keys: KeyPath, previous_steps: list[Request]
    ) -> tuple[Request, str]:
        """Returns the request of `step`, and its display name."""
        kind: RequestKind = "classes" if step.classes else "subclasses" if step.subclasses else "samples"
        if previous_steps and kind != previous_steps[0].kind:
            raise InputError(
                f"a sequence holds one kind of request, and this one began with {previous_steps[0].kind}",
                code="mixed_sequence",
            )
        removed_items = set(Request.union(previous_steps).items if previous_steps else ())
        if selection := self._select_rows(step, removed_items):
            items, name = selection
            ids = self._dataset.catalog.train.ids[sorted(items)].tolist()
            self._scenario.deleted.append(DeletionList(ids=ids))
            self._scenario.trained_rows.append(dict.fromkeys(ids, 1))
        elif isinstance(step, PreloadedForgetConfig):
            name = step.sample_list.source
            items = self._resolve_listed_rows(step.sample_list, name)
        elif step.samples:
            name = PurePosixPath(step.samples).name
            sample_list = self._resolver.load_sample_list(
                self._variant, (*keys, "samples"), self._dataset.data
            )
            items = self._resolve_listed_rows(sample_list, name)
        else:
            if step.subclasses and not self._dataset.catalog.has_subclasses:
                raise InputError(
                    "this data has no sub-classes; set data.superclasses, or use `classes`",
                    code="needs_superclasses",
                )
            names = (
                self._dataset.class_names
                if step.classes
                else ClassNameIndex("sub-class", self._dataset.catalog.labels)
            )
            items = self._resolve_class_indices(names, step.classes or step.subclasses or [], (*keys, kind))
            name = ", ".join(names.names[item] for item in items)
            if step.subclasses:
                self._scenario.deleted.append(
                    DeletionList(subclasses=[names.names[item] for item in sorted(items)])
                )
        if (removed_items & set(items)) - self._removed_as_duplicates:
            raise InputError(f"an earlier step has already forgotten part of {name}", code="already_deleted")
        is_harmful = self._entry.harmful or bool(self._entry.poisoned)
        explicit_request = Request(kind, tuple(sorted(set(items) - removed_items)), is_harmful)
        request = self._add_duplicates(explicit_request, previous_steps, bool(step.samples))
        self._removed_as_duplicates |= set(request.items) - set(explicit_request.items)
        if kind == "samples" and not self._train.get_forget_mask(request).any():
            raise InputError(
                f"all of {name} is held-out data that no model trains on, so the forget set is empty",
                code="empty_forget_set",
            )
        return request, name

    def _select_rows(self, step: RequestConfig, removed_rows: set[int]) -> tuple[list[int], str] | None:
        """Returns the rows and display name of a `random`, `memorised` or `poisoned` step, or else None."""
        entry, poisoned = self._entry, self._dataset.planted
        if step.random:
            count = (
                step.random
                if isinstance(step.random, int)
                else max(1, round(step.random * len(self._train.rows)))
            )
            return self._sample_random_rows(count, step.seed, removed_rows), f"{count} random samples"
        if entry.memorised:
            count = entry.memorised
            rows = self._sample_random_rows(count, step.seed, removed_rows)
            return self._load_memorized_rows(count) or rows, f"the {count} most memorised samples"
        if not entry.poisoned:
            return None
        if poisoned is None:
            raise InputError("this lists planted rows, so it needs data.poison", code="needs_poison")
        rows = poisoned.rows[: max(1, round(entry.poisoned * len(poisoned.rows)))].tolist()
        return rows, f"{100 * entry.poisoned:g}% of the {len(poisoned.rows)} planted rows"

    def _load_memorized_rows(self, count: int) -> list[int] | None:
        job = self._models.plan_memorization_job(count)
        if result := self._resolver.store.get(job.key):
            return result["rows"]
        self._scenario.pending_job = job
        self._scenario.notes.append(
            "Memorised samples are found by training on each half of the data, and the rest is planned "
            "after that."
        )
        return None

    def _sample_random_rows(self, count: int, seed: int, removed_rows: set[int]) -> list[int]:
        rows = self._train.rows.index
        rows = rows[torch.randperm(len(rows), generator=seeds.generator(seed, "random samples"))]
        rows = rows[~torch.isin(rows, torch.tensor(list(removed_rows), dtype=torch.long))]
        if count >= len(rows):
            raise InputError(
                f"cannot forget {count:,} samples: the model trains on only {len(rows):,}",
                code="too_few_rows",
            )
        return rows[:count].tolist()

    def _resolve_listed_rows(self, sample_list: SampleList, file_name: str) -> list[int]:
        """Returns the rows in `sample_list`, including held-out ones, which validation then excludes."""
        names, listing = self._dataset.row_names, self._dataset.catalog.train
        sample_list.validate_not_empty()
        match = names.match_list(sample_list)
        if self._entry.skip_unknown and match.missing:
            names.validate_no_near_misses(match)
            self._scenario.warnings.append(
                f"{len(match.missing):,} of the entries of {file_name} are not in the data, and were skipped."
            )
        else:
            names.validate_all_matched(match)
        in_train, in_test = names.get_masks(sample_list.kind, match.matched)
        rows, total_count = np.flatnonzero(in_train), int(in_train.sum() + in_test.sum())
        column = listing.ids if sample_list.kind == "id" else listing.groups
        assert column is not None
        counts = Counter(column[np.intersect1d(rows, self._train.rows.index.numpy())].tolist())
        self._scenario.deleted.append(DeletionList.from_names(sample_list.kind, match.matched))
        self._scenario.trained_rows.append({name: counts[name] for name in match.matched})
        trained_count = counts.total()
        if trained_count < total_count:
            self._scenario.notes.append(
                f"{total_count - trained_count} of the {total_count} samples in {file_name} are held-out "
                "data that no model trained on. "
                "They are in neither the forget set nor the validation scores."
            )
        return rows.tolist()

    def _count_forget_rows(self, steps: RequestSteps) -> int:
        """Counts the training rows that `steps` forget. Raises `InputError` if a retain set is empty."""
        request = Request.union(steps)
        forget_mask = self._train.get_forget_mask(request)
        has_duplicates = request.duplicates or self._removed_as_duplicates
        if has_duplicates and self._train.get_removal_mask(request).all():
            raise InputError(
                "every other training row duplicates a row to forget, so none can be retained",
                code="empty_retain_set",
            )
        if forget_mask.all():
            item_noun = {"classes": "class", "subclasses": "sub-class", "samples": "sample"}[request.kind]
            raise InputError(
                f"this would forget every {item_noun}, and leave nothing to retain", code="empty_retain_set"
            )
        if self._validation.get_forget_mask(request).all():
            raise InputError(
                "this leaves no retained validation data to score a setting on", code="no_validation_rows"
            )
        return int(forget_mask.sum())
